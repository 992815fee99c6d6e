"""The check that is running on this thread, and how wrappers and listeners reach it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch

from inplace_magic.torch_compat.patching import Function
from inplace_magic.torch_compat.torch_api import (
    has_mode,
    hide_from_compiler,
    push_mode,
    remove_mode,
    top_mode,
)
from inplace_magic.trace.backward_calls import wrapping_backward
from inplace_magic.trace.listeners import Listener, hears
from inplace_magic.trace.mode import TracingMode
from inplace_magic.trace.recorder import Recorder


class Running(threading.local):
    def __init__(self) -> None:
        self.mode: TracingMode | None = None
        self.guests: tuple[Listener, ...] = ()


RUNNING = Running()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Attach `listener` to this thread's running check, and to those that it starts meanwhile."""
    mode = RUNNING.mode
    is_around = hears(listener, "around_backward")
    try:
        _set_guests(mode, (*RUNNING.guests, listener))
        with wrapping_backward(listener.around_backward) if is_around else nullcontext():
            yield
    finally:
        _set_guests(mode, tuple(guest for guest in RUNNING.guests if guest is not listener))


def _set_guests(mode: TracingMode | None, guests: tuple[Listener, ...]) -> None:
    RUNNING.guests = guests
    if mode:
        mode.recorder.set_guests(guests)


def current_mode() -> TracingMode | None:
    """Return our mode if it is on. Autograd's threads have it on their stack, not in RUNNING."""
    mode = RUNNING.mode or top_mode()
    return mode if type(mode) is TracingMode and has_mode(mode) else None


def noting(
    note: Function,
    announce: Function | None = None,
    *,
    on: type[Listener] | None = None,
    reads_slots: bool = True,
) -> Callable[[Function], Function]:
    """Make a wrapper that calls `note(receiver, calling frame, *arguments)` before the original.

    The receiver is the check's own listener of the class `on`, or else its recorder. A note that
    `reads_slots` finds them up to date, which ends the waiting of saves.
    Before the note, `announce(listener, *arguments)` is called for each listener of announcements.
    """

    def before(recorder: Recorder, frame: FrameType | None, arguments: tuple[Any, ...]) -> None:
        if announce:
            recorder.announce(announce, *arguments)
        guard = recorder.observe if reads_slots else recorder.peek
        guard(note, recorder.listener(on) if on else recorder, frame, *arguments)

    def make(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and (mode := current_mode()):
                before(mode.recorder, sys._getframe().f_back, (*args, *kwargs.values()))
            return original(*args, **kwargs)

        hide_from_compiler(before.__code__, callees_too=True)
        return wrapper

    return make


@contextmanager
def mode_off(mode: TracingMode) -> Iterator[None]:
    """Take our mode off if it is on top. Under another, PyTorch behaves the same either way."""
    is_on_top = top_mode() is mode
    try:
        if is_on_top:
            remove_mode(mode)
        yield
    finally:
        if is_on_top and not has_mode(mode):
            push_mode(mode)
