"""Runs each backward pass with the mode off, except in hooks and custom backward functions."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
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
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import RECORD_KEY
from inplace_magic.trace.mode import TracingMode
from inplace_magic.trace.running import RUNNING, current_mode, mode_off, observe
from inplace_magic.trace.scopes import TORCH_FOLDER
from inplace_magic.trace.witness import Witness

_passes: list[TracingMode] = []  # checks that are inside a backward pass, on any thread


def patches() -> Iterator[Patch]:
    yield wrapped(torch.autograd, "_engine_run_backward", _around_backward)
    yield wrapped(BackwardCFunction, "apply", _around_custom_backward)
    yield wrapped(BackwardCFunction, "apply_boxed", _around_custom_backward)


def _around_backward(original: Function) -> Function:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        mode = current_mode()
        if mode is None or not _has_histories(mode, args):
            return original(*args, **kwargs)
        mode.tell(_announce, args, kwargs)
        observed = observe(mode, _begin, mode, sys._getframe().f_back, args, kwargs)
        result = error = None
        try:
            _passes.append(mode)
            with mode_off(mode), _observing_hooks(mode):
                result = original(*args, **kwargs)
            return result
        except BaseException as raised:
            error = raised
            raise
        finally:
            _passes.remove(mode)
            if observed:
                observed.unhook()
                observe(mode, observed.finish, result, error)
            observed = error = None  # a traceback holds this frame; these hold the graph

    return run_backward


def _has_histories(mode: TracingMode, args: tuple[Any, ...]) -> bool:
    """Rebuilds those of stale views where the engine would. If that fails, so will the engine."""
    with C.DisableTorchFunction():
        views = [tensor for tensor in tensors_in(args[:1] + args[4:5]) if tensor._is_view()]
        try:
            for view in views:
                with mode_off(mode):
                    view.grad_fn  # noqa: B018
        except RuntimeError:
            return False
    return True


def _begin(
    mode: TracingMode, frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> BackwardPass:
    outputs, _, retains, creates_graph, inputs, *_ = args
    return BackwardPass(
        mode.recorder,
        frame,
        outputs,
        inputs,
        retains=bool(retains),
        creates_graph=bool(creates_graph),
        accumulates=kwargs["accumulate_grad"],
    )


def _announce(witness: Witness, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    outputs, _, retains, _, inputs, *_ = args
    graph = Graph(outputs, inputs, kwargs["accumulate_grad"])
    if not retains:
        saving = (node for node in graph.running if nodes.saved_values(node))
        if (oldest := min((node._sequence_nr() for node in saving), default=None)) is not None:
            witness.before_freeing(oldest)
    for leaf in graph.leaves if kwargs["accumulate_grad"] else ():
        witness.before_rebinding(leaf)
        if leaf.grad is not None:
            witness.before_rebinding(leaf.grad)
            witness.before_write(leaf.grad)


def _around_custom_backward(original: Function) -> Function:
    def backward(context: Any, *args: Any) -> Any:
        # On CUDA this is one of autograd's threads, where RUNNING is empty.
        mode = RUNNING.mode or (_passes[-1] if len(set(_passes)) == 1 else None)
        if mode is None or mode not in _passes or has_mode(mode):
            return original(context, *args)
        if not (mode.witnesses or RECORD_KEY in context.metadata):
            return original(context, *args)
        try:
            push_mode(mode)
            return original(context, *args)
        finally:
            remove_mode(mode)

    return backward


@contextmanager
def _observing_hooks(mode: TracingMode) -> Iterator[None]:
    """Costs nothing unless the engine calls Python. A debugger keeps its own trace function."""
    if sys.gettrace() is not None:
        yield
        return

    def on_return(frame: FrameType, event: str, argument: object) -> Any:
        if event == "return":
            remove_mode(mode)
        return on_return

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        try:
            # Saved-tensor hooks are active while a checkpoint recomputes, which we have seen.
            if has_mode(mode) or not _is_of_interest(mode, frame) or saved_tensor_hooks():
                return None
        except Exception as error:
            mode.recorder.fail(error)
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


def _is_of_interest(mode: TracingMode, frame: FrameType) -> bool:
    """The user's own hooks, and for a witness those of libraries too."""
    if mode.recorder.stack.document(frame.f_code):
        return True
    if not mode.witnesses or frame.f_back is None:
        return False
    is_hook = frame.f_back.f_code.co_name == "_engine_run_backward"
    return is_hook and not frame.f_code.co_filename.startswith((TORCH_FOLDER, PACKAGE_FOLDER))
