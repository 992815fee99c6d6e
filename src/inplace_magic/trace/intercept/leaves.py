"""Notes where `requires_grad_` or `detach_` made a leaf."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType

from torch import Tensor

from inplace_magic.model.events import BadWrite
from inplace_magic.model.torch_errors import SAVED_DETACHED
from inplace_magic.torch_compat.patching import Patch, wrapped_on_instances
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import noting


def patches() -> Iterator[Patch]:
    yield wrapped_on_instances(Tensor, "requires_grad_", noting(_note_leaf))
    yield wrapped_on_instances(Tensor, "detach_", noting(_note_detach))


def _note_leaf(
    recorder: Recorder, frame: FrameType, tensor: Tensor, flag: object = True, *_: object
) -> None:
    if flag is True and not tensor.requires_grad and (memory := recorder.ledger.memory(tensor)):
        call, _steps = recorder.call_at(frame)
        is_hook = frame.f_back is not None and "_call_impl" in frame.f_back.f_code.co_qualname
        memory.made_leaf = (call.visit, frame.f_code.co_name if is_hook else None)
        recorder.clones.note_use(memory, "has its own gradient")


def _note_detach(recorder: Recorder, frame: FrameType, tensor: Tensor) -> None:
    recorder.settle()
    memory = recorder.ledger.known_memory(tensor) if tensor.requires_grad else None
    if memory is None:
        return
    recorder.clones.note_use(memory, "has its own gradient")
    if slot := next((s for s in memory.live_slots() if s.identity == tensor._cdata), None):
        call, _ = recorder.call_at(frame)
        bad_write = BadWrite(SAVED_DETACHED, call.visit, call.library, memory.serial, slot.visit)
        recorder.writes.suspects[SAVED_DETACHED] = bad_write
