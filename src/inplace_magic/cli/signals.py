"""Lets a report be written when the process is told to stop."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

from inplace_magic.cli.terminal import flush_script_output
from inplace_magic.torch_compat.patching import Function, wrapped

STOPPING: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)
# A closed terminal sends SIGHUP. Under `nohup` it is ignored, and has to stay so.
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
    STOPPING += (signal.SIGHUP,)
_CONTROL_C_EXIT = 0xC000013A  # how Python on Windows ends after Ctrl-C
_HARD_EXIT = os._exit


@contextmanager
def handling(handler: Any, numbers: tuple[int, ...] = STOPPING) -> Iterator[None]:
    is_allowed = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number in numbers if is_allowed}
    try:
        yield
    finally:
        for number, own in earlier.items():
            if own is not None and signal.getsignal(number) is handler:
                signal.signal(number, own)


@contextmanager
def before_termination(last_words: Callable[[], None]) -> Iterator[None]:
    """Call `last_words` on SIGTERM, and then die of it, with no `finally` of the script run."""

    def terminate(number: int, frame: object) -> None:
        if signal.getsignal(number) is not terminate:
            return  # the script's own handler is calling the one that it found
        try:
            last_words()
        finally:
            exit_now(-number)

    is_unclaimed = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with handling(terminate, (signal.SIGTERM,) if is_unclaimed else ()):
        yield


def before_hard_exit(last_words: Callable[[int], object]) -> AbstractContextManager[object]:
    """Call `last_words` if the script calls `os._exit`, as some do to escape their threads."""
    owner = os.getpid(), threading.get_ident()

    def make(original: Function) -> Function:
        def hard_exit(status: int) -> Any:
            if (os.getpid(), threading.get_ident()) == owner:
                last_words(status)
            return original(status)

        return hard_exit

    return wrapped(os, "_exit", make)


def exit_now(status: int) -> NoReturn:
    """End the process without Python's clean-up. A negative status is death by that signal."""
    flush_script_output()
    if sys.platform == "win32":
        _HARD_EXIT(windows_status(status))
    if status < 0:
        if -status in STOPPING:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    _HARD_EXIT(status if status >= 0 else 128 - status)


def windows_status(status: int) -> int:
    """Return what `os._exit` takes on Windows, where `subprocess` reports 32 bits with no sign."""
    if status == -signal.SIGINT:
        status = _CONTROL_C_EXIT
    return ctypes.c_int32(128 - status if status < 0 else status).value


def _restore_in_child() -> None:
    """Take our handler out, so that a forked worker dies of SIGTERM even inside C code."""
    if getattr(signal.getsignal(signal.SIGTERM), "__module__", None) == __name__:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)
