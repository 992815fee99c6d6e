"""Wires the stages together: trace, diagnose, rewrite, render."""

from __future__ import annotations

import os
import sys
import typing
from contextlib import suppress
from types import FrameType, TracebackType
from typing import Any, TextIO

import torch

from inplace_magic.diagnose.summary import Diagnosis, diagnose, fill
from inplace_magic.diagnose.table.lines import table_lines
from inplace_magic.recommend import recommend
from inplace_magic.render.html import as_html
from inplace_magic.render.text import as_text
from inplace_magic.report import Grouping, Line, Report
from inplace_magic.rewrite.candidate import Plan
from inplace_magic.rewrite.half_accumulated import may_count_twice
from inplace_magic.rewrite.plan import make_plan
from inplace_magic.source.registry import SOURCES
from inplace_magic.torch_compat.torch_api import unobserved
from inplace_magic.trace.errors.tracebacks import hide_own_frames
from inplace_magic.trace.light.tracer import LightTracer
from inplace_magic.trace.tracer import Tracer
from inplace_magic.verify.search import untried
from inplace_magic.verify.verification import NotRun

GROUPINGS: tuple[Grouping, ...] = typing.get_args(Grouping)
_COUNTS_TWICE = " Zero the gradients before you run it again, or they count twice."
_last: Report | None = None


def last_report() -> Report | None:
    """The report of the check that ended most recently, or None before the first."""
    return _last


class Check:
    """One run under the tracer, from start to report."""

    def __init__(
        self,
        home: str,
        root: FrameType | None = None,
        by: Grouping | None = None,
        *,
        light: bool = False,
    ) -> None:
        if by is not None and by not in GROUPINGS:
            raise ValueError(f"by must be one of {', '.join(map(repr, GROUPINGS))}, not {by!r}")
        if by is not None and light:
            raise ValueError("by unfolds the table, which the light check does not make")
        self.report = Report(file=home, by=by, rank=_rank(), is_light=light)
        self.diagnosis: Diagnosis | None = None
        self.plan = Plan()
        self.tracer = LightTracer(root) if light else Tracer(root)

    def start(self) -> None:
        self.tracer.start()

    def explain(self, error: BaseException | None) -> None:
        """For an error that was caught and shown while the check goes on."""
        if error is not None:
            self.tracer.note_error(error)

    def finish(self, error: BaseException | None, where: FrameType | dict[str, Any]) -> Report:
        """`where` holds the variables that name the tensors."""
        report = self.report
        trace = self.tracer.stop(error, where)
        hide_own_frames(error)
        report.operations, report.backward_passes = trace.operations, trace.backward_passes
        report.rank = _rank() if report.rank is None else report.rank
        report._draw = draw
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            report.stopped_by = type(error).__name__
        if not report.file and trace.sites:
            report.file = trace.sites[0].document.name
        internal_error = trace.internal_error
        try:
            with unobserved():
                self.diagnosis = diagnose(trace, report.file, SOURCES.history)
                fill(report, self.diagnosis, failed=error is not None)
                if not trace.is_light:  # it lacks the evidence that a rewrite needs
                    report._lines = _Table(report, self.diagnosis)
                    self._plan_rewrites(self.diagnosis)
                if report.aftermath and may_count_twice(self.diagnosis):
                    report.aftermath[0] += _COUNTS_TWICE
        except Exception as own:  # the user's result and error matter more than our report
            internal_error = internal_error or f"{type(own).__name__}: {own}"
        if internal_error:
            self.note_internal_error(internal_error)
        return report

    def _plan_rewrites(self, diagnosis: Diagnosis) -> None:
        """An error here costs rewrites, and leaves the trace and the findings whole."""
        try:
            self.plan = make_plan(diagnosis)
            recommend(self.report, self.plan, untried(self.plan, NotRun()))
        except Exception as own:
            self._note_lost("No rewrite was worked out", f"{type(own).__name__}: {own}")
        for title, error in self.plan.internal_errors.items():
            self._note_lost(f'One rewrite, "{title}", was not worked out', error)

    def _note_lost(self, what: str, error: str) -> None:
        self.report.blind_spots.append(
            f"{what}, through an internal error in inplace_magic: {error}. "
            "The findings are not affected."
        )

    def note_internal_error(self, reason: str) -> None:
        _note_internal_error(self.report, reason)

    def publish(self) -> None:
        global _last
        _last = self.report


class _Table:
    """Made when it is first read, or at once if there is a finding."""

    def __init__(self, report: Report, diagnosis: Diagnosis) -> None:
        self._source: tuple[Report, Diagnosis] | None = report, diagnosis
        self._lines: list[Line] = []
        if report.findings:
            self()

    def __call__(self) -> list[Line]:
        if self._source:
            (report, diagnosis), self._source = self._source, None
            try:
                self._lines = table_lines(diagnosis.names, diagnosis.home, report.findings)
            except Exception as own:
                _note_internal_error(report, f"{type(own).__name__}: {own}")
        return self._lines


def _note_internal_error(report: Report, reason: str) -> None:
    report.complete = False
    report.blind_spots.append(
        f"The trace is incomplete, through an internal error in inplace_magic: {reason}. "
        "Your code ran as usual."
    )


def draw(report: Report) -> dict[str, str]:
    return {"text/plain": as_text(report), "text/html": as_html(report)}


def print_report(report: Report, stream: TextIO | None = None) -> None:
    """In one write, so that the reports of several ranks do not interleave."""
    stream = stream or sys.stderr
    with suppress(AttributeError, OSError, ValueError):  # the program may have closed it
        sys.stdout.flush()
    stream.write(as_text(report, stream, is_brief=True))
    stream.flush()


def _rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdigit() and "WORLD_SIZE" in os.environ else None


class autograd_check:
    """Check a block for in-place faults: `with autograd_check() as report: ...`.

    The report is filled when the block ends, and the block's own exception propagates.
    `show=False` prints nothing. `by` unfolds the table: "line", "module" or "op".
    `light=True` only logs writes, which costs little, and names the line when PyTorch raises.
    """

    def __init__(
        self, *, show: bool = True, by: Grouping | None = None, light: bool = False
    ) -> None:
        self._show = show
        self._light = light
        self._by = by
        self._checks: list[Check] = []

    def __enter__(self) -> Report:
        frame: FrameType | None = sys._getframe(1)
        if "IPython" in sys.modules:
            from inplace_magic.notebook import cells

            cells.attach_to_running_shell()
        while frame is not None and not SOURCES.document(frame.f_code.co_filename):
            frame = frame.f_back  # entered through an ExitStack, say
        home = SOURCES.document(frame.f_code.co_filename) if frame else None
        check = Check(home.name if home else "", frame, self._by, light=self._light)
        check.report.by_syntax = 'by="{}"'
        check.start()
        self._checks.append(check)
        return check.report

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        check = self._checks.pop()
        report = check.finish(error, sys._getframe(1))
        check.publish()
        if self._show and SOURCES.cells:
            from inplace_magic.notebook.display import Display

            Display().show(report)
        elif self._show:
            print_report(report)
