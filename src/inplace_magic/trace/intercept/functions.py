"""Reads the nodes of custom Functions, which no operator makes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor

from inplace_magic.model.events import View
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.operators import tensors_in
from inplace_magic.torch_compat.patching import Function, Patch, wrapped
from inplace_magic.torch_compat.torch_api import (
    RAW_APPLY,
    C,
    base_of,
    function_entry,
    grad_fn_of,
    hide_from_compiler,
    is_out_of_date,
)
from inplace_magic.trace.intercept.checkpoints import Checkpoints, Region
from inplace_magic.trace.intercept.hooks import Hooks
from inplace_magic.trace.ledger import RECORD_KEY
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import current_mode, observe


def patches() -> Iterator[Patch]:
    owner, frames_above = function_entry()
    yield wrapped(owner, "apply", lambda _: _around_function(frames_above), classmethod)


@contextmanager
def hearing_new_nodes() -> Iterator[None]:
    """For a Function called through an `apply` that was bound before it was wrapped."""
    if not hasattr(C._autograd, "_push_node_creation_hook"):
        yield
        return
    hide_from_compiler(_hear_node.__code__, callees_too=True)
    C._autograd._push_node_creation_hook(_hear_node)
    try:
        yield
    finally:
        C._autograd._pop_node_creation_hook()


def _around_function(frames_above: int) -> Function:
    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        run = RAW_APPLY.__get__(None, cls)
        mode = current_mode()
        if mode is None or cls.__name__ == "_NoopSaveInputs":  # how torch 2.11 checkpoints inputs
            return run(*args, **kwargs)
        recorder = mode.recorder
        checkpoints = recorder.part(Checkpoints)
        observe(mode, recorder.settle)
        region = observe(mode, checkpoints.enter_function, cls, args)
        try:
            recorder.writes.functions_running += 1
            result = run(*args, **kwargs)
        finally:
            recorder.writes.functions_running -= 1
            if region:
                checkpoints.leave_function()
        frame = sys._getframe(frames_above).f_back
        observe(mode, _note_function, recorder, frame, cls, result, region)
        return result

    return apply


def _note_function(
    recorder: Recorder, frame: FrameType, function: type, result: Any, region: Region | None
) -> None:
    recorder.settle()
    call, steps = recorder.call_at(frame)
    results = tensors_in((result,))
    if function.__name__ == "CompiledFunction":
        recorder.trace.unseen.add("compiled")
    if call.visit.detail and results:
        call.visit.detail.result = recorder.ledger.info(results[0])
        call.visit.detail.result_is_value = isinstance(result, Tensor) and call.library is None
    if region:
        call.hidden = sorted(region.needed, key=lambda slot: slot.time)
    for tensor in results:
        node: nodes.Node = None if is_out_of_date(tensor) else grad_fn_of(tensor)
        if not nodes.is_custom(node):
            continue
        if RECORD_KEY not in node.metadata:
            recorder.part(Hooks).note(node, nodes.backward_of(node), frame)
        recorder.saves.label(recorder.saves.read(node, call), tensor)
        memory, source = recorder.ledger.memory(tensor), recorder.ledger.info(base_of(tensor))
        if tensor._is_view() and memory and source:
            made = recorder.ledger.infos([tensor])
            view = View(call.visit, call.time, function.__name__, source, made, True, call.library)
            view.by_function = True
            recorder.note_view(view, memory)
    recorder.resume(steps)  # `ctx` may hold an array


def _hear_node(node: Any) -> None:
    mode = current_mode() if nodes.is_custom(node) else None
    if mode and not mode.recorder.writes.functions_running:
        observe(mode, _note_node, mode.recorder, sys._getframe().f_back, node)


def _note_node(recorder: Recorder, frame: FrameType, node: nodes.Node) -> None:
    recorder.settle()
    recorder.saves.read(node, recorder.call_at(frame)[0])
