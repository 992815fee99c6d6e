"""A small picture of which elements of a memory were saved, and which were written."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from inplace_magic.diagnose.overwrites import SHAPE_ONLY, Overwrite, Pair
from inplace_magic.diagnose.regions import MAX_ELEMENTS, mask_of, within
from inplace_magic.model.events import Layout, View
from inplace_magic.report import MemoryMap

MAP_ROWS, MAP_COLUMNS = 6, 24
_SCATTERED = re.compile(r"_?index|masked|scatter|put_|embedding|tri[lu]_|fill_diagonal")


def memory_map(overwrite: Overwrite, pair: Pair, chain: list[View]) -> MemoryMap | None:
    failure = overwrite.failure
    stale, saved_at = pair.stale, pair.stale.save.time if pair.stale.save else 0
    writes = [w for w in failure.writes.get(stale.memory, []) if w.time > saved_at]
    # With these, the target tensor is not the set of elements that were written.
    if not pair.writes or any(
        w.operation in SHAPE_ONLY
        or w.route in ("numpy", "assignment")
        or _SCATTERED.match(w.operation)
        for w in writes
    ):
        return None
    wholes: list[tuple[str | None, Layout]] = [
        (name.path, tensor.layout)
        for scope in (pair.writes[0].scope, failure.scope)
        for name, tensor in (scope.aliases(stale.memory) if scope else ())
    ]
    wholes += [(None, view.source.layout) for view in chain]
    if not wholes:
        return None
    name, base = max(wholes, key=lambda whole: whole[1].end - whole[1].offset)
    written = list({write.layout for write in writes})
    saved = list({p.stale.layout for p in overwrite.pairs if p.writes[:1] == pair.writes[:1]})
    return draw(name, base, saved, written)


def draw(
    name: str | None, base: Layout, saved: Sequence[Layout], written: Sequence[Layout]
) -> MemoryMap | None:
    start, end = base.offset, base.end
    parts = (*saved, *written)
    inside = all(p.width == base.width and start <= p.offset and p.end <= end for p in parts)
    if not inside or not 1 < math.prod(base.shape) <= MAX_ELEMENTS or end - start > MAX_ELEMENTS:
        return None
    is_saved, is_written = (within(mask_of(p, start, end), base, start) for p in (saved, written))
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
