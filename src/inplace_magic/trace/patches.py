"""The wrappers that are in place while any check runs. Each passes straight through elsewhere."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from inplace_magic.source.registry import PACKAGE_FOLDER, SOURCES
from inplace_magic.trace import composites, side_doors
from inplace_magic.trace.backward import BackwardPass
from inplace_magic.trace.callbacks import observing_hooks
from inplace_magic.trace.ledger import RECORD_KEY
from inplace_magic.trace.mode import TracingMode
from inplace_magic.trace.patching import Function, replaced, wrapped
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import RUNNING, current_mode, mode_off, observe
from inplace_magic.trace.torch_api import (
    RAW_APPLY,
    C,
    function_entry,
    has_mode,
    hide_from_compiler,
    push_mode,
    remove_mode,
)

_OPTIMIZERS = ("adadelta", "adagrad", "adam", "adamax", "nadam", "radam", "rmsprop", "sgd")


_passes: list[TracingMode] = []  # checks that are inside a backward pass, on any thread


def install(undo: ExitStack) -> None:
    def wrap(owner: Any, name: str, make: Callable[[Function], Function], kind: Any = None) -> None:
        undo.enter_context(wrapped(owner, name, make, kind))

    for code in (
        TracingMode.__torch_dispatch__.__code__,
        observe.__code__,
        current_mode.__code__,
        note_new_node.__code__,
    ):
        hide_from_compiler(code, callees_too=True)
    wrap(torch.autograd, "_engine_run_backward", _around_backward)
    owner, frames_above = function_entry()
    wrap(owner, "apply", lambda _: _around_function(frames_above), classmethod)
    wrap(BackwardCFunction, "apply", _around_custom_backward)
    wrap(BackwardCFunction, "apply_boxed", _around_custom_backward)
    wrap(torch.utils.checkpoint._CheckpointFrame, "__init__", _noting(_note_checkpoint))
    wrap(torch.utils, "swap_tensors", _noting(lambda recorder, *_: recorder.settle()))
    wrap(Tensor, "__new__", _around_constructor, staticmethod)
    wrap(Tensor, "numpy", _noting(_note_export))
    wrap(Tensor, "__dlpack__", _noting(_note_export))
    wrap(Tensor, "requires_grad_", _noting(side_doors.note_new_leaf))
    for name in ("apply_", "map_", "map2_"):
        wrap(Tensor, name, _noting(functools.partial(_note_elementwise, name)))
    for name in _OPTIMIZERS:
        wrap(sys.modules.get(f"torch.optim.{name}"), name, _around_update)
    wrap(threading.Thread, "start", _noting(_note_thread))
    wrap(ThreadPoolExecutor, "submit", _noting(_note_task))
    wrap(warnings, "_showwarnmsg", _around_warning)
    data = C.TensorBase.data
    setter = _noting(side_doors.note_data_assignment)(data.__set__)
    undo.enter_context(replaced(Tensor, "data", property(data.__get__, setter)))
    undo.callback(composites.install())


def _noting(note: Function) -> Callable[[Function], Function]:
    def make(original: Function) -> Function:
        def noting(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and (mode := current_mode()):
                observe(mode, note, mode.recorder, sys._getframe(1), *args[:2])
            return original(*args, **kwargs)

        return noting

    return make


def _note_checkpoint(recorder: Recorder, frame: FrameType, *_: Any) -> None:
    side_doors.note_checkpoint(recorder, frame)


def _note_export(recorder: Recorder, frame: FrameType, tensor: Tensor, *_: Any) -> None:
    side_doors.note_numpy_export(recorder, frame, tensor)


def _note_elementwise(
    name: str, recorder: Recorder, frame: FrameType, tensor: Tensor, *_: Any
) -> None:
    side_doors.note_write(recorder, frame, tensor, name, "uncounted")


def _note_thread(recorder: Recorder, frame: FrameType, thread: threading.Thread, *_: Any) -> None:
    _note_task(recorder, frame, None, getattr(thread, "_target", None) or thread.run)


def _note_task(recorder: Recorder, frame: FrameType, executor: Any, task: Any = None) -> None:
    code = getattr(getattr(task, "func", task), "__code__", None)
    if SOURCES.document((code or frame.f_code).co_filename):
        recorder.trace.unseen.add("thread")


def _around_warning(original: Function) -> Function:
    def show(warning: warnings.WarningMessage) -> Any:
        # A kernel's warning names the Python line that called it, which under a mode is ours.
        frame: FrameType | None = sys._getframe()
        while frame is not None and warning.filename.startswith(PACKAGE_FOLDER):
            warning.filename, warning.lineno = frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        return original(warning)

    return show


def _around_constructor(original: Function) -> Function:
    def construct(cls: type, *args: Any, **kwargs: Any) -> Any:
        # A mode gives the new tensor a plain Python object, which a subclass then cannot claim.
        mode = None if cls is Tensor or torch.compiler.is_dynamo_compiling() else current_mode()
        if mode is None:
            return original(cls, *args, **kwargs)
        with mode_off(mode):
            return original(cls, *args, **kwargs)

    return construct


def _around_update(original: Function) -> Function:
    def update(*args: Any, **kwargs: Any) -> Any:
        mode = None if torch.compiler.is_dynamo_compiling() or len(args) < 2 else current_mode()
        if mode is None:
            return original(*args, **kwargs)
        recorder, name = mode.recorder, original.__name__
        updates = observe(
            mode, side_doors.begin_update, recorder, sys._getframe(1), name, *args[:2]
        )
        if updates is None:
            return original(*args, **kwargs)
        with mode_off(mode):
            result = original(*args, **kwargs)
        observe(mode, side_doors.end_update, recorder, updates)
        return result

    return update


def _around_function(frames_above: int) -> Function:
    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        run = RAW_APPLY.__get__(None, cls)
        mode = current_mode()
        if mode is None or cls.__name__ == "_NoopSaveInputs":  # how torch 2.11 checkpoints inputs
            return run(*args, **kwargs)
        recorder = mode.recorder
        observe(mode, recorder.settle)
        outer, region = recorder.reentrant_region, None
        if outer is None and "Checkpoint" in cls.__name__ and torch.is_grad_enabled():
            region = observe(mode, side_doors.reentrant_region, recorder, args)
            recorder.reentrant_region = region
        try:
            recorder.wrapped_functions += 1
            result = run(*args, **kwargs)
        finally:
            recorder.wrapped_functions -= 1
            recorder.reentrant_region = outer
        frame = sys._getframe(1 + frames_above)
        observe(mode, side_doors.note_function, recorder, frame, cls, result, region)
        return result

    return apply


def note_new_node(node: Any) -> None:
    """For a custom Function called through an `apply` that was bound before it was wrapped."""
    mode = current_mode() if isinstance(node, BackwardCFunction) else None
    if mode and not mode.recorder.wrapped_functions:
        observe(mode, side_doors.note_function_node, mode.recorder, sys._getframe(1), node)


def _around_custom_backward(original: Function) -> Function:
    def backward(context: Any, *args: Any) -> Any:
        # On CUDA this is one of autograd's threads, where RUNNING is empty.
        mode = RUNNING.mode or (_passes[-1] if len(set(_passes)) == 1 else None)
        is_ours = mode in _passes and RECORD_KEY in context.metadata
        if mode is None or not is_ours or has_mode(mode):
            return original(context, *args)
        try:
            push_mode(mode)
            return original(context, *args)
        finally:
            remove_mode(mode)

    return backward


def _around_backward(original: Function) -> Function:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        mode = current_mode()
        if mode is None:
            return original(*args, **kwargs)
        observed = observe(mode, _begin_pass, mode, sys._getframe(1), *args, **kwargs)
        result = error = None
        try:
            _passes.append(mode)
            with mode_off(mode), observing_hooks(mode):
                result = original(*args, **kwargs)
            return result
        except BaseException as raised:
            error = raised
            raise
        finally:
            _passes.remove(mode)
            if observed:
                observe(mode, observed.finish, result, error)
            observed = error = None  # a traceback holds this frame; these hold the graph

    return run_backward


def _begin_pass(
    mode: TracingMode,
    frame: FrameType,
    outputs: Any,
    gradients: Any,
    retains: bool,
    creates_graph: bool,
    inputs: Any,
    *_: Any,
    accumulate_grad: bool,
    **__: Any,
) -> BackwardPass:
    return BackwardPass(
        mode.recorder,
        frame,
        outputs,
        inputs,
        retains=bool(retains),
        creates_graph=bool(creates_graph),
        accumulates=accumulate_grad,
    )
