"""Holds Ctrl-C back while the user's variables are in no state to be left."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class Interrupts:
    """Inside this context, KeyboardInterrupt is raised only in code that `allowing` runs.

    An interrupt that comes at any other time only sets `has_come`, for the caller to act on.
    """

    def __init__(self) -> None:
        self.has_come = False
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread():  # the only one that gets signals
            for number in map(int, signal.valid_signals()):
                handler = signal.getsignal(number)
                is_ctrl_c = number == signal.SIGINT and callable(handler)
                if is_ctrl_c or handler is signal.default_int_handler:
                    self._handlers[number] = handler
            for number in self._handlers:
                signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def allowing(self, code: Callable[[], object]) -> None:
        if self.has_come:
            raise KeyboardInterrupt
        code()

    def _handle(self, number: int, interrupted: FrameType | None) -> None:
        # The stack decides, because an interrupt could land between a flag and its reset.
        self.has_come, frame = True, interrupted
        while frame is not None and frame.f_code is not Interrupts.allowing.__code__:
            frame = frame.f_back
        if frame is not None:
            self._handlers[number](number, interrupted)
