"""Tries the candidates in order until one holds, following faults that only then appear."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from inplace_magic.diagnose.faults import Fault
from inplace_magic.diagnose.places import counted
from inplace_magic.diagnose.summary import Diagnosis
from inplace_magic.events import Trace
from inplace_magic.report import Change, Fix, Report
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.edits import Candidate, Edit
from inplace_magic.rewrite.plan import Plan, as_fix, join, make_plan
from inplace_magic.source import expressions
from inplace_magic.source.document import Document
from inplace_magic.trace.trials import copying_saved_tensors
from inplace_magic.verify.live_code import compile_document
from inplace_magic.verify.results import compare
from inplace_magic.verify.snapshot import Snapshot
from inplace_magic.verify.trial import Host, Outcome, Trials

EXTRA_PASSES = 16  # backward passes that a trial runs beyond the one that failed
MAX_TRIALS = 12
MAX_FOLLOW_UPS = 5


@dataclass
class _Attempt:
    parts: tuple[Candidate, ...] = ()
    edited: dict[Document, Document] = field(default_factory=dict)


def verify(
    report: Report, diagnosis: Diagnosis, plan: Plan, host: Host, cell: Document, before: Snapshot
) -> None:
    """Updates the report's fix. The namespace ends as the real run left it."""
    obstacle = _obstacle(diagnosis.names.trace, cell, before)
    if obstacle is None and plan.candidates:
        after = Snapshot(host.namespace, before)
        try:
            obstacle = _Search(report, diagnosis, host, cell, before).run(plan)
        except KeyboardInterrupt:
            obstacle = "it was interrupted"
        finally:
            after.restore()
    if obstacle and report.fix:
        report.fix.verification = f"Not verified: {obstacle}."
    elif obstacle and plan.candidates:
        report.advice.append(f"No rewrite was verified: {obstacle}.")


def _obstacle(trace: Trace, cell: Document, before: Snapshot) -> str | None:
    if compile_document(cell, "<cell>").co_flags & inspect.CO_COROUTINE:
        return "a cell with a top-level `await` cannot be run again from here"
    if trace.uses_earlier_graph:
        return "backward uses a graph from an earlier cell, which a snapshot cannot bring back"
    ran = {
        site.document.scope_of(site.statement)
        for site in trace.sites
        if site.statement and site.function
    }
    code = " ".join(map(ast.unparse, [cell.tree, *ran]))
    for name in sorted(before.iterators - expressions.names_bound(cell.tree)):
        if name and re.search(rf"\b{re.escape(name)}\b", code):
            return f"`{name}` is an iterator, which a trial would use up"
    return None


