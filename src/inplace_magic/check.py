"""Wires the stages together, and is the only module that writes into a `Report`."""

from __future__ import annotations

import copy
import os
import sys
import typing
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, TextIO

import torch

from inplace_magic.diagnose.flow import flow_rows
from inplace_magic.diagnose.summary import Diagnosis, diagnose
from inplace_magic.diagnose.table.lines import table_lines
from inplace_magic.model.events import Trace
from inplace_magic.model.lending import MustRaise
from inplace_magic.recommend import recommend
from inplace_magic.render.html import as_html
from inplace_magic.render.text import as_text
from inplace_magic.report import Finding, Grouping, Line, Report
from inplace_magic.rewrite.half_accumulated import may_count_twice
from inplace_magic.rewrite.plan import make_plan
from inplace_magic.rewrite.planned import Plan
from inplace_magic.rewrite.symptoms import symptoms
from inplace_magic.source.registry import SOURCES
from inplace_magic.torch_compat.torch_api import unobserved
from inplace_magic.trace.errors.tracebacks import hide_own_frames
from inplace_magic.trace.light.tracer import LightTracer
from inplace_magic.trace.tracer import Tracer
from inplace_magic.verify.search import Verdict, untried
from inplace_magic.verify.verification import NotRun

GROUPINGS: tuple[Grouping, ...] = typing.get_args(Grouping)
_COUNTS_TWICE = " Zero the gradients before you run it again, or they count twice."
_last: Report | None = None


def last_report() -> Report | None:
    """Return the report of the check that ended most recently, or None before the first."""
    return _last


@dataclass
class ReportBuilder:
    """A builder holds a report and the plan behind its rewrites, and takes what is learned later.

    A front end learns things after the check has ended: what the trials showed, what a rollback
    put back, and what its user should do next. It hands them to the builder, and sets no field
    of the report itself. A builder can be pickled, so it also serves a process that did not run
    the code.
    """

    report: Report
    plan: Plan = field(default_factory=Plan)
    verdict: Verdict = field(default_factory=Verdict)  # its rewrites are those that are shown
    own_advice: list[str] = field(default_factory=list)
    has_passed_errors: bool = False  # the run went on where PyTorch would have raised

    def take_verdict(self, verdict: Verdict) -> None:
        """Show the rewrites that `verdict` leaves, in place of those that were shown before."""
        self.verdict = verdict
        report, shown = self.report, recommend(self.plan, verdict, self.report.file)
        report.fix, report.partial_fix = shown.fix, shown.partial_fix
        report.alternatives = shown.alternatives
        report.question, report.advice = shown.question, self.own_advice or shown.advice
        report.declined = list(verdict.plan.declined)
        report.flow = verdict.flow or report.flow

    def withdraw_rewrites(self, advice: list[str]) -> None:
        """Drop the plan, and give `advice` instead."""
        self.plan = Plan(self.plan.symptoms)
        self.take_verdict(Verdict())
        self.report.advice = advice

    def replace_advice(self, advice: list[str]) -> None:
        """Keep the rewrites, but give `advice` in place of that of any verdict."""
        self.own_advice = advice
        self.take_verdict(self.verdict)

    def suggest_verifying(self, words: str) -> None:
        """Put `words` under the fix, until a verdict says how its trial went."""
        if fix := self.report.fix or self.report.partial_fix:
            fix.verification = words

    def suggest_next_step(self, words: str) -> None:
        self.report.next_step = words

    def add_aftermath(self, *sentences: str) -> None:
        self.report.aftermath += sentences

    def take_rollback(self, sentences: list[str]) -> None:
        """Replace the account of what the run left behind with that of its rollback."""
        self.report.aftermath = sentences

    def add_blind_spot(self, words: str) -> None:
        self.report.blind_spots.append(words)

    def note_internal_error(self, reason: str) -> None:
        self.report.complete = False
        self.add_blind_spot(
            f"The trace is incomplete, through an internal error in inplace_magic: {reason}. "
            "Your code ran as usual."
        )

    def merged_with(self, workers: Sequence[ReportBuilder]) -> ReportBuilder:
        """Gather the findings of several processes in one of their builders, and return that.

        The table and the rewrites are those of the first process with a finding, or else those
        of the busiest.
        """
        builders = [self, *workers]
        reports = [builder.report for builder in builders]
        busiest = max(builders, key=lambda builder: builder.report.operations)
        chosen = next((builder for builder in builders if builder.report.findings), busiest)
        blind_spots = [words for report in reports for words in report.blind_spots]

        merged = chosen.report
        merged.findings = _distinct_findings([merged, *reports])  # a partial fix has indices
        merged.blind_spots = list(dict.fromkeys(blind_spots))
        merged.complete = all(report.complete for report in reports)
        merged.rank, merged.stopped_by = self.report.rank, self.report.stopped_by
        chosen.has_passed_errors = any(builder.has_passed_errors for builder in builders)
        return chosen


