"""Tells the gradient flow of each step and `zero_grad`, and spares a harmless update the tracing.

An update that can endanger no tensor which this check saw saved is not traced operator by operator.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from inplace_magic.model.timeline import Write
from inplace_magic.torch_compat.operators import tensors_in
from inplace_magic.torch_compat.patching import Function, Patch, wrapped
from inplace_magic.torch_compat.torch_api import hide_from_compiler, version_of
from inplace_magic.trace.detectors.gradient_flow import GradientFlow
from inplace_magic.trace.ledger import Memory
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import current_mode, mode_off

Prepared = list[tuple[Tensor, Memory, Write]]  # for each parameter

_UPDATES = ("adadelta", "adagrad", "adam", "adamax", "nadam", "radam", "rmsprop", "sgd")


def patches() -> Iterator[Patch]:
    for name in _UPDATES:
        yield wrapped(sys.modules.get(f"torch.optim.{name}"), name, _around_update)
    for owner in (Optimizer, nn.Module):
        yield wrapped(owner, "zero_grad", _around_zero_grad)
    for entry in (_after_step, GradientFlow.after_zero_grad):
        hide_from_compiler(entry.__code__, callees_too=True)
    yield register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and (mode := current_mode()):
        mode.recorder.listener(GradientFlow).after_step(optimizer, sys._getframe().f_back)


def _around_zero_grad(original: Function) -> Function:
    def zero_grad(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and (mode := current_mode()):
            mode.recorder.listener(GradientFlow).after_zero_grad(self, sys._getframe().f_back)
        return result

    return zero_grad


def _around_update(original: Function) -> Function:
    def update(*args: Any, **kwargs: Any) -> Any:
        mode = None if torch.compiler.is_dynamo_compiling() or len(args) < 2 else current_mode()
        if mode is None:
            return original(*args, **kwargs)
        recorder, frame = mode.recorder, sys._getframe().f_back
        updates = recorder.listener(Updates)
        is_fused = bool(kwargs.get("fused"))
        prepared = recorder.observe(updates.prepare, frame, original, *args[:2], is_fused)
        if prepared is None:
            return original(*args, **kwargs)
        recorder.announce(_announce, [*args, *kwargs.values()])
        with mode_off(mode):
            result = original(*args, **kwargs)
        recorder.observe(updates.commit, prepared)
        return result

    return update


def _announce(listener: Listener, arguments: list[Any]) -> None:
    """An update writes to parameters, moments and step counts, and some to the gradients too."""
    for tensor in tensors_in(arguments):
        listener.before_rebinding(tensor)
        listener.before_write(tensor)


class Updates(Listener):
    def __init__(self, recorder: Recorder, parts: Parts) -> None:
        self._recorder = recorder
        self._trace = parts.trace
        self._ledger = parts.ledger
        self._writes = parts.writes
        self._began = parts.began

    def prepare(
        self, frame: FrameType, update: Function, parameters: Any, gradients: Any, is_fused: bool
    ) -> Prepared | None:
        """Describe the update as one write to each parameter, or return None to have it traced."""
        since = 0 if is_fused else self._began  # only its operators show that it bumps no version
        if torch.is_grad_enabled() or self._endangers_a_slot(parameters, gradients, since):
            return None
        call, positions = self._recorder.call_at(frame)
        self._recorder.name_library(call, frame, positions)
        self._trace.operations += 1
        prepared = []
        for parameter in parameters:
            found = self._writes.prepare(parameter, update.__name__, "counted", call, positions)
            if found:
                prepared.append((parameter, *found))
        return prepared

    def commit(self, prepared: Prepared) -> None:
        for parameter, memory, write in prepared:
            write.bumps = version_of(parameter) - write.version
            self._writes.commit(memory, write)

    def _endangers_a_slot(self, parameters: Any, gradients: Any, since: int) -> bool:
        known = self._ledger.known_memory
        is_saved = any(memory and memory.slots for memory in map(known, tensors_in(gradients)))
        return is_saved or any(_may_be_spoiled(known(each), since) for each in parameters)


def _may_be_spoiled(memory: Memory | None, since: int) -> bool:
    """An output left by an earlier cell or step keeps saves that are old, or stale already."""
    slot = memory.newest_slot() if memory and memory.slots else None
    return slot is not None and slot.time > since and not slot.is_stale
