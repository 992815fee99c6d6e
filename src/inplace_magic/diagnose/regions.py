"""Works out which elements of a memory two tensors have in common."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from inplace_magic.model.timeline import Layout

MAX_ELEMENTS = 1 << 26


@functools.lru_cache(maxsize=4096)
def may_overlap(first: Layout, second: Layout) -> bool:
    """Return whether two tensors share an element. Huge ones do if their address ranges cross."""
    width = min(first.width, second.width)
    first, second = _in_units(first, width), _in_units(second, width)
    start, end = min(first.offset, second.offset), max(first.end, second.end)
    if max(first.offset, second.offset) >= min(first.end, second.end):
        return False
    if first.offset == second.offset or end - start > MAX_ELEMENTS:
        return True
    return bool(within(mask_of([first], start, end), second, start).any())


def _in_units(layout: Layout, width: int) -> Layout:
    """Count in units of `width` bytes. The parts of each element become a last dimension."""
    parts = layout.width // width
    strides = (stride * parts for stride in layout.stride)
    return Layout(layout.offset * parts, (*layout.shape, parts), (*strides, 1), width)


def mask_of(parts: Iterable[Layout], start: int, end: int) -> Tensor:
    """Return one flag for each address from `start` to `end`, set where a part lies."""
    mask = torch.zeros(end - start, dtype=torch.bool, device="cpu")
    for part in parts:
        within(mask, part, start).fill_(True)
    return mask


def within(mask: Tensor, layout: Layout, start: int) -> Tensor:
    """Return the flags of the tensor at `layout`, in its shape."""
    return mask.as_strided(layout.shape, layout.stride, layout.offset - start)
