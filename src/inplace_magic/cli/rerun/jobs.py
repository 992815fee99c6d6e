"""What a child process does: the real run, a run after a fix, or a trial."""

from __future__ import annotations

import importlib
import pickle
import random
import sys
from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import torch

from inplace_magic.cli import real_run, signals
from inplace_magic.cli.checked_run import CheckedRun
from inplace_magic.cli.options import Options
from inplace_magic.cli.rerun.containment import Containment
from inplace_magic.cli.rerun.overlay import Overlay
from inplace_magic.cli.script import Script, status_of
from inplace_magic.cli.steps import StepLimit
from inplace_magic.diagnose.summary import diagnose
from inplace_magic.rewrite.candidate import Rewrite
from inplace_magic.source.registry import SOURCES
from inplace_magic.verify.observed_run import TrialLimits, TrialRun
from inplace_magic.verify.outcome import CannotRun

FURTHER_STEPS = 200  # that a run goes on beyond the fault, at most

Answer = Callable[[object], None]


@dataclass(frozen=True)
class RealRun:
    """Answers with a Result."""

    def do(self, options: Options, answer: Answer) -> NoReturn:
        real_run.run_and_exit(options, answer)


@dataclass(frozen=True)
class FurtherRun:
    """Of the files as they now are. Answers with a Result."""

    touched: Set[str]
    steps: int

    def do(self, options: Options, answer: Answer) -> NoReturn:
        script, contained = Script(options), Containment(self.touched, answer)
        options = replace(options, steps=self.steps)
        run = CheckedRun(
            script.home, script.namespace, options, lambda result, _: contained.end(result)
        )
        with contained:
            run.run(script.run)
        raise AssertionError("the run has ended the process")


@dataclass(frozen=True)
class Trial:
    """Answers with an Outcome, or with CannotRun."""

    touched: Set[str]
    limits: TrialLimits
    rewrite: Rewrite
    is_reference: bool = False

    def do(self, options: Options, answer: Answer) -> NoReturn:
        overlay = Overlay(self.rewrite.sources, options.folder)
        script, contained = Script(options, overlay.code_for), Containment(self.touched, answer)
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
                if overlay.unloaded and outcome.findings:
                    raise CannotRun(f"the script does not load {min(overlay.unloaded)} by import")
            except CannotRun as obstacle:
                contained.end(obstacle)
            contained.end(outcome)


def serve(request: Path, options: Options) -> NoReturn:
    """The answer replaces the request in its file."""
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
