"""Notes where `requires_grad_` or `detach_` made a leaf."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType

from torch import Tensor

from inplace_magic.model.events import BadWrite
from inplace_magic.model.torch_errors import SAVED_DETACHED
from inplace_magic.torch_compat.patching import Patch, wrapped_on_instances
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import noting


def patches() -> Iterator[Patch]:
    marking = noting(Leaves.note_marked, on=Leaves, reads_slots=False)
    yield wrapped_on_instances(Tensor, "requires_grad_", marking)
    yield wrapped_on_instances(Tensor, "detach_", noting(Leaves.note_detached, on=Leaves))


class Leaves(Listener):
    def __init__(self, recorder: Recorder, parts: Parts) -> None:
        self._recorder = recorder
        self._ledger = parts.ledger
        self._clones = parts.clones
        self._writes = parts.writes

    def note_marked(
        self, frame: FrameType, tensor: Tensor, flag: object = True, *_: object
    ) -> None:
        if flag is True and not tensor.requires_grad and (memory := self._ledger.memory(tensor)):
            call, _positions = self._recorder.call_at(frame)
            is_hook = frame.f_back is not None and "_call_impl" in frame.f_back.f_code.co_qualname
            memory.made_leaf = (call.visit, frame.f_code.co_name if is_hook else None)
            self._clones.note_use(memory, "has its own gradient")

    def note_detached(self, frame: FrameType, tensor: Tensor) -> None:
        memory = self._ledger.known_memory(tensor) if tensor.requires_grad else None
        if memory is None:
            return
        self._clones.note_use(memory, "has its own gradient")
        own_slots = (slot for slot in memory.live_slots() if slot.identity == tensor._cdata)
        if slot := next(own_slots, None):
            call, _ = self._recorder.call_at(frame)
            self._writes.suspects[SAVED_DETACHED] = BadWrite(
                SAVED_DETACHED, call.visit, call.library, memory.serial, slot.visit
            )
