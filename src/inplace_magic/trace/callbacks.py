"""Switches the mode back on inside the user's hooks while a backward pass runs without it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from inplace_magic.trace.mode import TracingMode
from inplace_magic.trace.torch_api import has_mode, push_mode, remove_mode, saved_tensor_hooks


@contextmanager
def observing_hooks(mode: TracingMode) -> Iterator[None]:
    """Costs nothing unless the engine calls Python. A debugger keeps its own trace function."""
    if sys.gettrace() is not None:
        yield
        return

    def on_return(frame: FrameType, event: str, argument: object) -> Any:
        if event == "return":
            remove_mode(mode)
        return on_return

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        # Saved-tensor hooks are active while a checkpoint recomputes, which we have seen already.
        if has_mode(mode) or not mode.recorder.stack.document(frame.f_code) or saved_tensor_hooks():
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
