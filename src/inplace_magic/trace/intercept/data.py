"""Changes to a tensor that dispatch nothing: `.data =`, `apply_`, `map_` and `swap_tensors`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from inplace_magic.model.timeline import Route
from inplace_magic.torch_compat.patching import Patch, wrapped, wrapped_on_instances
from inplace_magic.torch_compat.torch_api import is_plain, storage_of
from inplace_magic.trace.ledger import layout_of
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import noting


def patches() -> Iterator[Patch]:
    writes = UndispatchedWrites
    assigning = noting(writes.note_assignment, _announce_assignment, on=writes, reads_slots=False)
    yield wrapped_on_instances(Tensor, "data", assigning)
    for name in ("apply_", "map_", "map2_"):
        note = functools.partial(writes.note_mapping, operation=name)
        yield wrapped_on_instances(Tensor, name, noting(note, _announce_write, on=writes))
    # It refuses a tensor that has a weak reference, as the result of a pending call does.
    # So there is nothing to note, but that call has to be read first.
    yield wrapped(torch.utils, "swap_tensors", noting(lambda *_: None, _announce_swap))


def _announce_swap(listener: Listener, *tensors: Tensor) -> None:
    for tensor in tensors:
        listener.before_rebinding(tensor)


def _announce_write(listener: Listener, tensor: Tensor, *_: Any) -> None:
    listener.before_write(tensor, is_sure=True)


def _announce_assignment(listener: Listener, tensor: Tensor, _: Any) -> None:
    listener.before_rebinding(tensor)


class UndispatchedWrites(Listener):
    def __init__(self, recorder: Recorder, parts: Parts) -> None:
        self._recorder = recorder
        self._ledger = parts.ledger
        self._writes = parts.writes

    def note_mapping(self, frame: FrameType, tensor: Tensor, *_: Any, operation: str) -> None:
        self._note_write(frame, tensor, operation, "uncounted")

    def note_assignment(self, frame: FrameType, tensor: Tensor, value: Any) -> None:
        """`model.to(device)` assigns what is there already, and that lets saves go on waiting."""
        if isinstance(value, Tensor) and not _is_same(tensor, value):
            self._recorder.observe(self._move_slots, frame, tensor, value)

    def _move_slots(self, frame: FrameType, tensor: Tensor, value: Tensor) -> None:
        """Nodes that saved this very tensor will read its new memory. Those with a view won't."""
        self._note_write(frame, tensor, "set_data", "assignment")
        old, new = self._ledger.known_memory(tensor), self._ledger.readable_memory(value)
        if old and new:
            new.is_leaf |= old.is_leaf
            for slot in old.live_slots():
                if slot.identity == tensor._cdata:
                    slot.move(new, value)

    def _note_write(self, frame: FrameType, tensor: Tensor, operation: str, route: Route) -> None:
        call, positions = self._recorder.call_at(frame)
        if prepared := self._writes.prepare(tensor, operation, route, call, positions):
            self._writes.commit(*prepared)


def _is_same(first: Tensor, second: Tensor) -> bool:
    if not (is_plain(first) and is_plain(second)) or is_lazy(first):
        return False
    return storage_of(first) is storage_of(second) and layout_of(first) == layout_of(second)
