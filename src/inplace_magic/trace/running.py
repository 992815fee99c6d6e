"""The check that is running on this thread, and guarded ways for a wrapper to reach it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from inplace_magic.trace.mode import TracingMode
from inplace_magic.trace.torch_api import (
    has_mode,
    push_mode,
    remove_mode,
    top_mode,
    unobserved,
)


class Running(threading.local):
    mode: TracingMode | None = None


RUNNING = Running()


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
