"""Keeps the old bytes of tensor memory, just before a run first writes to them.

What is only read costs nothing, and neither does memory that the run itself allocated.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from inplace_magic.source.live_objects import live_instances
from inplace_magic.torch_compat.raw_memory import can_read, can_write
from inplace_magic.torch_compat.tensor_state import dense_parts, gradient_of
from inplace_magic.torch_compat.torch_api import (
    base_of,
    is_foreign,
    is_plain,
    next_node_number,
    storage_of,
)
from inplace_magic.trace.listeners import Listener
from inplace_magic.verify.ending import TrialEnded
from inplace_magic.verify.undo.arrays import Arrays
from inplace_magic.verify.undo.records import TENSOR, Kind, Record

BLOCK = 1 << 22
UNNAMED = ""


class Journal(Listener):
    """A journal hears the tracer's announcements, and hands `add` a record of what will change.

    Only *old* storages are recorded: those in which a tensor lay before the run. What cannot be
    recorded ends a trial. In the real run, which must go on, it is noted as `missed`.
    """

    def __init__(self, add: Callable[[Record], None], arrays: Arrays) -> None:
        self._add = add
        self._arrays = arrays
        self._old: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # its variable
        self._old_tensors: set[int] = set()
        self._blocks: dict[Any, dict[int, Record]] = {}  # for each storage that was announced
        self._first_node = next_node_number()
        self.tensors: dict[int, Record] = {}
        self.is_trial = False
        self.missed: set[str] = set()  # variables that were written without a copy
        self.has_freed_old_graph = False

    def admit(self, named: Iterable[Record]) -> None:
        """Count every tensor that exists now as old. `named` are those that the code leads to."""
        for record in named:
            self.tensors[id(record.subject)] = record
            self._admit(record.subject, record.variable)
        for value in live_instances(Tensor):
            if id(value) not in self.tensors:
                self._admit(value, UNNAMED)
                if (gradient := gradient_of(value)) is not None:
                    self._admit(gradient, UNNAMED)
        self._first_node = next_node_number()

    def is_old(self, tensor: Tensor) -> bool:
        return id(tensor) in self.tensors

    def was_announced(self, tensors: Iterable[Tensor]) -> bool:
        return any(storage_of(p) in self._blocks for tensor in tensors for p in dense_parts(tensor))

    def is_unchanged(self, storage: Any) -> bool:
        """Tell whether the storage is old, and holds what it did before the run."""
        if not self._is_old_storage(storage):
            return False
        if is_foreign(storage) and self._arrays.has_changed(*_bounds(storage)):
            return False
        return all(block.holds(block.before) for block in self._blocks.get(storage, {}).values())

    def before_rebinding(self, tensor: Tensor) -> None:
        self._keep_tensor(base_of(tensor))
        self._keep_tensor(tensor)

    def before_write(
        self, tensor: Tensor, *, may_grow: bool = False, is_sure: bool = False
    ) -> None:
        for part in dense_parts(tensor):
            storage = storage_of(part)
            if storage is None:
                if record := self.tensors.get(id(tensor)):
                    self._miss(record.variable, "written to a tensor that has no plain memory")
            elif storage.device.type != "meta":
                if self.is_trial and is_sure and not can_write(storage):
                    raise TrialEnded("written to read-only memory")
                if self._is_old_storage(storage):
                    self._keep(storage, _extent(part, storage, may_grow or part is not tensor))

    def before_freeing(self, node_number: int) -> None:
        if node_number < self._first_node:
            if self.is_trial:
                raise TrialEnded("freed a graph from an earlier cell")
            self.has_freed_old_graph = True

    def before_unseen(self, reason: str) -> None:
        if self.is_trial:
            raise TrialEnded(f"started a {reason}, whose writes could not be undone")

    def _admit(self, tensor: Tensor, variable: str) -> None:
        self._old_tensors.add(id(tensor))
        for storage in map(storage_of, dense_parts(tensor)):
            if storage is not None and not self._old.get(storage):
                self._old[storage] = variable

    def _keep_tensor(self, tensor: Tensor) -> None:
        """Record an old tensor that no variable led to, and note its storages as announced."""
        storages = map(storage_of, dense_parts(tensor))
        old = [storage for storage in storages if storage is not None and storage in self._old]
        for storage in old:
            self._blocks.setdefault(storage, {})
        if old and id(tensor) in self._old_tensors and id(tensor) not in self.tensors:
            record = self.tensors[id(tensor)] = Record(self._old[old[0]], tensor, TENSOR)
            self._add(record)

    def _is_old_storage(self, storage: Any) -> bool:
        """A new storage counts as old if `torch.from_numpy` laid it over a large old array."""
        if storage in self._old:
            return True
        is_mapped = is_foreign(storage) and can_read(storage)
        return is_mapped and self._arrays.is_in_large(*_bounds(storage))

    def _keep(self, storage: Any, extent: range) -> None:
        blocks, variable = self._blocks.setdefault(storage, {}), self._old.get(storage, UNNAMED)
        starts = range(extent.start // BLOCK * BLOCK, extent.stop, BLOCK)
        try:
            for start in (start for start in starts if start not in blocks):
                end = min(start + BLOCK, storage.nbytes())
                record = Record(variable, (storage, start, end), _BYTES)
                self._add(record)
                blocks[start] = record
        except (RuntimeError, MemoryError):
            self._miss(variable, "written to a tensor that could not be copied")

    def _miss(self, variable: str, what: str) -> None:
        if self.is_trial:
            raise TrialEnded(what)
        self.missed.add(variable)


def _extent(tensor: Tensor, storage: Any, to_the_end: bool) -> range:
    """Return the bytes of its storage that the tensor spans."""
    if not is_plain(tensor):
        return range(storage.nbytes())
    size, start = tensor.element_size(), int(tensor.storage_offset())
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.size(), tensor.stride(), strict=True))
    if to_the_end:
        return range(start * size, storage.nbytes())
    end = (start + span) * size if tensor.numel() else 0
    return range(start * size, min(end, storage.nbytes()))


def _bounds(storage: Any) -> tuple[int, int]:
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _bytes(block: tuple[Any, int, int]) -> Tensor:
    storage, start, end = block
    if storage.nbytes() < end or not can_read(storage):
        raise RuntimeError("its memory is gone")
    empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return empty.set_(storage, start, [end - start], [1])


def _write_bytes(block: tuple[Any, int, int], content: Tensor) -> None:
    storage, _, end = block
    if storage.nbytes() < end:
        storage.resize_(end)
    if not can_write(storage):
        raise RuntimeError("its memory is read-only")
    _bytes(block).copy_(content)


_BYTES = Kind(
    lambda block: _bytes(block).clone(),
    _write_bytes,
    holds=lambda block, content: torch.equal(_bytes(block), content),
)
