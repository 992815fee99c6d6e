"""Tries rewrites in the order of their plan, and follows the faults that only then appear."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from inplace_magic.report import EditedSource, Finding, Place
from inplace_magic.rewrite.candidate import AS_WRITTEN, Plan, Rewrite
from inplace_magic.source.document import split_lines
from inplace_magic.verify.compare import compare
from inplace_magic.verify.outcome import CannotRun, Outcome, Run
from inplace_magic.verify.verification import (
    Blocked,
    Crashed,
    Differed,
    Matched,
    NeedsRerun,
    NotRun,
    RanClean,
    StillFaulty,
    Verification,
)

MAX_TRIALS = 14
MAX_PARTS = 8


@dataclass(frozen=True)
class Tried:
    rewrite: Rewrite
    verification: Verification = field(default_factory=NotRun)


@dataclass
class Verdict:
    fix: Tried | None
    others: list[Tried]
    question: str = ""
    refutations: list[Verification] = field(default_factory=list)


def untried(plan: Plan, verification: Verification) -> Verdict:
    fix = Tried(plan.fixes[0], verification) if plan.fixes else None
    note = NotRun() if fix else verification
    return Verdict(fix, [Tried(choice, note) for choice in plan.choices], plan.question)


def search(
    findings: list[Finding],
    plan: Plan,
    run: Run,
    reference: Callable[[], Outcome | None],
    show_progress: Callable[[str], None],
    *,
    runs_every_source: bool = False,
) -> Verdict:
    """`reference` runs the code as written with saved tensors copied, where that can be done."""
    try:
        show_progress("running the code again as written")
        if not _signatures(findings) <= _signatures(run(AS_WRITTEN).findings):
            raise CannotRun("the unedited code does not fail the same way when it is run again")
        return _Search(run, reference, show_progress, runs_every_source).verdict(findings, plan)
    except CannotRun as obstacle:
        return untried(plan, Blocked(str(obstacle)))


class _Search:
    def __init__(
        self,
        run: Run,
        reference: Callable[[], Outcome | None],
        show_progress: Callable[[str], None],
        runs_every_source: bool,
    ) -> None:
        self._run = run
        self._reference = functools.cache(reference)
        self._show_progress = show_progress
        self._runs_every_source = runs_every_source
        self._trials = 0
        self._refutations: list[Verification] = []
        self._question = ""

    def verdict(self, findings: list[Finding], plan: Plan) -> Verdict:
        standing = self._surviving(AS_WRITTEN, findings, plan)
        fix = standing.pop(0) if standing and not standing[0].rewrite.is_choice else None
        if fix:
            standing += map(Tried, plan.choices)
        return Verdict(fix, standing, self._question, self._refutations)

    def _surviving(self, base: Rewrite, findings: list[Finding], plan: Plan) -> list[Tried]:
        """The best fix that no trial refutes, or else each choice that none does."""
        unconfirmed: list[Tried] = []
        for option in plan.fixes:
            if option.is_last_resort and unconfirmed:
                break
            found = list(self._try(base, option, findings))
            if found and isinstance(found[0].verification, Matched | RanClean):
                return found + [t for t in unconfirmed if isinstance(t.verification, NeedsRerun)]
            unconfirmed += found
        if unconfirmed:
            return [tried for tried in unconfirmed if tried.rewrite.is_choice] or unconfirmed[:1]
        self._question = self._question or plan.question
        tried = (next(self._try(base, choice, findings), None) for choice in plan.choices)
        return list(filter(None, tried))

    def _try(self, base: Rewrite, option: Rewrite, findings: list[Finding]) -> Iterator[Tried]:
        rewrite = base.then(option)
        if rewrite.already_ran and not self._runs_every_source:
            yield Tried(rewrite, NeedsRerun(rewrite.already_ran))
            return
        if self._trials >= MAX_TRIALS or len(rewrite.parts) > MAX_PARTS + len(findings):
            yield Tried(rewrite, Blocked(f"there were {self._trials} trials already"))
            return
        self._trials += 1
        self._show_progress(f"trying rewrite {self._trials}: {option.parts[0].summary}")
        try:
            outcome = self._run(rewrite)
        except CannotRun as obstacle:
            yield Tried(rewrite, Blocked(str(obstacle)))
            return
        if outcome.findings:
            is_refuted = persists(findings, option.sources, outcome.findings)
            later = [] if is_refuted else self._surviving(rewrite, outcome.findings, outcome.plan)
            self._refutations += [StillFaulty(outcome.findings[0].kind)] * (not later)
            yield from later
            return
        verification = self._judge(rewrite, outcome)
        if isinstance(verification, Differed) or self._causes_crash(rewrite, outcome):
            self._refutations.append(verification)
        else:
            yield Tried(rewrite, verification)

    def _judge(self, rewrite: Rewrite, outcome: Outcome) -> Verification:
        if outcome.error:
            return Crashed(outcome.error)
        reference = self._clean_reference() if rewrite.keeps_values else None
        return (
            compare(reference, outcome, rewrite) if reference else RanClean(outcome.stopped_after)
        )

    def _causes_crash(self, rewrite: Rewrite, outcome: Outcome) -> bool:
        if outcome.error is None:
            return False
        new = {line for change in rewrite.sources for line in new_lines(change)}
        is_own_line = outcome.failing_code in new
        return is_own_line or (rewrite.keeps_values and self._clean_reference() is not None)

    def _clean_reference(self) -> Outcome | None:
        reference = self._reference()
        return reference if reference and not (reference.error or reference.findings) else None


def _signatures(findings: list[Finding]) -> set[object]:
    return {(finding.kind, *finding.writes[:1]) for finding in findings}


def persists(before: list[Finding], changes: Sequence[EditedSource], after: list[Finding]) -> bool:
    """Whether a fault that the changes were to mend is still there, on the same lines."""
    origins = {change.file: _origins(change) for change in changes}

    def shared(old: list[Place], new: list[Place]) -> bool:
        lines = {(place.file, place.line) for place in old}
        return not (old and new) or any(
            (place.file, line) in lines
            for place in new
            for line in origins.get(place.file, {}).get(place.line, [place.line])
        )

    return any(
        old.kind == new.kind and shared(old.writes, new.writes) and shared(old.saves, new.saves)
        for old in before
        for new in after
    )


def _origins(change: EditedSource) -> dict[int, Sequence[int]]:
    """For each new line, the old lines that it may have come from."""
    before, after = (
        [line.strip() for line in split_lines(t)] for t in (change.before, change.after)
    )
    origins: dict[int, Sequence[int]] = {}
    for tag, start, end, new_start, new_end in difflib.SequenceMatcher(
        None, before, after, autojunk=False
    ).get_opcodes():
        for index in range(new_start, new_end):
            if tag == "equal" or end - start == new_end - new_start:
                origins[index + 1] = [start + index - new_start + 1]
            else:
                moved = [n for n, line in enumerate(before, 1) if line == after[index]]
                origins[index + 1] = moved or range(start + 1, end + 1)
    return origins


def new_lines(change: EditedSource) -> set[str]:
    before, after = (
        {line.strip() for line in split_lines(t)} for t in (change.before, change.after)
    )
    return after - before
