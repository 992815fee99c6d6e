"""Tries rewrites in the order of their plan, and follows the faults that only then appear."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from inplace_magic.report import FlowRow
from inplace_magic.rewrite.planned import AS_WRITTEN, Plan, Rewrite
from inplace_magic.rewrite.symptoms import Symptom, new_lines, persisting, recurrences
from inplace_magic.verify.outcome import CannotRun, Outcome, Run
from inplace_magic.verify.verification import (
    Blocked,
    Crashed,
    Differed,
    FaultsLeft,
    Matched,
    NeedsRerun,
    NotRun,
    RanClean,
    StillFaulty,
    Verification,
    compare,
)

MAX_TRIALS = 14
MAX_LATER_PARTS = 8


@dataclass(frozen=True)
class Tried:
    rewrite: Rewrite
    verification: Verification = field(default_factory=NotRun)


@dataclass
class Verdict:
    """A verdict holds the rewrites that are left to show, and what refuted the others."""

    plan: Plan = field(default_factory=Plan)  # from which they were drawn
    fix: Tried | None = None  # it may be partial
    others: list[Tried] = field(default_factory=list)
    question: str = ""
    refutations: list[Verification] = field(default_factory=list)
    flow: list[FlowRow] = field(default_factory=list)  # of a run that went on past the faults


def untried(plan: Plan, verification: Verification) -> Verdict:
    """Return the verdict that the plan alone gives. `verification` says why no trial ran."""
    fix = Tried(plan.fixes[0], verification) if plan.fixes else None
    note = NotRun() if fix else verification
    others = [Tried(choice, note) for choice in plan.choices]
    return Verdict(plan, fix, others, plan.question)


def is_worth_searching(plan: Plan) -> bool:
    """A run that goes on past the fault, or compiles nothing, may show a rewrite that is new."""
    kinds = {symptom.kind for symptom in plan.symptoms}
    return bool(plan.fixes or plan.choices or kinds & {"saved-modified", "graph-reused"})


def search(
    plan: Plan,
    run: Run,
    reference: Callable[[], Outcome | None],
    show_progress: Callable[[str], None],
    *,
    runs_every_source: bool = False,
) -> Verdict:
    """Check that the faults come again, and then try the rewrites for them.

    The run that checks this goes on past the faults, so its plan takes the place of `plan`: it
    knows the later faults too, and what became of each gradient.
    `reference` runs the code as written with saved tensors copied, where that can be done.
    `runs_every_source` says that a trial starts from scratch, so that it can try any edit.
    """
    try:
        show_progress("running the code again as written")
        control = run(AS_WRITTEN)
        if not all(_comes_again(symptom, control.plan) for symptom in plan.symptoms):
            raise CannotRun("the unedited code does not fail the same way when it is run again")
        trying = _Search(run, reference, show_progress, runs_every_source)
        # What cannot be undone, such as an `lru_cache`, brings the fault on early and blurs it.
        is_early = control.plan.first_failing_pass < plan.first_failing_pass
        verdict = trying.verdict(plan if is_early else control.plan)
        if verdict.fix and verdict.fix.rewrite.is_last_resort and _needs_rerun_at_best(plan):
            verdict = trying.verdict(plan)
        return replace(verdict, flow=control.flow)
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

    def verdict(self, plan: Plan) -> Verdict:
        surviving = self._surviving(AS_WRITTEN, plan)
        fix = surviving.pop(0) if surviving and not surviving[0].rewrite.is_choice else None
        if fix and not fix.rewrite.is_partial and not plan.question:
            surviving += (Tried(choice) for choice in plan.choices if not choice.is_partial)
        return Verdict(plan, fix, surviving, self._question, self._refutations)

    def _surviving(self, base: Rewrite, plan: Plan) -> list[Tried]:
        """Return the best fix that no trial refutes, and the choices for what that leaves."""
        if from_fixes := self._try_fixes(base, plan):
            return from_fixes
        self._question = self._question or plan.question
        # A choice is not extended by a further one, which is for the user to make too.
        return [found[0] for each in plan.choices if (found := self._try(base, each, plan))]

    def _try_fixes(self, base: Rewrite, plan: Plan) -> list[Tried]:
        """Try the fixes in order, until a trial confirms one."""
        unconfirmed: list[list[Tried]] = []
        for fix in plan.fixes:
            if fix.is_last_resort and unconfirmed:
                break
            if not (found := self._try(base, fix, plan)):
                continue
            verification = found[0].verification
            leaves_only_what_it_must = fix is plan.fixes[0] and fix.is_partial
            if isinstance(verification, Matched | RanClean) or (
                isinstance(verification, FaultsLeft) and leaves_only_what_it_must
            ):
                return found + _needing_rerun(unconfirmed)
            unconfirmed.append(found)
        return max(unconfirmed, key=_promise, default=[])

    def _try(self, base: Rewrite, option: Rewrite, plan: Plan) -> list[Tried]:
        """Return what comes of adding `option` to `base`: nothing if a trial refutes it."""
        rewrite = base.then(option)
        if rewrite.already_ran and not self._runs_every_source:
            return [Tried(rewrite, NeedsRerun(rewrite.already_ran))]
        if self._trials >= MAX_TRIALS or len(base.parts) > MAX_LATER_PARTS + len(base.mends):
            return [Tried(rewrite, Blocked(f"there were {self._trials} trials already"))]
        self._trials += 1
        self._show_progress(f"trying rewrite {self._trials}: {option.parts[0].summary}")
        try:
            outcome = self._run(rewrite)
        except CannotRun as obstacle:
            return [Tried(rewrite, Blocked(str(obstacle)))]
        if outcome.plan.symptoms:
            return self._follow_other_faults(rewrite, option, plan, outcome.plan)
        verification = self._judge(rewrite, outcome)
        if isinstance(verification, Differed) or self._causes_crash(rewrite, outcome):
            self._refutations.append(verification)
            return []
        return [Tried(replace(rewrite, is_partial=False), verification)]

    def _follow_other_faults(
        self, rewrite: Rewrite, option: Rewrite, before: Plan, after: Plan
    ) -> list[Tried]:
        """Extend a rewrite whose trial still has findings, unless they are those it was to mend.

        It stands as a partial one if the rest are a matter of choice, or were there before it.
        """
        if not persisting(option.mends, option.sources, after.symptoms):
            found = self._surviving(rewrite, after)
            if found and not found[0].rewrite.is_choice:
                return found
            known = {new for _, new in recurrences(before.symptoms, option.sources, after.symptoms)}
            if found or known.issuperset(after.symptoms):
                return [Tried(replace(rewrite, is_partial=True), FaultsLeft()), *found]
        self._refutations.append(StillFaulty(after.symptoms[0].kind))
        return []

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
        return reference if reference and not (reference.error or reference.plan.symptoms) else None


def _promise(found: list[Tried]) -> tuple[bool, bool]:
    """Rewrites that leave no fault come first, and among those the ones that were run."""
    is_whole = not all(tried.rewrite.is_partial for tried in found)
    return is_whole, isinstance(found[0].verification, FaultsLeft)


def _needing_rerun(unconfirmed: list[list[Tried]]) -> list[Tried]:
    firsts = (found[0] for found in unconfirmed if not found[0].rewrite.is_partial)
    return [tried for tried in firsts if isinstance(tried.verification, NeedsRerun)]


def _needs_rerun_at_best(plan: Plan) -> bool:
    """No trial can refute a plain edit to a constructor, so a last resort must not replace it."""
    return any(fix.already_ran and not fix.is_last_resort for fix in plan.fixes[:1])


def _comes_again(symptom: Symptom, control: Plan) -> bool:
    """A write that was not seen, as in compiled code, may be seen in the control run."""
    alike = (each for each in control.symptoms if each.kind == symptom.kind)
    return any(not symptom.writes or each.writes[:1] == symptom.writes[:1] for each in alike)
