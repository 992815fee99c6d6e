"""The check that is running on this thread, and guarded ways for a wrapper to reach it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from inplace_magic.torch_compat.patching import Function
from inplace_magic.torch_compat.torch_api import (
    has_mode,
    push_mode,
    remove_mode,
    top_mode,
    unobserved,
)
from inplace_magic.trace.mode import TracingMode
from inplace_magic.trace.witness import Witness


class Running(threading.local):
    def __init__(self) -> None:
        self.mode: TracingMode | None = None
        self.witnesses: tuple[Witness, ...] = ()


RUNNING = Running()


@contextmanager
def witnessed_by(witness: Witness) -> Iterator[None]:
    """For this thread's running tracer, and those that it starts meanwhile."""
    mode, earlier = RUNNING.mode, RUNNING.witnesses
    try:
        RUNNING.witnesses = (*earlier, witness)
        if mode:
            mode.witnesses = RUNNING.witnesses
        yield
    finally:
        RUNNING.witnesses = tuple(other for other in RUNNING.witnesses if other is not witness)
        if mode:
            mode.witnesses = RUNNING.witnesses


def observe(mode: TracingMode | None, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a step of ours where the user's modes cannot see it, and no error of it can escape."""
    if mode is None or not mode.recorder.is_working:
        return None
    try:
        with unobserved():
            return step(*args, **kwargs)
    except Exception as error:
        mode.recorder.fail(error)
        return None


def current_mode() -> TracingMode | None:
    """Our mode, if it is on. Autograd's threads have it on their stack but not in RUNNING."""
    mode = RUNNING.mode or top_mode()
    return mode if type(mode) is TracingMode and has_mode(mode) else None


def noting(note: Function, tell: Function | None = None) -> Callable[[Function], Function]:
    """Makes a wrapper that first calls `note(recorder, calling frame, *arguments)`.

    Before that, `tell(witness, *arguments)` is called for each witness.
    """

    def make(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and (mode := current_mode()):
                if tell:
                    mode.tell(tell, *args, *kwargs.values())
                frame = sys._getframe().f_back
                observe(mode, note, mode.recorder, frame, *args, *kwargs.values())
            return original(*args, **kwargs)

        return wrapper

    return make


@contextmanager
def mode_off(mode: TracingMode) -> Iterator[None]:
    """Only when it is on top: under another mode, PyTorch behaves the same with or without ours."""
    is_on_top = top_mode() is mode
    try:
        if is_on_top:
            remove_mode(mode)
        yield
    finally:
        if is_on_top and not has_mode(mode):
            push_mode(mode)
