"""Runs the user's code once under a check, and gives a result however the code ends."""

from __future__ import annotations

import enum
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn

from inplace_magic.check import Check, ReportBuilder
from inplace_magic.cli import signals
from inplace_magic.cli.announce import Announcer
from inplace_magic.cli.fault_watch import FaultWatch, MayGoOn
from inplace_magic.cli.options import Options
from inplace_magic.cli.script import status_of
from inplace_magic.cli.steps import StepLimit
from inplace_magic.model.lending import MustRaise
from inplace_magic.report import Report
from inplace_magic.trace.running import listening
from inplace_magic.verify.files.guard import WouldHarmFile
from inplace_magic.verify.observed_run import TrialLimits, first_line


class Ending(enum.Enum):
    FINISHED = enum.auto()
    FAULT = enum.auto()  # PyTorch raised, and a finding explains it
    ERROR = enum.auto()
    STEPS = enum.auto()
    GUARD = enum.auto()  # just before it would have harmed a file
    SIGNAL = enum.auto()


@dataclass
class Result:
    """A result is a run's report and how the run ended. It can come from another process."""

    builder: ReportBuilder
    limits: TrialLimits | None
    ending: Ending
    status: int  # that Python would exit with
    detail: str  # the first line of what was raised, or what the guard prevented
    steps_to_fault: int = 0  # before the last of its faults first showed, if it is to run again
    has_gone_on: bool = False  # for a few steps after its first fault
    was_left_to_raise: bool = False  # for the script's own handler
    has_workers: bool = False

    @property
    def report(self) -> Report:
        return self.builder.report

    @property
    def could_go_on(self) -> bool:
        """Tell whether the run ended at a fault that a hidden run may get past."""
        return (self.was_left_to_raise or self.builder.has_passed_errors) and not self.has_gone_on

    def exit_status(self, *, strict: bool) -> int:
        is_faulty = self.builder.has_passed_errors or (strict and not self.report.ok)
        return self.status or int(is_faulty)


class SIGTERM(BaseException):
    """This is never raised. The report names what stopped a run by the class of its error."""


Deliver = Callable[[Result, BaseException | None], None]


class CheckedRun:
    """A checked run wraps a `Check` with all the ways in which a script can end.

    The script may return, raise, call `os._exit`, reach the limit of `--steps`, or get SIGTERM. In
    each case the check is finished once, and its result is delivered before the process ends.
    """

    def __init__(
        self,
        home: str,
        namespace: dict[str, Any],
        options: Options,
        deliver: Deliver,
        may_go_on: MayGoOn | None = None,
        must_raise: MustRaise | None = None,
    ) -> None:
        """`deliver` is called once, and may be the last thing that the process does.

        `may_go_on` is asked where PyTorch would raise. If it agrees, a few more steps follow.
        At the sites where PyTorch `must_raise` by itself, nothing is done to get past a fault.
        """
        keep_going = options.keep_going and not may_go_on
        self._check = Check(home, by=options.by, light=options.light, keep_going=keep_going)
        if may_go_on:
            self._check.go_past_errors(must_raise)
        self._announcer = Announcer(self._check.tracer.trace, tells_of_passed=keep_going)
        self._namespace = namespace
        self._options = options
        self._deliver = deliver
        self._limit = StepLimit(options.steps or sys.maxsize, self._exit)
        self._faults = FaultWatch(self._check.tracer.trace, self._limit, may_go_on)
        self._result: Result | None = None

    def run(self, code: Callable[[], object]) -> tuple[Result, BaseException | None]:
        process = os.getpid()
        error: BaseException | None = None
        self._check.start()
        with signals.before_termination(self._terminate):
            try:
                with ExitStack() as watching:
                    watching.enter_context(self._announcer.announcing())
                    watching.enter_context(signals.before_hard_exit(self._exit))
                    if self._options.steps or self._options.fix:
                        watching.enter_context(self._limit.counting())
                        watching.enter_context(listening(self._faults))
                    code()
            except BaseException as raised:
                error = raised
            if os.getpid() != process:  # in a child that the script forked
                raise error or SystemExit
            return self._finish(error), error

    def so_far(self) -> Result:
        """Return the result that the run would have if a fault ended it now."""
        return self._result_of(self._check.so_far(), Ending.FAULT, 1, "")

    def _terminate(self) -> None:
        self._finish(SIGTERM())

    def _exit(self, status: int = 0) -> NoReturn:
        result = self._finish(SystemExit(status))
        signals.exit_now(result.exit_status(strict=self._options.strict) % 256)

    def _finish(self, error: BaseException | None) -> Result:
        check = self._check
        with signals.handling(signal.SIG_IGN):
            if self._result is None:
                is_cut = isinstance(error, WouldHarmFile)
                check.finish(None if is_cut else error, self._namespace)
                check.publish()
                self._result = self._result_of(check, *self._ending(error))
                self._deliver(self._result, error)
            return self._result

    def _result_of(self, check: Check, ending: Ending, status: int, detail: str) -> Result:
        limits = TrialLimits.of(check.diagnosis) if check.diagnosis else None
        steps = self._faults.steps_to_latest() if self._options.fix else 0
        result = Result(check.builder, limits, ending, status, detail, steps)
        result.has_gone_on = self._faults.has_gone_on
        result.was_left_to_raise = self._faults.was_left_to_raise
        return result

    def _ending(self, error: BaseException | None) -> tuple[Ending, int, str]:
        if self._faults.has_gone_on and not isinstance(error, SIGTERM | KeyboardInterrupt):
            return Ending.FAULT, 1, ""  # as it would have ended on its own
        if isinstance(error, WouldHarmFile):
            return Ending.GUARD, 0, str(error)
        if isinstance(error, SIGTERM):
            return Ending.SIGNAL, -signal.SIGTERM, ""
        status = status_of(error)
        if error is None or not status:
            return Ending.STEPS if self._limit.is_reached else Ending.FINISHED, 0, ""
        if isinstance(error, KeyboardInterrupt):
            return Ending.SIGNAL, status, ""
        ending = Ending.FAULT if self._is_explained(error) else Ending.ERROR
        return ending, status, first_line(error)

    def _is_explained(self, error: BaseException) -> bool:
        """Tell whether a finding explains `error`, or PyTorch's error that a framework wrapped."""
        diagnosis = self._check.diagnosis
        return diagnosis is not None and any(map(diagnosis.explains, (error, error.__context__)))
