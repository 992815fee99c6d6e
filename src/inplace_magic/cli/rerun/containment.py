"""Keeps a run that only we asked for away from the user's files, up to the process's end."""

from __future__ import annotations

import atexit
import multiprocessing
import signal
from collections.abc import Callable, Set
from contextlib import ExitStack
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from inplace_magic.cli import signals
from inplace_magic.cli.workers import job_of
from inplace_magic.torch_compat.patching import Function, wrapped
from inplace_magic.verify.files.guard import WouldHarmFile, guarding_files


class Containment:
    def __init__(self, touched: Set[str], answer: Callable[[object], None]) -> None:
        self._touched = touched
        self._answer = answer
        self._guards = ExitStack()

    def __enter__(self) -> None:
        self._guards.enter_context(guarding_files(self._touched))
        self._guards.enter_context(wrapped(BaseProcess, "start", _refusing_workers))

    def __exit__(self, *_: object) -> None:
        self._guards.close()  # reached only after an internal error

    def end(self, answer: object) -> NoReturn:
        with signals.handling(signal.SIG_IGN):
            self._answer(answer)
            atexit._run_exitfuncs()  # now, because the script's handlers may write too
            self._guards.close()
            signals.exit_now(0)


def _refusing_workers(original: Function) -> Function:
    def start(process: Any) -> Any:
        # Only a forked process inherits the guard, and its findings would not reach us.
        is_forked = (process._start_method or multiprocessing.get_start_method()) == "fork"
        is_loader = getattr(process._target, "__module__", "").startswith("torch.utils.data")
        if job_of(process) or not (is_forked or is_loader):
            raise WouldHarmFile("started a process, whose writes cannot be watched")
        return original(process)

    return start
