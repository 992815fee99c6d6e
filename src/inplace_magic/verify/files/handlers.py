"""Takes back the handlers that a trial sets up, which could save its results long after it."""

from __future__ import annotations

import atexit
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from inplace_magic.source.registry import is_installed
from inplace_magic.torch_compat.patching import Function, replaced, wrapped


@contextmanager
def keeping_handlers() -> Iterator[None]:
    """Leave the handlers of logs, of signals and of the exit as they were before the block."""
    with (
        _keeping_log_handlers(),
        _keeping_signal_handlers(),
        wrapped(atexit, "register", _for_libraries_alone),
    ):
        yield


def _for_libraries_alone(original: Function) -> Function:
    """A library may register its clean-up only once, and needs it for later work too."""

    def register(handler: Function, /, *args: Any, **kwargs: Any) -> Any:
        is_library = is_installed(sys._getframe(1).f_code.co_filename)
        return original(handler, *args, **kwargs) if is_library else handler

    return register


@contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    earlier = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            # None stands for a handler that was set in C, which Python cannot set again.
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


@contextmanager
def _keeping_log_handlers() -> Iterator[None]:
    """Give each logger its handlers back after the block, which cannot close them meanwhile."""
    earlier = {logger: list(logger.handlers) for logger in _loggers()}
    kept = {handler for handlers in earlier.values() for handler in handlers}
    with ExitStack() as stack:
        for handler in kept:
            stack.enter_context(replaced(handler, "close", lambda: None))
        try:
            yield
        finally:
            for logger in _loggers():
                added = [handler for handler in logger.handlers if handler not in kept]
                for handler in added:
                    handler.close()
                # A library that the block has imported needs its NullHandler to stay quiet.
                quiet = [handler for handler in added if type(handler) is logging.NullHandler]
                logger.handlers[:] = earlier.get(logger, quiet)


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]
