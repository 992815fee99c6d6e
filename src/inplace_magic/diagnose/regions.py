"""Which elements of a memory two tensors have in common, and a small picture of that."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from inplace_magic.report import MemoryMap
from inplace_magic.trace.events import Layout

MAX_ELEMENTS = 1 << 26
MAP_ROWS, MAP_COLUMNS = 6, 24


@functools.lru_cache(maxsize=4096)
def may_overlap(first: Layout, second: Layout) -> bool:
    """Exact, except that huge tensors whose address ranges cross are taken to overlap."""
    start, end = min(first.offset, second.offset), max(first.end, second.end)
    if max(first.offset, second.offset) >= min(first.end, second.end):
        return False
    if first.offset == second.offset or end - start > MAX_ELEMENTS:
        return True
    return bool(_within(_mask([first], start, end), second, start).any())


def draw(
    name: str, base: Layout, saved: Sequence[Layout], written: Sequence[Layout]
) -> MemoryMap | None:
    start, end = base.offset, base.end
    inside = all(start <= part.offset and part.end <= end for part in (*saved, *written))
    if not inside or not 1 < math.prod(base.shape) <= MAX_ELEMENTS or end - start > MAX_ELEMENTS:
        return None
    is_saved, is_written = (_within(_mask(p, start, end), base, start) for p in (saved, written))
    if is_saved.all() and is_written.all():
        return None
    layers = torch.stack([is_saved, is_written, is_saved & is_written])
    counts = [int(layer.sum()) for layer in layers]

    shown = list(range(len(base.shape)))
    for dim in sorted(shown, key=lambda dim: base.shape[dim] > 1):
        first = layers.narrow(dim + 1, 0, 1)
        if len(shown) > 2 and torch.equal(layers, first.expand_as(layers)):
            layers = first
            shown.remove(dim)
    grid = layers.reshape(3, -1, base.shape[shown[-1]])
    height, width = grid.shape[1:]
    tall, wide = math.ceil(height / MAP_ROWS), math.ceil(width / MAP_COLUMNS)
    is_uniform = height > 2 and torch.equal(grid, grid[:, :1].expand_as(grid))
    if is_uniform:
        grid, tall = grid[:, :1], 1
    rows = tuple(
        "".join(_symbol(block) for block in band.split(wide, dim=2))
        for band in grid.split(tall, dim=1)
    )
    scale = [*_scale(base, shown, tall, wide), *[f"all {height:,} rows alike"] * is_uniform]
    return MemoryMap(name, base.shape, rows, "; ".join(scale), *counts)


def _mask(parts: Sequence[Layout], start: int, end: int) -> Tensor:
    mask = torch.zeros(end - start, dtype=torch.bool, device="cpu")
    for part in parts:
        _within(mask, part, start).fill_(True)
    return mask


def _within(mask: Tensor, layout: Layout, start: int) -> Tensor:
    return mask.as_strided(layout.shape, layout.stride, layout.offset - start)


def _symbol(block: Tensor) -> str:
    saved, written, both = (bool(layer.any()) for layer in block)
    if both:
        return "x"
    return "/" if saved and written else "s" if saved else "w" if written else "."


def _scale(base: Layout, shown: list[int], tall: int, wide: int) -> list[str]:
    parts = []
    if len(base.shape) > 2:
        down = " and ".join(map(str, shown[:-1]))
        parts.append(f"dim {down} down, dim {shown[-1]} across")
        if len(shown) < len(base.shape):
            parts.append("the same along the rest")
    if tall * wide > 1:
        parts.append(f"each cell is {tall}×{wide} elements")
    return parts
