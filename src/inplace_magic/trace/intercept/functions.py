"""Reads the nodes of custom Functions, which no operator makes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor

from inplace_magic.model.timeline import View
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
from inplace_magic.trace.details import add_view
from inplace_magic.trace.intercept.checkpoints import Checkpoints, Region
from inplace_magic.trace.intercept.hooks import Hooks
from inplace_magic.trace.ledger import RECORD_KEY
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import current_mode
from inplace_magic.trace.saves import Call


def patches() -> Iterator[Patch]:
    owner, frames_above = function_entry()
    yield wrapped(owner, "apply", lambda _: _around_function(frames_above), classmethod)


@contextmanager
def hearing_new_nodes() -> Iterator[None]:
    """Catch a Function that is called through an `apply` from before it was wrapped."""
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
        checkpoints, functions = recorder.listener(Checkpoints), recorder.listener(Functions)
        region = recorder.observe(checkpoints.enter_function, cls, args)
        try:
            functions.enter()
            result = run(*args, **kwargs)
        finally:
            functions.leave()
            if region:
                checkpoints.leave_function()
        frame = sys._getframe(frames_above).f_back
        recorder.observe(functions.note_result, frame, cls, result, region)
        return result

    return apply


def _hear_node(node: nodes.Node) -> None:
    if nodes.is_custom(node) and (mode := current_mode()):
        mode.recorder.listener(Functions).hear_node(sys._getframe().f_back, node)


class Functions(Listener):
    def __init__(self, recorder: Recorder, parts: Parts) -> None:
        self._recorder = recorder
        self._ledger = parts.ledger
        self._saves = parts.saves
        self._writes = parts.writes

    def enter(self) -> None:
        self._writes.functions_running += 1

    def leave(self) -> None:
        self._writes.functions_running -= 1

    def note_result(
        self, frame: FrameType, function: type, result: Any, region: Region | None
    ) -> None:
        call, positions = self._recorder.call_at(frame)
        results = tensors_in((result,))
        if function.__name__ == "CompiledFunction":
            self._recorder.note_unseen("compiled")
        if call.visit.detail and results:
            call.visit.detail.result = self._ledger.info(results[0])
            call.visit.detail.result_is_value = isinstance(result, Tensor) and call.library is None
        if region:
            call.hidden = sorted(region.needed, key=lambda slot: slot.time)
        for tensor in results:
            self._read_output(tensor, function, call, frame)
        self._recorder.resume(positions)  # `ctx` may hold an array

    def hear_node(self, frame: FrameType | None, node: nodes.Node) -> None:
        """Read a new node, unless it is made inside our wrapper of `apply`, which will."""
        if not self._writes.functions_running:
            self._recorder.observe(self._read_node, frame, node)

    def _read_node(self, frame: FrameType | None, node: nodes.Node) -> None:
        call, _ = self._recorder.call_at(frame)
        self._saves.read(node, call)

    def _read_output(self, tensor: Tensor, function: type, call: Call, frame: FrameType) -> None:
        node: nodes.Node = None if is_out_of_date(tensor) else grad_fn_of(tensor)
        if not nodes.is_custom(node):
            return
        if RECORD_KEY not in node.metadata:
            self._recorder.listener(Hooks).note_on_node(node, nodes.backward_of(node), frame)
        self._saves.label(self._saves.read(node, call), tensor)
        memory, source = self._ledger.memory(tensor), self._ledger.info(base_of(tensor))
        if tensor._is_view() and memory and source:
            made = self._ledger.infos([tensor])
            view = View(call.visit, call.time, function.__name__, source, made, True, call.library)
            view.by_function = True
            add_view(view, memory)
