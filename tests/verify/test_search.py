"""The search, with a stand-in for the runs."""

import torch

from inplace_magic.report import EditedSource, Place
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.planned import Plan, Rewrite
from inplace_magic.rewrite.symptoms import Symptom
from inplace_magic.verify.outcome import Outcome, Pass, Results
from inplace_magic.verify.search import search
from inplace_magic.verify.verification import (
    Crashed,
    Differed,
    FaultsLeft,
    Matched,
    RanClean,
    StillFaulty,
)


def fault(line):
    return Symptom("saved-modified", (Place("cell", line, ""),))


def rewrite(before, after, standing=Standing.SAME_VALUES, *, line=1, is_partial=False, **more):
    part = Candidate((), after, standing, "It changes.", "if you like", **more)
    return Rewrite(
        (EditedSource("cell", before, after, True),), (part,), (fault(line),), is_partial
    )


def clean(losses=(1.0,), gradient=2.0, **more):
    passes = [Pass("loss.backward()", [torch.tensor(loss)], []) for loss in losses]
    gradients = {"w": None if gradient is None else torch.tensor(gradient)}
    return Outcome(Plan(), Results(passes, [], {}, gradients, {"w": "w"}, **more))


def plan_of(fixes=(), choices=(), question="", lines=(1,)):
    return Plan([*map(fault, lines)], [*fixes], [*choices], question)


def faulty(plan):
    return Outcome(plan, Results())


def verdict(plan, outcomes, reference=None):
    def run(edits):
        return outcomes[edits.sources[0].after] if edits.sources else faulty(plan)

    return search(plan, run, lambda: reference or clean(), lambda words: None)


def test_a_rewrite_that_changes_a_value_is_dropped():
    found = verdict(plan_of([rewrite("a\nb", "A\nb")]), {"A\nb": clean(losses=(1.5,))})
    assert found.fix is None and found.refutations == [Differed("the loss")]


def test_a_rewrite_with_another_number_of_losses_is_dropped():
    found = verdict(plan_of([rewrite("a\nb", "A\nb")]), {"A\nb": clean(losses=(1.0, 1.0))})
    assert found.fix is None and found.refutations == [Differed("the number of losses")]


def test_only_a_gradient_that_no_step_waits_for_may_be_dropped():
    plan = plan_of([rewrite("a\nb", "A\nb", Standing.READING, only_drops_unread_gradients=True)])
    outcomes = {"A\nb": clean(gradient=None)}
    assert verdict(plan, outcomes, clean(waiting={"w"})).fix is None
    stepped = clean(updated={"w"})
    assert isinstance(verdict(plan, outcomes, stepped).fix.verification, Matched)


def test_a_step_that_read_other_gradients_refutes():
    reference, trial = clean(), clean()
    reference.results.steps, trial.results.steps = [[torch.ones(3)]], [[torch.zeros(3)]]
    found = verdict(plan_of([rewrite("a\nb", "A\nb")]), {"A\nb": trial}, reference)
    assert found.refutations == [Differed("the gradients that a step used")]


def test_a_refuted_edit_does_not_stay_in_the_fix():
    plan = plan_of([rewrite("a\nb", "A\nb"), rewrite("a\nb", "a\nB")])
    outcomes = {"A\nb": faulty(plan_of([rewrite("A\nb", "A\nB")])), "a\nB": clean()}
    found = verdict(plan, outcomes)
    assert found.fix.rewrite.sources[0].after == "a\nB"
    assert found.refutations == [StillFaulty("saved-modified")]


def test_a_fault_that_a_trial_uncovers_is_fixed_too():
    outcomes = {
        "A\nb": faulty(plan_of([rewrite("A\nb", "A\nB", line=2)], lines=[2])),
        "A\nB": clean(),
    }
    found = verdict(plan_of([rewrite("a\nb", "A\nb")]), outcomes)
    assert found.fix.rewrite.sources == (EditedSource("cell", "a\nb", "A\nB", True),)


def test_an_uncovered_choice_makes_the_fix_partial():
    choices = [rewrite("A\nb", text, Standing.CHOICE, line=2) for text in ("A\nB", "A\nC")]
    outcomes = {"A\nb": faulty(plan_of([], choices, "why", [2])), "A\nB": clean(), "A\nC": clean()}
    found = verdict(plan_of([rewrite("a\nb", "A\nb")]), outcomes)
    assert found.fix.rewrite.is_partial and found.question == "why"
    assert [other.rewrite.sources[0].after for other in found.others] == ["A\nB", "A\nC"]


def test_a_trial_does_not_raise_a_standing():
    plan = plan_of([], [rewrite("a\nb", "A\nb", Standing.CHOICE)])
    found = verdict(plan, {"A\nb": clean()})
    assert found.fix is None and found.others[0].verification == RanClean(None)


def test_a_crash_that_the_reference_does_not_have_refutes():
    crash = Outcome(Plan(), Results(), "TypeError: no", "b")
    plan = plan_of([rewrite("a\nb", "A\nb")])
    assert verdict(plan, {"A\nb": crash}).fix is None
    assert verdict(plan, {"A\nb": crash}, crash).fix.verification == Crashed("TypeError: no")


def test_a_partial_fix_may_leave_a_known_fault_but_not_bring_a_new_one():
    plan = plan_of([rewrite("a\nb\nc", "A\nb\nc", is_partial=True)], lines=[1, 2])
    known = verdict(plan, {"A\nb\nc": faulty(plan_of(lines=[2]))})
    assert known.fix.rewrite.is_partial and known.fix.verification == FaultsLeft()
    new = verdict(plan, {"A\nb\nc": faulty(plan_of(lines=[2, 3]))})
    assert new.fix is None and new.refutations == [StillFaulty("saved-modified")]


def test_the_plan_of_the_run_that_went_on_replaces_the_first():
    first = plan_of([rewrite("a\nb", "A\nb", assumes=("line 2 reads no gradient",))])
    informed = plan_of([rewrite("a\nb", "a\nB")])

    def run(edits):
        return clean() if edits.sources else faulty(informed)

    assert search(first, run, clean, lambda words: None).fix.rewrite == informed.fixes[0]
