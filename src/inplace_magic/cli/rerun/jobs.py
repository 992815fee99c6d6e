"""A child process does one job: the real run, a further run after a fix, or a trial."""

from __future__ import annotations

import atexit
import functools
import importlib
import linecache
import os
import pickle
import random
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import NoReturn

import torch

from inplace_magic.cli import real_run, signals
from inplace_magic.cli.checked_run import CheckedRun
from inplace_magic.cli.options import Options
from inplace_magic.cli.rerun import children, containment, going_on
from inplace_magic.cli.rerun.unfinished import UnfinishedWork
from inplace_magic.cli.script import Script, status_of
from inplace_magic.cli.steps import StepLimit
from inplace_magic.diagnose.summary import diagnose
from inplace_magic.model.events import BackwardFailure
from inplace_magic.report import EditedSource
from inplace_magic.rewrite.planned import Rewrite
from inplace_magic.source.document import Document, split_lines
from inplace_magic.source.registry import SOURCES
from inplace_magic.torch_compat.patching import Function, wrapped
from inplace_magic.verify.observed_run import TrialLimits, TrialRun
from inplace_magic.verify.outcome import CannotRun
from inplace_magic.verify.reference import without_compiling

FURTHER_STEPS = 200  # that a run goes on beyond the fault, at most

Answer = Callable[[object], None]


@dataclass(frozen=True)
class RealRun:
    """Runs the script as the user asked, and answers with a Result."""

    def do(self, options: Options, answer: Answer) -> NoReturn:
        unfinished = UnfinishedWork()

        def go_on(failure: BackwardFailure, run: CheckedRun) -> bool:
            if unfinished.exists(containment.updated_files()):
                return False
            going_on.name_error(failure)
            answer(run.so_far())  # in case the process dies in the hidden part
            return going_on.hide_the_rest()

        with unfinished.watching():
            real_run.run_and_exit(options, answer, go_on if options.goes_on else None)


@dataclass(frozen=True)
class FurtherRun:
    """Runs the files as they now are, out of sight, and answers with a Result."""

    steps: int
    compiles: bool = True

    def do(self, options: Options, answer: Answer) -> NoReturn:
        script = Script(options)
        options = replace(options, steps=self.steps)
        run = CheckedRun(
            script.home,
            script.namespace,
            options,
            lambda result, _: _end(answer, result),
            may_go_on=lambda _: True,
        )
        containment.begin()
        with nullcontext() if self.compiles else without_compiling():
            run.run(lambda: containment.run(script.run))
        raise AssertionError("the run has ended the process")


@dataclass(frozen=True)
class Trial:
    """Runs the script with a rewrite laid over it, and answers with an Outcome or CannotRun."""

    limits: TrialLimits
    rewrite: Rewrite
    is_reference: bool = False
    compiles: bool = True

    def do(self, options: Options, answer: Answer) -> NoReturn:
        overlay = _Overlay(self.rewrite.sources, options.folder)
        script = Script(options, overlay.code_for)
        run = TrialRun(script.namespace, self.limits, self.rewrite.added_passes)
        unstoppable = CannotRun("the script catches every exception, so a trial cannot be ended")
        backstop = StepLimit(
            self.limits.failing_pass + FURTHER_STEPS, lambda: _end(answer, unstoppable)
        )

        def code() -> None:
            try:
                with backstop.counting(), signals.before_hard_exit(sys.exit):
                    containment.run(script.run)
            except SystemExit as request:
                if status_of(request):
                    raise

        interrupted = CannotRun("it was interrupted")
        containment.begin()
        with signals.handling(lambda *_: _end(answer, interrupted)):
            with overlay.over_imports(), nullcontext() if self.compiles else without_compiling():
                trace = run.execute(code, is_reference=self.is_reference)
            try:
                if backstop.is_reached:
                    raise unstoppable
                diagnosis = diagnose(trace, script.home, SOURCES.history)
                outcome = run.outcome(diagnosis, existed=lambda _: False)
                if overlay.unloaded and diagnosis.findings:
                    raise CannotRun(f"the script does not load {min(overlay.unloaded)} by import")
            except CannotRun as obstacle:
                _end(answer, obstacle)
            _end(answer, outcome)


def serve(request: Path, options: Options) -> NoReturn:
    """Do the job that is pickled in `request`, and put the answer in its place."""
    job, seed = pickle.loads(request.read_bytes())
    answer = functools.partial(children.answer, request, options, is_shown=isinstance(job, RealRun))
    random.seed(seed)
    torch.manual_seed(seed)
    with suppress(ImportError):
        importlib.import_module("numpy.random").seed(seed)
    job.do(options, answer)
    raise AssertionError("a job ends the process")


def _end(answer: Answer, value: object) -> NoReturn:
    with signals.handling(signal.SIG_IGN):
        answer(value)
        atexit._run_exitfuncs()  # they stop the script's workers
        signals.exit_now(0)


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