class _Search:
    def __init__(
        self, report: Report, diagnosis: Diagnosis, host: Host, cell: Document, before: Snapshot
    ) -> None:
        self._report = report
        self._diagnosis = diagnosis
        self._host = host
        self._cell = cell
        trace = diagnosis.names.trace
        failing = [i.backward.number for i in trace.failures if i.backward]
        self._trials = Trials(
            host, cell, before, max(failing, default=trace.backward_passes) + EXTRA_PASSES
        )
        self._tried = 0
        self._dropped: list[str] = []
        self._fallbacks: list[Fix] = []

    def run(self, plan: Plan) -> str | None:
        """Returns what stood in the way, if anything did."""
        self._host.show_progress("running the cell again as written")
        if not _kinds_and_lines(self._diagnosis) <= _kinds_and_lines(
            self._trials.run({}).diagnosis
        ):
            return "the unedited cell does not fail the same way when it is run again"
        fix = next(self._explore(_Attempt(), plan, self._diagnosis), None)
        report = self._report
        if fix:
            report.alternatives += [
                other for other in self._fallbacks[:1] if other.verified is None
            ]
        report.fix = fix or next(iter(self._fallbacks), None)
        if report.fix is None:
            reason = f": {self._dropped[0]}" if self._dropped else ""
            report.advice = [f"No rewrite held up in a trial{reason}.", *plan.advice]
        else:
            report.advice = []
        return None

    def _explore(self, attempt: _Attempt, plan: Plan, diagnosis: Diagnosis) -> Iterator[Fix]:
        for candidate in plan.candidates:
            if self._tried >= MAX_TRIALS:
                return
            extended = self._extend(attempt, candidate)
            fix = self._as_fix(extended)
            is_sure = all(part.is_sure for part in extended.parts)
            if stuck := self._already_ran(candidate, diagnosis.names.trace):
                if is_sure:
                    fix.verification = (
                        f"Not tried: it edits code that has already run. Run {stuck} again."
                    )
                    self._fallbacks.append(fix)
                continue
            self._tried += 1
            self._host.show_progress(f"trying rewrite {self._tried}: {candidate.summary}")
            outcome = self._trials.run(extended.edited)
            found = outcome.diagnosis
            if found.findings and any(
                s.document in extended.edited for s in found.names.trace.sites
            ):
                fix.verification = "Not tried: the cell loads the edited file anew, from disk."
                self._fallbacks += [fix] * is_sure
            elif found.findings:
                self._dropped.append(f"it led to {found.findings[0][0].kind}")
                if len(extended.parts) <= MAX_FOLLOW_UPS:
                    yield from self._explore(extended, make_plan(found), found)
            elif outcome.error:
                fix.verified = fix.ran_clean = False
                reason = f"{type(outcome.error).__name__}: {outcome.error}".partition("\n")[0]
                fix.verification = (
                    f"Ran the rewrite: the fault is gone, but the cell then fails with {reason}"
                )
                self._fallbacks += [fix] * is_sure
            elif self._judge(fix, extended, outcome) and (is_sure or fix.verified):
                yield fix

    def _judge(self, fix: Fix, attempt: _Attempt, outcome: Outcome) -> bool:
        fix.ran_clean = True
        extent = (
            f" for {counted(outcome.stopped_after, 'backward pass', 'backward passes')}"
            if outcome.stopped_after
            else ""
        )
        ran = f"Ran the rewrite{extent}"
        reference = self._reference if fix.keeps_values else None
        if reference is None or reference.stopped_after != outcome.stopped_after:
            fix.verification = f"{ran}: it runs clean. There is no reference to compare it with."
            return True
        agreement = compare(
            reference.results,
            outcome.results,
            drops_gradients=any(part.drops_gradients for part in attempt.parts),
            spares=frozenset().union(*(part.spares for part in attempt.parts)),
        )
        if agreement.mismatch:
            self._dropped.append(f"{agreement.mismatch} differed from the reference")
            return False
        if agreement.gradients or agreement.weights:
            fix.verified, fix.verification = True, f"{ran}: {agreement}."
        else:
            fix.verification = f"{ran}: it runs clean and the values match, but it has no backward."
        return True

    @functools.cached_property
    def _reference(self) -> Outcome | None:
        causes = [cause for _, cause in self._diagnosis.findings]
        faults = [cause for cause in causes if isinstance(cause, Fault)]
        if len(faults) < len(causes):
            return None
        self._host.show_progress("computing the reference gradients")
        rereads = any(save.keeper == "checkpoint" for fault in faults for save in fault.saves)
        outcome = self._trials.run({}, lambda: copying_saved_tensors(without_checkpoints=rereads))
        return None if outcome.error or outcome.diagnosis.findings else outcome

    def _extend(self, attempt: _Attempt, candidate: Candidate) -> _Attempt:
        originals = {edited: original for original, edited in attempt.edited.items()}
        edited = dict(attempt.edited)
        documents = dict.fromkeys(edit.document for edit in candidate.edits)
        for document, change in zip(documents, edits.apply(candidate.edits), strict=True):
            make = self._host.as_cell if document.is_cell else Document
            edited[originals.get(document, document)] = make(document.name, change.after)
        return _Attempt((*attempt.parts, candidate), edited)

    @staticmethod
    def _as_fix(attempt: _Attempt) -> Fix:
        whole = join(tuple(dataclasses.replace(part, edits=()) for part in attempt.parts))
        assert whole is not None
        fix = as_fix(whole)
        fix.sources = [Change(a.name, a.text, b.text, a.is_cell) for a, b in attempt.edited.items()]
        return fix

    def _already_ran(self, candidate: Candidate, trace: Trace) -> str | None:
        """The name of a source in which the candidate edits code that a trial would not run."""
        for edit in candidate.edits:
            if edit.document.name != self._cell.name and not _is_in_running_function(edit, trace):
                return edit.document.name
        return None


def _is_in_running_function(edit: Edit, trace: Trace) -> bool:
    document = edit.document
    for site in trace.sites:
        function = document.scope_of(site.node) if site.document is document and site.node else None
        if isinstance(function, ast.stmt | ast.expr) and (span := document.span(function)):
            last_line = document.typed_line(function.end_lineno or 0)
            if span[0] <= edit.start and edit.end <= document.line_start(last_line + 1):
                return True
    return False


def _kinds_and_lines(diagnosis: Diagnosis) -> set[object]:
    return {(finding.kind, *finding.writes[:1]) for finding, _ in diagnosis.findings}