class Check:
    """A check is one run of the user's code under a tracer, from its start to its report.

    A front end calls `start`, lets the code run, and calls `finish`. That hands the trace to the
    diagnosis and the diagnosis to the rewrite rules, and puts what they return into the report.
    An internal error on the way is noted there and is not raised. Anything later goes through
    `builder`.
    """

    def __init__(
        self,
        home: str,
        root: FrameType | None = None,
        by: Grouping | None = None,
        *,
        by_syntax: str = Report.by_syntax,
        light: bool = False,
        keep_going: bool = False,
    ) -> None:
        """`home` names the checked cell or file, and `root` is the frame of a checked block."""
        if by is not None and by not in GROUPINGS:
            raise ValueError(f"by must be one of {', '.join(map(repr, GROUPINGS))}, not {by!r}")
        if by is not None and light:
            raise ValueError("by unfolds the table, which the light check does not make")
        if keep_going and light:
            raise ValueError("keep_going needs the full check: leave out light=True")
        self.report = Report(file=home, by=by, by_syntax=by_syntax, rank=_rank(), is_light=light)
        self.builder = ReportBuilder(self.report)
        self.diagnosis: Diagnosis | None = None
        self._keeps_going = keep_going
        self.tracer = LightTracer(root) if light else Tracer(root, keep_going=keep_going)

    def go_past_errors(self, must_raise: MustRaise | None) -> None:
        """Keep going only where PyTorch would raise, with no word of it in the report."""
        assert isinstance(self.tracer, Tracer)
        self.tracer.keep_going(lends_silent=False, must_raise=must_raise)

    def start(self) -> None:
        self.tracer.start()

    def explain(self, error: BaseException | None) -> None:
        """Look into an error that was caught and shown while the check goes on."""
        if error is not None:
            self.tracer.note_error(error)

    def finish(self, error: BaseException | None, where: FrameType | dict[str, Any]) -> Report:
        """Stop the tracer and fill the report. The variables in `where` name the tensors."""
        trace = self.tracer.stop(error, where)
        hide_own_frames(error)
        self._fill_report(trace, error)
        return self.report

    def so_far(self) -> Check:
        """Return a copy whose report tells of the run until now. This check goes on."""
        twin = copy.copy(self)
        twin.report = copy.deepcopy(self.report)
        twin.builder = ReportBuilder(twin.report)
        twin._fill_report(self.tracer.trace, None)
        return twin

    def _fill_report(self, trace: Trace, error: BaseException | None) -> None:
        self._describe_run(trace, error)
        internal_error = trace.internal_error
        try:
            with unobserved():
                self._diagnose(trace, has_failed=error is not None)
        except Exception as own:  # the user's result and error matter more than our report
            internal_error = internal_error or _in_words(own)
        if internal_error:
            self.builder.note_internal_error(internal_error)

    def publish(self) -> None:
        """Make this report the one that `last_report` returns."""
        global _last
        _last = self.report

    def _describe_run(self, trace: Trace, error: BaseException | None) -> None:
        report = self.report
        report._draw = _draw
        report.operations, report.backward_passes = trace.operations, trace.backward_passes
        if report.rank is None:  # the code may have joined a process group meanwhile
            report.rank = _rank()
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        if error is not None and not is_clean_exit:
            report.stopped_by = type(error).__name__
        if not report.file and trace.sites:
            report.file = trace.sites[0].document.name

    def _diagnose(self, trace: Trace, *, has_failed: bool) -> None:
        report = self.report
        diagnosis = self.diagnosis = diagnose(trace, report.file, SOURCES.history)
        report.findings = diagnosis.all_findings
        report.blind_spots = diagnosis.blind_spots()
        report.advice = diagnosis.advice()
        self.builder.has_passed_errors = trace.has_passed_errors
        if self._keeps_going:
            report.lending = diagnosis.lending_notes()
        if has_failed:
            report.aftermath = diagnosis.aftermath()
        if not trace.is_light:  # that lacks the evidence for a table or a rewrite
            report._lines = _Table(self.builder, diagnosis)
            report.flow = flow_rows(diagnosis.names)
            self._plan_rewrites(diagnosis)
        if report.aftermath and may_count_twice(diagnosis):
            report.aftermath[0] += _COUNTS_TWICE

    def _plan_rewrites(self, diagnosis: Diagnosis) -> None:
        """Add the rewrites. An internal error here leaves the trace and the findings whole."""
        builder = self.builder
        try:
            builder.plan = Plan(symptoms(diagnosis))
            builder.plan = make_plan(diagnosis)
            builder.take_verdict(untried(builder.plan, NotRun()))
        except Exception as own:
            self._note_lost("No rewrite was worked out", _in_words(own))
        for title, error in builder.plan.internal_errors.items():
            self._note_lost(f'One rewrite, "{title}", was not worked out', error)

    def _note_lost(self, what: str, error: str) -> None:
        self.builder.add_blind_spot(
            f"{what}, through an internal error in inplace_magic: {error}. "
            "The findings are not affected."
        )


