"""`--verify`: searches for a fix with each trial in a child process."""

from __future__ import annotations

import functools

from inplace_magic.cli.checked_run import Ending, Result
from inplace_magic.cli.rerun.children import Children
from inplace_magic.cli.rerun.jobs import Trial
from inplace_magic.cli.terminal import say
from inplace_magic.rewrite.planned import AS_WRITTEN, Rewrite
from inplace_magic.verify.observed_run import TrialLimits
from inplace_magic.verify.outcome import CannotRun, Outcome
from inplace_magic.verify.search import Tried, Verdict, is_worth_searching, search, untried
from inplace_magic.verify.verification import Blocked, Crashed, Differed, NotRun, compare


def obstacle(result: Result, children: Children) -> str | None:
    """Say why the script must not be run again, if there is a reason."""
    if children.signal or result.ending is Ending.SIGNAL:
        return "the run was interrupted (`--steps N` ends a long one)"
    if result.has_workers:
        return "the script starts processes, which a further run could not keep from your files"
    return None


def is_hidden_by_compiling(result: Result) -> bool:
    """Tell whether a run without `torch.compile` may show a better rewrite than this one did."""
    fixes = result.builder.plan.fixes
    has_good_fix = fixes and not (fixes[0].is_partial or fixes[0].is_last_resort)
    return bool(result.limits and result.limits.has_compiled_code and not has_good_fix)


def verify(result: Result, children: Children) -> Verdict:
    plan = result.builder.plan
    if result.limits is None or not is_worth_searching(plan):
        return untried(plan, NotRun())
    if reason := obstacle(result, children):
        return untried(plan, Blocked(reason))
    trials = _Trials(children, result.limits, compiles=not is_hidden_by_compiling(result))
    verdict = search(plan, trials.run, trials.reference, say, runs_every_source=True)
    if any(isinstance(why, Differed) for why in verdict.refutations) and not trials.repeats():
        say("the script gives other numbers in each run, so there is no reference")
        verdict = search(plan, trials.run, lambda: None, _quiet, runs_every_source=True)
    if verdict.fix and not (trials.compiles or verdict.fix.rewrite.is_partial):
        verdict.fix = trials.confirmed_with_compiling(verdict.fix)
    return verdict


def _quiet(words: str) -> None:
    pass


class _Trials:
    def __init__(self, children: Children, limits: TrialLimits, *, compiles: bool) -> None:
        self.compiles = compiles
        self._children = children
        self._limits = limits
        self._outcomes: dict[object, Outcome] = {}
        self.reference = functools.cache(self._compute_reference)

    def run(self, rewrite: Rewrite) -> Outcome:
        if rewrite.sources not in self._outcomes:
            self._outcomes[rewrite.sources] = self._run(
                Trial(self._limits, rewrite, compiles=self.compiles)
            )
        return self._outcomes[rewrite.sources]

    def confirmed_with_compiling(self, tried: Tried) -> Tried:
        """The trials compiled nothing, and the user's own run will."""
        say("trying the rewrite with `torch.compile`")
        try:
            outcome = self._run(Trial(self._limits, tried.rewrite))
        except CannotRun as obstacle:
            return Tried(tried.rewrite, Blocked(str(obstacle)))
        if outcome.plan.symptoms:
            return Tried(tried.rewrite, Blocked("with `torch.compile` there is still a fault"))
        return Tried(tried.rewrite, Crashed(outcome.error)) if outcome.error else tried

    def repeats(self) -> bool:
        """Tell whether the reference gives the same numbers twice.

        Data drawn from the clock or from an unseeded generator would refute any rewrite.
        """
        first, second = self.reference(), self._compute_reference()
        if first is None or second is None:
            return False
        return not isinstance(compare(first, second, AS_WRITTEN), Differed)

    def _compute_reference(self) -> Outcome | None:
        if not self._limits.has_reference:
            return None
        say("computing the reference gradients")
        try:
            return self._run(
                Trial(self._limits, AS_WRITTEN, is_reference=True, compiles=self.compiles)
            )
        except CannotRun:
            return None

    def _run(self, trial: Trial) -> Outcome:
        children = self._children
        answer, status = (None, -children.signal) if children.signal else children.run(trial)
        if children.signal and not children.was_killed:
            raise CannotRun("it was interrupted")
        if isinstance(answer, Outcome):
            return answer
        raise answer or CannotRun(f"a trial's process ended early, with status {status}")
