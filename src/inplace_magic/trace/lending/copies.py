"""Keeps the values of saved tensors that are about to be overwritten, and copies little."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from inplace_magic.model.lending import Lending
from inplace_magic.model.timeline import Layout
from inplace_magic.trace.fingerprint import Fingerprint
from inplace_magic.trace.ledger import Memory, Slot
from inplace_magic.trace.loans import OldValues

_SMALL_WRITE = 4  # a write is small if the saved tensor is so many times as large
_SMALL_SAVE = 64  # and a saved tensor is, if its storage is


class Copies:
    """Copies either the saved tensor or the part that a write changes, whichever is smaller."""

    def __init__(self, lending: Lending) -> None:
        self._lending = lending

    def before_write(
        self, memory: Memory, written: Layout, dtype: torch.dtype, slots: list[Slot]
    ) -> dict[Slot, OldValues]:
        """Return the old values of those `slots` that can be read. Every write must come here."""
        kept: dict[Slot, OldValues] = {}
        shared: dict[object, OldValues | None] = {}  # a weight is saved once for each of its uses
        for slot in slots:
            key = (slot.layout, slot.moved_to, slot.dtype)
            if key not in shared:
                shared[key] = self._from_journal(slot, written) or self.of_slot(slot)
            if old := shared[key]:
                kept[slot] = old
        if journal := _journal_of(memory):
            self._lending.copied_bytes += journal.note_write(written, dtype)
        return kept

    def of_slot(self, slot: Slot) -> OldValues | None:
        """Copy a slot's values, unless its fingerprint is a copy already."""
        if slot.before and slot.before.is_copy:
            return self.taking(slot.before.values)
        values = slot.values()
        if values is None or (slot.memory.is_shared_with_numpy and slot.compare()[0]):
            return None
        return self.taking(values.clone())

    def taking(self, copy: Tensor) -> OldValues:
        self._lending.copied_bytes += copy.nbytes
        return lambda: copy

    def _from_journal(self, slot: Slot, written: Layout) -> OldValues | None:
        memory, size = slot.memory, _bytes_in(slot.layout)
        storage = memory.storage()
        if slot.before is None or slot.moved_to or storage is None or memory.is_shared_with_numpy:
            return None
        if size < _SMALL_WRITE * _bytes_in(written) or _SMALL_SAVE * size < storage.nbytes():
            return None
        journal = _journal_of(memory) or Journal(storage)
        memory.journal = weakref.ref(journal)
        return journal.reader(slot.layout, slot.dtype, slot.before)


class Journal:
    """A journal keeps what each write to one storage replaced, and can wind those writes back.

    The loans that read from it own it. When it has grown as large as the storage, it takes one
    copy of that and closes, so a loan that lives long cannot make it grow for ever.
    """

    def __init__(self, storage: Any) -> None:
        self.is_open = True
        self._latest = storage  # the state after the last entry
        self._entries: list[tuple[Layout, Tensor]] = []
        self._room: int = storage.nbytes()
        # Backward asks for ever older states, so one working copy is wound back step by step.
        self._wound: Any = None
        self._wound_to = -1

    def reader(self, layout: Layout, dtype: torch.dtype, expected: Fingerprint) -> OldValues:
        """Return a function that gives the values which a part of the storage has now."""
        return functools.partial(self._read, len(self._entries), layout, dtype, expected)

    def note_write(self, layout: Layout, dtype: torch.dtype) -> int:
        """Keep what a write is about to replace, and return how many bytes that took."""
        self._room -= _bytes_in(layout) or self._room + 1  # an empty target is about to grow
        if self._room < 0 or layout.end * layout.width > self._latest.nbytes():
            self.is_open, self._latest = False, self._latest.clone()
            return int(self._latest.nbytes())
        self._entries.append((layout, _part(self._latest, layout, dtype).clone()))
        return _bytes_in(layout)

    def _read(
        self, position: int, layout: Layout, dtype: torch.dtype, expected: Fingerprint
    ) -> Tensor | None:
        """Return a part as it was before an entry, or None if an unseen write has spoiled it."""
        if self._wound_to < position:
            self._wound, self._wound_to = self._latest.clone(), len(self._entries)
        if layout.end * layout.width > self._wound.nbytes():
            return None
        for written, old in reversed(self._entries[position : self._wound_to]):
            overwrite(_part(self._wound, written, old.dtype), old)
        self._wound_to = position
        values = _part(self._wound, layout, dtype)
        return values.clone() if expected.matches(values) else None


def overwrite(target: Tensor, values: Tensor) -> None:
    """Copy `values` into `target`, which may be expanded."""
    once = tuple(slice(None if stride else 1) for stride in target.stride())
    target[once].copy_(values[once])


def _journal_of(memory: Memory) -> Journal | None:
    journal: Journal | None = memory.journal() if memory.journal else None
    return journal if journal and journal.is_open else None


def _part(storage: Any, layout: Layout, dtype: torch.dtype) -> Tensor:
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, layout.offset, layout.shape, layout.stride)


def _bytes_in(layout: Layout) -> int:
    return layout.width * torch.Size(layout.shape).numel()
