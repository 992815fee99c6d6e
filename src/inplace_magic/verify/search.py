"""Tries rewrites in the order of their plan, and follows the faults that only then appear."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from inplace_magic.report import EditedSource, Finding, Place
from inplace_magic.rewrite.candidate import AS_WRITTEN, Plan, Rewrite
from inplace_magic.source.document import split_lines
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
    compare,
)

MAX_TRIALS = 14
MAX_PARTS = 8


@dataclass(frozen=True)
class Tried:
    rewrite: Rewrite
    verification: Verification = field(default_factory=NotRun)


@dataclass
class Verdict:
    """A verdict holds the rewrites that are left to show, and what refuted the others."""

    fix: Tried | None
    others: list[Tried]
    question: str = ""
    refutations: list[Verification] = field(default_factory=list)


def untried(plan: Plan, verification: Verification) -> Verdict:
    """Return the verdict that the plan alone gives. `verification` says why no trial ran."""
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
    """Check that the fault comes again, and then try the plan's rewrites.

    `reference` runs the code as written with saved tensors copied, where that can be done.
    `runs_every_source` says that a trial starts from scratch, so that it can try any edit.
    """
    try:
        show_progress("running the code again as written")
        if not _signatures(findings) <= _signatures(run(AS_WRITTEN).findings):
            raise CannotRun("the unedited code does not fail the same way when it is run again")
        return _Search(run, reference, show_progress, runs_every_source).verdict(findings, plan)
    except CannotRun as obstacle:
        return untried(plan, Blocked(str(obstacle)))


class _Search:
    """A search goes depth first through the rewrites, within a budget of trials.

    A trial may mend the known faults and reach a later one. The plan for that fault is then
    searched too, with the first rewrite as its base.
    """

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
        surviving = self._surviving(AS_WRITTEN, findings, plan)
        fix = surviving.pop(0) if surviving and not surviving[0].rewrite.is_choice else None
        if fix:
            surviving += map(Tried, plan.choices)
        return Verdict(fix, surviving, self._question, self._refutations)

    def _surviving(self, base: Rewrite, findings: list[Finding], plan: Plan) -> list[Tried]:
        """Return the best fix that no trial refutes, or else each choice that none does."""
        if from_fixes := self._try_fixes(base, findings, plan.fixes):
            return from_fixes
        self._question = self._question or plan.question
        tried = (next(self._try(base, choice, findings), None) for choice in plan.choices)
        return list(filter(None, tried))

    def _try_fixes(
        self, base: Rewrite, findings: list[Finding], fixes: list[Rewrite]
    ) -> list[Tried]:
        """Try the fixes in order, until a trial confirms one."""
        unconfirmed: list[Tried] = []
        for fix in fixes:
            if fix.is_last_resort and unconfirmed:
                break
            found = list(self._try(base, fix, findings))
            if found and isinstance(found[0].verification, Matched | RanClean):
                return found + _needing_rerun(unconfirmed)
            unconfirmed += found
        choices = [tried for tried in unconfirmed if tried.rewrite.is_choice]
        return choices or unconfirmed[:1]

    def _try(self, base: Rewrite, option: Rewrite, findings: list[Finding]) -> Iterator[Tried]:
        """Yield what comes of adding `option` to `base`: nothing if a trial refutes it."""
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
            yield from self._follow_later_faults(rewrite, option, findings, outcome)
            return
        verification = self._judge(rewrite, outcome)
        if isinstance(verification, Differed) or self._causes_crash(rewrite, outcome):
            self._refutations.append(verification)
        else:
            yield Tried(rewrite, verification)

    def _follow_later_faults(
        self, rewrite: Rewrite, option: Rewrite, findings: list[Finding], outcome: Outcome
    ) -> list[Tried]:
        """Extend a rewrite whose trial still has findings, unless they are those it was to mend."""
        extended = []
        if not persists(findings, option.sources, outcome.findings):
            extended = self._surviving(rewrite, outcome.findings, outcome.plan)
        if not extended:
            self._refutations.append(StillFaulty(outcome.findings[0].kind))
        return extended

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
        new = {line for source in rewrite.sources for line in new_lines(source)}
        is_own_line = outcome.failing_code in new
        return is_own_line or (rewrite.keeps_values and self._clean_reference() is not None)

    def _clean_reference(self) -> Outcome | None:
        reference = self._reference()
        return reference if reference and not (reference.error or reference.findings) else None


def _needing_rerun(tried: list[Tried]) -> list[Tried]:
    return [each for each in tried if isinstance(each.verification, NeedsRerun)]


def _signatures(findings: list[Finding]) -> set[object]:
    return {(finding.kind, *finding.writes[:1]) for finding in findings}


def persists(before: list[Finding], sources: Sequence[EditedSource], after: list[Finding]) -> bool:
    """Tell whether a fault that `sources` were to mend is still there, on the same lines."""
    origins = {source.file: _origins(source) for source in sources}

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


def _origins(source: EditedSource) -> dict[int, Sequence[int]]:
    """Map each new line to the old lines that it may have come from."""
    before, after = _stripped_lines(source.before), _stripped_lines(source.after)
    matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
    origins: dict[int, Sequence[int]] = {}
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        for index in range(new_start, new_end):
            if tag == "equal" or end - start == new_end - new_start:
                origins[index + 1] = [start + index - new_start + 1]
            else:
                moved = [number for number, line in enumerate(before, 1) if line == after[index]]
                origins[index + 1] = moved or range(start + 1, end + 1)
    return origins


def new_lines(source: EditedSource) -> set[str]:
    return set(_stripped_lines(source.after)) - set(_stripped_lines(source.before))


def _stripped_lines(text: str) -> list[str]:
    return [line.strip() for line in split_lines(text)]
