"""Checks the processes that a script starts on its own functions, as `mp.spawn` does."""

from __future__ import annotations

import functools
import importlib
import os
import pickle
import shutil
import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from inplace_magic.cli.checked_run import CheckedRun, Ending, Result
from inplace_magic.cli.options import Options
from inplace_magic.cli.terminal import own_stream
from inplace_magic.source.registry import SOURCES
from inplace_magic.torch_compat.patching import Function, wrapped

_SPAWN = importlib.import_module("torch.multiprocessing.spawn")
_UNHEARD = "A process that the script started ended or ran on without giving its report."


def job_of(process: Any) -> tuple[Function, str] | None:
    """Return the user's function that a new process is to run, and the name of its file."""
    target = vars(process).get("_target")  # gone once it has been started
    # `mp.spawn` starts a function of its own, which catches what the user's raises.
    job = process._args[0] if target is _SPAWN._wrap else target
    code = getattr(getattr(job, "func", job), "__code__", None)
    document = SOURCES.document(code.co_filename) if code else None
    return (job, document.name) if document else None


@dataclass(frozen=True)
class _Worker:
    """Stands in for a process's function: it runs that under a check, and saves the result."""

    job: Function
    home: str
    options: Options
    path: Path

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        own_stream()
        SOURCES.folder = self.options.folder
        run = CheckedRun(self.home, {}, self.options, self._deliver)
        _, error = run.run(functools.partial(self.job, *args, **kwargs))
        if error:
            raise error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)

    def _deliver(self, result: Result, error: BaseException | None) -> None:
        if self.path.parent.exists():  # else the script has ended without waiting for us
            draft = self.path.with_suffix(".draft")
            draft.write_bytes(pickle.dumps(result))
            draft.replace(self.path)


class Workers:
    """Gives each process that the script starts a check of its own, and gathers the results."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._process = os.getpid()
        self._paths: list[Path] = []

    @functools.cached_property
    def _folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="inplace_magic-"))

    def checking(self) -> AbstractContextManager[object]:
        def make(original: Function) -> Function:
            def start(process: Any) -> Any:
                self._divert(process)
                return original(process)

            return start

        return wrapped(BaseProcess, "start", make)

    def _divert(self, process: Any) -> None:
        # A worker's own workers have no way to report to us.
        found = job_of(process) if os.getpid() == self._process else None
        if found is None:
            return
        self._paths.append(self._folder / str(len(self._paths)))
        worker = _Worker(*found, self._options, self._paths[-1])
        if process._target is _SPAWN._wrap:
            process._args = (worker, *process._args[1:])
        else:
            process._target = worker

    def merge_into(self, own: Result) -> None:
        """Add what the workers have reported to the result of the script's own process."""
        if not self._paths:
            return
        heard: list[Result] = [
            pickle.loads(path.read_bytes()) for path in self._paths if path.exists()
        ]
        shutil.rmtree(self._folder, ignore_errors=True)
        own.has_workers = True
        own.builder = own.builder.merged_with([result.builder for result in heard])
        if len(heard) < len(self._paths):
            own.builder.add_blind_spot(_UNHEARD)
        if own.ending is Ending.FINISHED and any(each.ending is Ending.STEPS for each in heard):
            own.ending = Ending.STEPS
