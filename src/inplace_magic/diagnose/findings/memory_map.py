"""Draws a small picture of which elements of a memory were saved, and which were written."""

from __future__ import annotations

import math
import re
from collections.abc import Collection

import torch
from torch import Tensor

from inplace_magic.diagnose.overwrites import SHAPE_ONLY, Overwrite, save_time
from inplace_magic.diagnose.regions import MAX_ELEMENTS, mask_of, within
from inplace_magic.model.timeline import Layout, View, Write
from inplace_magic.report import MemoryMap

MAP_ROWS, MAP_COLUMNS = 6, 24
_SCATTERED = re.compile(r"_?index|masked|scatter|put_|embedding|tri[lu]_|fill_diagonal")


def memory_map(overwrite: Overwrite, chain: list[View]) -> MemoryMap | None:
    lead, saved_at = overwrite.lead, save_time(overwrite.lead.stale)
    to_memory = overwrite.failure.writes.get(lead.stale.memory, [])
    writes = [write for write in to_memory if write.time > saved_at]
    if not lead.writes or not all(map(_fills_its_target, writes)):
        return None
    whole = _widest_tensor(overwrite, chain)
    if whole is None:
        return None
    saved = {pair.stale.layout for pair in overwrite.pairs if pair.writes[:1] == lead.writes[:1]}
    written = {write.layout for write in writes}
    return draw(*whole, saved, written)


def _fills_its_target(write: Write) -> bool:
    """Return whether the write's layout is exactly the set of elements that it wrote."""
    return not (
        write.operation in SHAPE_ONLY
        or write.route in ("numpy", "assignment")
        or _SCATTERED.match(write.operation)
    )


def _widest_tensor(overwrite: Overwrite, chain: list[View]) -> tuple[str | None, Layout] | None:
    """Return the name and layout of the known tensor that spans most of the memory."""
    lead = overwrite.lead
    tensors: list[tuple[str | None, Layout]] = [
        (name.path, tensor.layout)
        for scope in (lead.writes[0].scope, overwrite.failure.scope)
        if scope
        for name, tensor in scope.aliases(lead.stale.memory)
    ]
    tensors += [(None, view.source.layout) for view in chain]
    return max(tensors, key=lambda named: named[1].end - named[1].offset, default=None)


def draw(
    name: str | None, base: Layout, saved: Collection[Layout], written: Collection[Layout]
) -> MemoryMap | None:
    """Draw `base` with its saved and written parts, unless they are the same."""
    if not _can_draw(base, [*saved, *written]):
        return None
    is_saved, is_written = _covered(base, saved), _covered(base, written)
    if torch.equal(is_saved, is_written):
        return None
    layers = torch.stack([is_saved, is_written, is_saved & is_written])
    layers, shown = _without_uniform_dims(layers)
    grid = layers.reshape(3, -1, base.shape[shown[-1]])
    height, width = grid.shape[1:]
    tall, wide = math.ceil(height / MAP_ROWS), math.ceil(width / MAP_COLUMNS)
    if height > 2 and _is_uniform(grid, dim=1):
        rows = _symbol_rows(grid[:, :1], 1, wide)
        scale = [*_scale(base, shown, 1, wide), f"all {height:,} rows alike"]
    else:
        rows, scale = _symbol_rows(grid, tall, wide), _scale(base, shown, tall, wide)
    return MemoryMap(name, base.shape, rows, ", ".join(scale))


def _can_draw(base: Layout, parts: list[Layout]) -> bool:
    start, end = base.offset, base.end
    if not 1 < math.prod(base.shape) <= MAX_ELEMENTS or end - start > MAX_ELEMENTS:
        return False
    return all(
        part.width == base.width and start <= part.offset and part.end <= end for part in parts
    )


def _covered(base: Layout, parts: Collection[Layout]) -> Tensor:
    return within(mask_of(parts, base.offset, base.end), base, base.offset)


def _without_uniform_dims(layers: Tensor) -> tuple[Tensor, list[int]]:
    """Drop dimensions along which nothing varies, down to two, and list those that are left."""
    shape = layers.shape[1:]
    shown = list(range(len(shape)))
    for dim in sorted(shown, key=lambda dim: shape[dim] > 1):  # those of size one go first
        if len(shown) > 2 and _is_uniform(layers, dim + 1):
            layers = layers.narrow(dim + 1, 0, 1)
            shown.remove(dim)
    return layers, shown


def _is_uniform(layers: Tensor, dim: int) -> bool:
    return torch.equal(layers, layers.narrow(dim, 0, 1).expand_as(layers))


def _symbol_rows(grid: Tensor, tall: int, wide: int) -> tuple[str, ...]:
    """Return one symbol for each block of `tall` by `wide` elements."""
    bands = grid.split(tall, dim=1)
    return tuple("".join(map(_symbol, band.split(wide, dim=2))) for band in bands)


def _symbol(block: Tensor) -> str:
    saved, written, both = (bool(layer.any()) for layer in block)
    if both:
        return "x"
    if saved:
        return "/" if written else "s"
    return "w" if written else "."


def _scale(base: Layout, shown: list[int], tall: int, wide: int) -> list[str]:
    parts = []
    if len(base.shape) > 2:
        down = " and ".join(map(str, shown[:-1]))
        parts.append(f"dimension {down} runs down and {shown[-1]} across")
        if len(shown) < len(base.shape):
            parts.append("the others make no difference")
    if tall * wide > 1:
        parts.append(f"each cell is {tall}×{wide} elements")
    return parts
