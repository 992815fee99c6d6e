"""Puts a verdict on the rewrites into the report, in words."""

from __future__ import annotations

from inplace_magic.diagnose.places import counted, listed
from inplace_magic.report import Fix, Report
from inplace_magic.rewrite.candidate import Plan, Rewrite, Standing
from inplace_magic.verify.search import Tried, Verdict
from inplace_magic.verify.verification import (
    Blocked,
    Crashed,
    Differed,
    Matched,
    NeedsRerun,
    RanClean,
    StillFaulty,
    Verification,
)

MOST_REWRITES = 3


def recommend(report: Report, plan: Plan, verdict: Verdict) -> None:
    fix = verdict.fix
    report.fix = _as_fix(fix, is_recommended=True) if fix else None
    others = verdict.others[: MOST_REWRITES - bool(fix)]
    report.alternatives = [_as_fix(other, is_recommended=False) for other in others]
    report.question = verdict.question if others and not fix else ""
    report.declined = list(plan.declined)
    report.advice = []
    if fix and fix.rewrite.is_last_resort and not others:
        report.advice = [f"There may be a cheaper way. {words}" for words in plan.advice]
    elif not (fix or others):
        refuted = [f"No rewrite held up in a trial: {_why(r)}." for r in verdict.refutations[:1]]
        report.advice = [*refuted, *plan.advice]


def _as_fix(tried: Tried, *, is_recommended: bool) -> Fix:
    rewrite, verification = tried.rewrite, tried.verification
    parts = rewrite.parts
    conditions = [part.when for part in parts if part.when and part.is_choice]
    conditions = conditions or [part.when for part in parts if part.when]
    fix = Fix(
        "; ".join(dict.fromkeys(part.summary for part in parts)),
        rewrite.keeps_values,
        _effect(rewrite),
        list(rewrite.sources),
        verification=_words(verification),
        when=None if is_recommended else ", and ".join(dict.fromkeys(conditions)) or None,
        stops_gradients=list(dict.fromkeys(n for part in parts for n in part.stops_gradients)),
    )
    match verification:
        case Matched():
            fix.verified = fix.ran_clean = True
        case RanClean():
            fix.ran_clean = True
        case Crashed():
            fix.verified = fix.ran_clean = False
    return fix


def _effect(rewrite: Rewrite) -> str:
    effects = [part.effect for part in rewrite.parts if part.effect]
    if all(part.standing is Standing.SAME_VALUES for part in rewrite.parts):
        effects.insert(0, "Values stay the same.")
    stopped = dict.fromkeys(f"`{name}`" for part in rewrite.parts for name in part.stops_gradients)
    if stopped:
        effects.append(f"{listed(list(stopped))} would get no gradient any more.")
    return " ".join(dict.fromkeys(effects))


def _words(verification: Verification) -> str:
    match verification:
        case Blocked(reason):
            return f"Not verified: {reason}."
        case NeedsRerun(sources):
            return f"Not tried: it edits code that has already run. Run {listed(sources)} again."
        case Crashed(error):
            return f"Ran the rewrite: the fault is gone, but the code then fails with {error}"
        case RanClean(passes, values_match=True):
            return f"{_ran(passes)}: it runs clean and the values match, but it has no backward."
        case RanClean(passes):
            return f"{_ran(passes)}: it runs clean. There is no reference to compare it with."
        case Matched(passes, gradients, weights, has_loss, largest):
            parts = [counted(gradients, "gradient")] * bool(gradients)
            parts += [counted(weights, "updated parameter")] * bool(weights)
            what = listed(parts + ["the loss"] * has_loss)
            return f"{_ran(passes)}: {what} match the reference, largest difference {largest:.2g}."
    return ""


def _ran(passes: int | None) -> str:
    extent = f" for {counted(passes, 'backward pass', 'backward passes')}" if passes else ""
    return f"Ran the rewrite{extent}"


def _why(refutation: Verification) -> str:
    match refutation:
        case Differed(what):
            return f"{what} differed from the reference"
        case StillFaulty(kind):
            return f"it led to {kind}"
        case Crashed(error):
            return f"it raised {error}"
    raise ValueError(f"{refutation} refutes nothing")
