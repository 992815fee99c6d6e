"""A child process does one job: the real run, a further run after a fix, or a trial."""

from __future__ import annotations

import atexit
import importlib
import linecache
import multiprocessing
import os
import pickle
import random
import signal
import sys
from collections.abc import Callable, Iterable, Set
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from importlib.machinery import SourceFileLoader
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

import torch

from inplace_magic.cli import real_run, signals
from inplace_magic.cli.checked_run import CheckedRun
from inplace_magic.cli.options import Options
from inplace_magic.cli.script import Script, status_of
from inplace_magic.cli.steps import StepLimit
from inplace_magic.cli.workers import job_of
from inplace_magic.diagnose.summary import diagnose
from inplace_magic.report import EditedSource
from inplace_magic.rewrite.planned import Rewrite
from inplace_magic.source.document import Document, split_lines
from inplace_magic.source.registry import SOURCES
from inplace_magic.torch_compat.patching import Function, wrapped
from inplace_magic.verify.files.guard import WouldHarmFile, guarding_files
from inplace_magic.verify.observed_run import TrialLimits, TrialRun
from inplace_magic.verify.outcome import CannotRun

FURTHER_STEPS = 200  # that a run goes on beyond the fault, at most

Answer = Callable[[object], None]


@dataclass(frozen=True)
class RealRun:
    """Runs the script as the user asked, and answers with a Result."""

    def do(self, options: Options, answer: Answer) -> NoReturn:
        real_run.run_and_exit(options, answer)


@dataclass(frozen=True)
class FurtherRun:
    """Runs the files as they now are, out of sight, and answers with a Result."""

    touched: Set[str]
    steps: int

    def do(self, options: Options, answer: Answer) -> NoReturn:
        script, contained = Script(options), _Containment(self.touched, answer)
        options = replace(options, steps=self.steps)
        run = CheckedRun(
            script.home, script.namespace, options, lambda result, _: contained.end(result)
        )
        with contained:
            run.run(script.run)
        raise AssertionError("the run has ended the process")


@dataclass(frozen=True)
class Trial:
    """Runs the script with a rewrite laid over it, and answers with an Outcome or CannotRun."""

    touched: Set[str]
    limits: TrialLimits
    rewrite: Rewrite
    is_reference: bool = False

    def do(self, options: Options, answer: Answer) -> NoReturn:
        overlay = _Overlay(self.rewrite.sources, options.folder)
        script, contained = Script(options, overlay.code_for), _Containment(self.touched, answer)
        run = TrialRun(script.namespace, self.limits, self.rewrite.added_passes)
        unstoppable = CannotRun("the script catches every exception, so a trial cannot be ended")
        backstop = StepLimit(
            self.limits.failing_pass + FURTHER_STEPS, lambda: contained.end(unstoppable)
        )

        def code() -> None:
            try:
                with backstop.counting(), signals.before_hard_exit(sys.exit):
                    script.run()
            except SystemExit as request:
                if status_of(request):
                    raise

        interrupted = CannotRun("it was interrupted")
        with contained, signals.handling(lambda *_: contained.end(interrupted)):
            with overlay.over_imports():
                trace = run.execute(code, is_reference=self.is_reference)
            try:
                if backstop.is_reached:
                    raise unstoppable
                diagnosis = diagnose(trace, script.home, SOURCES.history)
                outcome = run.outcome(diagnosis, existed=lambda _: False)
                if overlay.unloaded and diagnosis.findings:
                    raise CannotRun(f"the script does not load {min(overlay.unloaded)} by import")
            except CannotRun as obstacle:
                contained.end(obstacle)
            contained.end(outcome)


def serve(request: Path, options: Options) -> NoReturn:
    """Do the job that is pickled in `request`, and put the answer in its place."""
    file = request.open("r+b")  # opened now, so that the guard has no say in it
    job, seed = pickle.load(file)
    file.seek(0)
    file.truncate()

    def answer(value: object) -> None:
        file.write(pickle.dumps(value))
        file.close()

    random.seed(seed)
    torch.manual_seed(seed)
    with suppress(ImportError):
        importlib.import_module("numpy.random").seed(seed)
    job.do(options, answer)
    raise AssertionError("a job ends the process")


class _Containment:
    """Keeps a run that only we asked for away from the user's files, up to the process's end."""

    def __init__(self, touched: Set[str], answer: Answer) -> None:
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


class _Overlay:
    """Lays a rewrite over the files that this process imports, and leaves the disk as it is."""

    def __init__(self, sources: Iterable[EditedSource], folder: Path) -> None:
        self._documents = {
            os.path.realpath(folder / source.file): Document(source.file, source.after)
            for source in sources
        }
        self.unloaded = {document.name for document in self._documents.values()}

    def code_for(self, filename: str) -> CodeType | None:
        document = self._documents.get(os.path.realpath(filename))
        if document is None:
            return None
        self.unloaded.discard(document.name)
        SOURCES.stand_ins[filename] = document
        # `inspect.getsource` and TorchScript read this. With no time it is never read anew.
        lines = [line.rstrip("\r\n") + "\n" for line in split_lines(document.compiled)]
        linecache.cache[filename] = (len(document.text), None, lines, filename)
        return compile(document.compiled, filename, "exec", dont_inherit=True)

    def over_imports(self) -> AbstractContextManager[object]:
        def make(original: Function) -> Function:
            return lambda loader, name: self.code_for(loader.path) or original(loader, name)

        # `get_code` comes before the bytecode cache, which must neither serve nor keep an edit.
        return wrapped(SourceFileLoader, "get_code", make)
