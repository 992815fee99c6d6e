"""Picks the rewrites that a report shows, and puts their trials into words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from inplace_magic.diagnose.places import place_words
from inplace_magic.report import Fix
from inplace_magic.rewrite.candidate import Standing
from inplace_magic.rewrite.planned import Plan, Rewrite
from inplace_magic.rewrite.symptoms import Symptom, persisting
from inplace_magic.verify.search import Tried, Verdict
from inplace_magic.verify.verification import (
    Blocked,
    Crashed,
    Differed,
    FaultsLeft,
    Matched,
    NeedsRerun,
    RanClean,
    StillFaulty,
    Verification,
)
from inplace_magic.words import counted, listed, listed_code

MOST_REWRITES = 3
MOST_REASONS = 2  # for rewrites that were held back


@dataclass(frozen=True)
class Recommendation:
    fix: Fix | None
    partial_fix: Fix | None
    alternatives: list[Fix]
    question: str
    advice: list[str]


def recommend(plan: Plan, verdict: Verdict, home: str) -> Recommendation:
    """`home` is the checked cell or script, whose lines are called by their number alone."""
    fix = _as_fix(verdict.fix, when=None) if verdict.fix else None
    partial_fix = None
    if fix and verdict.fix and verdict.fix.rewrite.is_partial:
        left = set(_left_by(verdict.fix.rewrite, plan))
        fix.mends = [index for index, symptom in enumerate(plan.symptoms) if symptom not in left]
        fix, partial_fix = None, fix
    others = verdict.others[: MOST_REWRITES - 1 if fix else MOST_REWRITES]
    alternatives = [_as_fix(other, when=_condition(other.rewrite)) for other in others]
    question = verdict.question if others and not fix else ""
    advice = dict.fromkeys([*_what_is_left(plan, verdict, home), *_advice(plan, verdict)])
    return Recommendation(fix, partial_fix, alternatives, question, [*advice])


def _left_by(rewrite: Rewrite, plan: Plan) -> list[Symptom]:
    """Return the reported faults that a rewrite leaves. It may have been planned in a trial."""
    if not rewrite.is_partial:
        return []
    mended = persisting(plan.symptoms, (), rewrite.mends)
    return [symptom for symptom in plan.symptoms if symptom not in mended]


def _what_is_left(plan: Plan, verdict: Verdict, home: str) -> Iterator[str]:
    if verdict.fix and verdict.fix.rewrite.is_partial:
        left = _left_by(verdict.fix.rewrite, plan)
        yield f"The partial fix leaves {_faults(left, home)}."
    if verdict.others and verdict.others[0].rewrite.is_partial:
        left = _left_by(verdict.others[0].rewrite, plan)
        yield f"After a choice, check again for {_faults(left, home)}."


def _faults(symptoms: list[Symptom], home: str) -> str:
    if not symptoms:
        return "a fault that comes later in the run"
    places = (next(iter((*each.writes, *each.backward, *each.saves)), None) for each in symptoms)
    lines = list(dict.fromkeys(place_words(place, home) for place in places if place))
    faults = "the fault" if len(symptoms) == 1 else f"{len(symptoms)} faults"
    return f"{faults} at {listed(lines)}" if lines else f"{faults} whose line is not known"


def _failed_trial(verdict: Verdict) -> Iterator[str]:
    if verdict.fix or not verdict.refutations:
        return
    why = _why(verdict.refutations[0])
    if not verdict.others:
        yield f"No rewrite held up in a trial: {why}."
    elif verdict.plan.fixes:
        yield f"The first fix failed its trial: {why}."


def _advice(plan: Plan, verdict: Verdict) -> Iterator[str]:
    """Say why no better rewrite is shown, and what to do about the faults that have none."""
    yield from _failed_trial(verdict)
    fixed = set(plan.symptoms) - set(_left_by(verdict.fix.rewrite, plan)) if verdict.fix else ()
    reasons = sorted(verdict.plan.held_back.items(), key=lambda item: item[0] in fixed)
    yield from [*dict.fromkeys(words for _, words in reasons)][:MOST_REASONS]
    fullest = next(iter(verdict.others), verdict.fix)
    left = _left_by(fullest.rewrite, plan) if fullest else plan.symptoms
    yield from (plan.advice[symptom] for symptom in left if symptom in plan.advice)
    if verdict.fix and verdict.fix.rewrite.is_last_resort and not verdict.others:
        cheaper = (words for symptom, words in plan.advice.items() if symptom in fixed)
        yield from (f"There may be a cheaper way. {words}" for words in cheaper)


def _as_fix(tried: Tried, when: str | None) -> Fix:
    rewrite, verification = tried.rewrite, tried.verification
    fix = Fix(
        rewrite.summary,
        rewrite.keeps_values,
        _effect(rewrite),
        list(rewrite.sources),
        verification=_words(verification),
        when=when,
        stops_gradients=_stopped_gradients(rewrite),
        assumes=list(dict.fromkeys(words for part in rewrite.parts for words in part.assumes)),
        copied_bytes=_copied_bytes(rewrite),
    )
    match verification:
        case Matched():
            fix.verified = fix.ran_clean = True
        case RanClean():
            fix.ran_clean = True
        case Crashed():
            fix.verified = fix.ran_clean = False
    return fix


def _condition(rewrite: Rewrite) -> str | None:
    """Say whom an alternative suits. The parts that make it a choice decide, if it has any."""
    conditions = [part.when for part in rewrite.parts if part.when and part.is_choice]
    conditions = conditions or [part.when for part in rewrite.parts if part.when]
    return ", and ".join(dict.fromkeys(conditions)) or None


def _stopped_gradients(rewrite: Rewrite) -> list[str]:
    return list(dict.fromkeys(name for part in rewrite.parts for name in part.stops_gradients))


def _copied_bytes(rewrite: Rewrite) -> int | None:
    known = [part.copied_bytes for part in rewrite.parts if part.copied_bytes is not None]
    return sum(known) if known else None


def _effect(rewrite: Rewrite) -> str:
    effects = [part.effect for part in rewrite.parts if part.effect]
    if all(part.standing is Standing.SAME_VALUES for part in rewrite.parts):
        effects.insert(0, "Values stay the same.")
    if stopped := _stopped_gradients(rewrite):
        effects.append(f"{listed_code(stopped)} would get no gradient any more.")
    return " ".join(dict.fromkeys(effects))


def _words(verification: Verification) -> str:
    match verification:
        case Blocked(reason):
            return f"Not verified: {reason}."
        case NeedsRerun(sources):
            return f"Not tried: it edits code that has already run. Run {listed(sources)} again."
        case FaultsLeft():
            return "Ran the rewrite: the faults that it mends are gone."
        case Crashed(error):
            return f"Ran the rewrite: the fault is gone, but the code then fails with {error}"
        case RanClean(passes, values_match=True):
            return f"{_ran(passes)}: it runs clean and the values match, but it has no backward."
        case RanClean(passes):
            return f"{_ran(passes)}: it runs clean. There is no reference to compare it with."
        case Matched(stopped_after=passes, largest_difference=largest):
            what = _compared(verification)
            return (
                f"{_ran(passes)}: {what} match the reference, largest difference {largest:.2g}. "
                "The reference is your code, given copies of what backward needs."
            )
    return ""


def _compared(matched: Matched) -> str:
    parts = []
    if matched.gradients:
        parts.append(counted(matched.gradients, "gradient"))
    if matched.weights:
        parts.append(counted(matched.weights, "updated parameter"))
    if matched.has_loss:
        parts.append("the loss")
    return listed(parts)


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