class _Table:
    """The table's lines are made when they are first read, or at once if there is a finding."""

    def __init__(self, builder: ReportBuilder, diagnosis: Diagnosis) -> None:
        self._pending: tuple[ReportBuilder, Diagnosis] | None = builder, diagnosis
        self._lines: list[Line] = []
        if builder.report.findings:
            self()

    def __call__(self) -> list[Line]:
        if self._pending:
            builder, diagnosis = self._pending
            self._pending = None
            try:
                self._lines = table_lines(diagnosis.names, diagnosis.home, builder.report.findings)
            except Exception as own:
                builder.note_internal_error(_in_words(own))
        return self._lines


def without_aftermath(report: Report) -> Report:
    """Return a copy to show where the run's variables do not outlive it: in a script or test."""
    return replace(report, aftermath=[])


def print_report(report: Report, stream: TextIO | None = None) -> None:
    """Print the report in one write, so that those of several ranks do not interleave."""
    stream = stream or sys.stderr
    with suppress(AttributeError, OSError, ValueError):  # the program may have closed it
        sys.stdout.flush()
    stream.write(as_text(report, stream, is_brief=True))
    stream.flush()


def _draw(report: Report) -> dict[str, str]:
    return {"text/plain": as_text(report), "text/html": as_html(report)}


def _distinct_findings(reports: list[Report]) -> list[Finding]:
    findings: dict[object, Finding] = {}
    for report in reports:
        for finding in report.findings:
            findings.setdefault((finding.kind, *finding.writes, *finding.saves), finding)
    return list(findings.values())


def _in_words(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdigit() and "WORLD_SIZE" in os.environ else None
