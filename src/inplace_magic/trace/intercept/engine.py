"""Runs each backward pass with the mode off, except in hooks and custom backward functions."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch.autograd.function import BackwardCFunction

from inplace_magic.source.registry import PACKAGE_FOLDER
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.operators import tensors_in
from inplace_magic.torch_compat.patching import Function, Patch, wrapped
from inplace_magic.torch_compat.torch_api import (
    C,
    has_mode,
    push_mode,
    remove_mode,
    saved_tensor_hooks,
)
from inplace_magic.trace.backward import BackwardPass
from inplace_magic.trace.backward_calls import BackwardCall, Run, wrapping_backward
from inplace_magic.trace.ledger import RECORD_KEY
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.mode import TracingMode
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import RUNNING, current_mode, mode_off
from inplace_magic.trace.scopes import TORCH_FOLDER

_passes: list[TracingMode] = []  # checks that are inside a backward pass, on any thread


def patches() -> Iterator[Patch]:
    yield wrapping_backward(_to_running_check)
    yield wrapped(BackwardCFunction, "apply", _around_custom_backward)
    yield wrapped(BackwardCFunction, "apply_boxed", _around_custom_backward)


def _to_running_check(call: BackwardCall, run: Run) -> Any:
    mode = current_mode()
    return run() if mode is None else mode.recorder.wrap_backward(call, run)()


class Engine(Listener):
    """Announces each backward pass of its check, and records it with a `BackwardPass`."""

    def __init__(self, recorder: Recorder, parts: Parts) -> None:
        self._recorder = recorder
        self._new_pass = functools.partial(BackwardPass, recorder, parts)
        self._stack = parts.stack

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        mode, recorder = current_mode(), self._recorder
        if mode is None or not _has_histories(mode, call):
            return run()
        recorder.announce(_announce, call)
        observed = recorder.peek(self._new_pass, call)
        result = error = None
        try:
            _passes.append(mode)
            with mode_off(mode), self._observing_hooks(mode):
                result = run()
            return result
        except BaseException as raised:
            error = raised
            raise
        finally:
            _passes.remove(mode)
            if observed:
                observed.unhook()
                recorder.peek(observed.finish, result, error)
            observed = error = None  # a traceback holds this frame; these hold the graph

    @contextmanager
    def _observing_hooks(self, mode: TracingMode) -> Iterator[None]:
        """Put the mode on inside hooks. This costs nothing unless the engine calls Python."""
        if sys.gettrace() is not None:  # a debugger keeps its own trace function
            yield
            return

        def on_return(frame: FrameType, event: str, argument: object) -> Any:
            if event == "return":
                remove_mode(mode)
            return on_return

        def on_call(frame: FrameType, event: str, argument: object) -> Any:
            try:
                self._stack.note_call(frame)
                # Saved-tensor hooks are active while a checkpoint recomputes, which we have seen.
                if has_mode(mode) or not self._is_of_interest(frame) or saved_tensor_hooks():
                    return None
            except Exception as error:
                self._recorder.fail(error)
                return None
            frame.f_trace_lines = False
            push_mode(mode)
            return on_return

        vars(on_return)["is_idle"] = True  # it reads no variables, so `local_variables` may tidy up
        try:
            sys.settrace(on_call)
            yield
        finally:
            if sys.gettrace() is on_call:
                sys.settrace(None)

    def _is_of_interest(self, frame: FrameType) -> bool:
        """The user's own hooks are, and so are those of libraries while writes are announced."""
        if self._stack.document(frame.f_code):
            return True
        if not self._recorder.is_announcing or frame.f_back is None:
            return False
        is_hook = frame.f_back.f_code.co_name == "_engine_run_backward"
        return is_hook and not frame.f_code.co_filename.startswith((TORCH_FOLDER, PACKAGE_FOLDER))


def _has_histories(mode: TracingMode, call: BackwardCall) -> bool:
    """Rebuild the histories of stale views, as the engine would. If this fails, so will that."""
    with C.DisableTorchFunction():
        views = [tensor for tensor in tensors_in((call.outputs, call.inputs)) if tensor._is_view()]
        try:
            for view in views:
                with mode_off(mode):
                    view.grad_fn  # noqa: B018
        except RuntimeError:
            return False
    return True


def _announce(listener: Listener, call: BackwardCall) -> None:
    graph = call.graph()
    if not call.retains:
        numbers = [node._sequence_nr() for node in graph.running if nodes.saved_values(node)]
        if numbers:
            listener.before_freeing(min(numbers))
    if call.accumulates:
        for leaf in graph.leaves:
            listener.before_rebinding(leaf)
            if leaf.grad is not None:
                listener.before_rebinding(leaf.grad)
                listener.before_write(leaf.grad)


def _around_custom_backward(original: Function) -> Function:
    def backward(context: Any, *args: Any) -> Any:
        # On CUDA this is one of autograd's threads, where RUNNING is empty.
        mode = RUNNING.mode or (_passes[-1] if len(set(_passes)) == 1 else None)
        if mode is None or mode not in _passes or has_mode(mode):
            return original(context, *args)
        if not (mode.recorder.is_announcing or RECORD_KEY in context.metadata):
            return original(context, *args)
        try:
            push_mode(mode)
            return original(context, *args)
        finally:
            remove_mode(mode)

    return backward
