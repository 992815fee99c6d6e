"""An optimizer's update that can endanger no saved tensor is not traced operator by operator."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from inplace_magic.model.events import Write
from inplace_magic.torch_compat.operators import tensors_in
from inplace_magic.torch_compat.patching import Function, Patch, wrapped
from inplace_magic.torch_compat.torch_api import version_of
from inplace_magic.trace.ledger import Memory
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import current_mode, mode_off, observe
from inplace_magic.trace.witness import Witness

_UPDATES = ("adadelta", "adagrad", "adam", "adamax", "nadam", "radam", "rmsprop", "sgd")


def patches() -> Iterator[Patch]:
    for name in _UPDATES:
        yield wrapped(sys.modules.get(f"torch.optim.{name}"), name, _around_update)


def _around_update(original: Function) -> Function:
    def update(*args: Any, **kwargs: Any) -> Any:
        mode = None if torch.compiler.is_dynamo_compiling() or len(args) < 2 else current_mode()
        if mode is None:
            return original(*args, **kwargs)
        recorder, frame = mode.recorder, sys._getframe().f_back
        updates = observe(mode, _begin, recorder, frame, original, *args[:2])
        if updates is None:
            return original(*args, **kwargs)
        mode.tell(_announce, [*args, *kwargs.values()])
        with mode_off(mode):
            result = original(*args, **kwargs)
        observe(mode, _end, recorder, updates)
        return result

    return update


def _announce(witness: Witness, arguments: list[Any]) -> None:
    """Parameters, moments and step counts. Some updates write to the gradients too."""
    for tensor in tensors_in(arguments):
        witness.before_rebinding(tensor)
        witness.before_write(tensor)


def _begin(
    recorder: Recorder, frame: FrameType, update: Function, parameters: Any, gradients: Any
) -> list[tuple[Tensor, Memory, Write]] | None:
    recorder.settle()
    known = recorder.ledger.known_memory
    is_saved = any(memory and memory.slots for memory in map(known, tensors_in(gradients)))
    if torch.is_grad_enabled() or is_saved or any(map(_may_be_spoiled, map(known, parameters))):
        return None
    call, steps = recorder.call_at(frame)
    recorder.name_library(call, frame, steps)
    recorder.trace.operations += 1
    name = update.__name__
    found = ((p, recorder.writes.prepare(p, name, "counted", call, steps)) for p in parameters)
    return [(parameter, *prepared) for parameter, prepared in found if prepared]


def _may_be_spoiled(memory: Memory | None) -> bool:
    """An output that outlives a step, as in a notebook, keeps saves that are stale already."""
    slot = memory.newest_slot() if memory and memory.slots else None
    return slot is not None and not slot.is_stale


def _end(recorder: Recorder, updates: list[tuple[Tensor, Memory, Write]]) -> None:
    for parameter, memory, write in updates:
        write.bumps = version_of(parameter) - write.version
        recorder.writes.commit(memory, write)
