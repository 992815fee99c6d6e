"""The search, with a stand-in for the runs."""

import torch

from inplace_magic.report import EditedSource, Finding, Place
from inplace_magic.rewrite.candidate import Candidate, Plan, Rewrite, Standing
from inplace_magic.verify.outcome import Outcome, Pass, Results
from inplace_magic.verify.search import search
from inplace_magic.verify.verification import Crashed, Differed, Matched, RanClean, StillFaulty


def fault(line):
    return Finding("saved-modified", "error", "", [Place("cell", line, "")])


def rewrite(before, after, standing=Standing.SAME_VALUES, **more):
    part = Candidate((), after, standing, "It changes.", "if you like", **more)
    return Rewrite((EditedSource("cell", before, after, True),), (part,))


def clean(losses=(1.0,), gradient=2.0, **more):
    passes = [Pass("loss.backward()", [torch.tensor(loss)], []) for loss in losses]
    gradients = {"w": None if gradient is None else torch.tensor(gradient)}
    return Outcome([], Plan(), Results(passes, [], {}, gradients, {"w": "w"}, **more))


def faulty(line, plan=None):
    return Outcome([fault(line)], plan or Plan(), Results())


def verdict(plan, outcomes, reference=None):
    def run(edits):
        return outcomes[edits.sources[0].after] if edits.sources else faulty(1)

    return search([fault(1)], plan, run, lambda: reference or clean(), lambda words: None)


def test_a_rewrite_that_changes_a_value_is_dropped():
    found = verdict(Plan([rewrite("a\nb", "A\nb")]), {"A\nb": clean(losses=(1.5,))})
    assert found.fix is None and found.refutations == [Differed("the loss")]


def test_a_rewrite_with_another_number_of_losses_is_dropped():
    found = verdict(Plan([rewrite("a\nb", "A\nb")]), {"A\nb": clean(losses=(1.0, 1.0))})
    assert found.fix is None and found.refutations == [Differed("the number of losses")]


def test_only_a_gradient_that_no_step_waits_for_may_be_dropped():
    plan = Plan([rewrite("a\nb", "A\nb", Standing.READING, only_drops_unread_gradients=True)])
    outcomes = {"A\nb": clean(gradient=None)}
    assert verdict(plan, outcomes, clean(held={"w"})).fix is None
    stepped = clean(held={"w"}, updated={"w"})
    assert isinstance(verdict(plan, outcomes, stepped).fix.verification, Matched)


def test_a_step_that_read_other_gradients_refutes():
    reference, trial = clean(), clean()
    reference.results.steps, trial.results.steps = [[torch.ones(3)]], [[torch.zeros(3)]]
    found = verdict(Plan([rewrite("a\nb", "A\nb")]), {"A\nb": trial}, reference)
    assert found.refutations == [Differed("the gradients that a step used")]


def test_a_refuted_edit_does_not_stay_in_the_fix():
    plan = Plan([rewrite("a\nb", "A\nb"), rewrite("a\nb", "a\nB")])
    outcomes = {"A\nb": faulty(1, Plan([rewrite("A\nb", "A\nB")])), "a\nB": clean()}
    found = verdict(plan, outcomes)
    assert found.fix.rewrite.sources[0].after == "a\nB"
    assert found.refutations == [StillFaulty("saved-modified")]


def test_a_fault_that_a_trial_uncovers_is_fixed_too():
    outcomes = {"A\nb": faulty(2, Plan([rewrite("A\nb", "A\nB")])), "A\nB": clean()}
    found = verdict(Plan([rewrite("a\nb", "A\nb")]), outcomes)
    assert found.fix.rewrite.sources == (EditedSource("cell", "a\nb", "A\nB", True),)


def test_an_uncovered_choice_leaves_no_fix():
    choices = [rewrite("A\nb", text, Standing.CHOICE) for text in ("A\nB", "A\nC")]
    outcomes = {"A\nb": faulty(2, Plan([], choices, "why")), "A\nB": clean(), "A\nC": clean()}
    found = verdict(Plan([rewrite("a\nb", "A\nb")]), outcomes)
    assert found.fix is None and found.question == "why"
    assert [other.rewrite.sources[0].after for other in found.others] == ["A\nB", "A\nC"]


def test_a_trial_does_not_raise_a_standing():
    plan = Plan([], [rewrite("a\nb", "A\nb", Standing.CHOICE)])
    found = verdict(plan, {"A\nb": clean()})
    assert found.fix is None and found.others[0].verification == RanClean(None)


def test_a_crash_that_the_reference_does_not_have_refutes():
    crash = Outcome([], Plan(), Results(), "TypeError: no", "b")
    plan = Plan([rewrite("a\nb", "A\nb")])
    assert verdict(plan, {"A\nb": crash}).fix is None
    assert verdict(plan, {"A\nb": crash}, crash).fix.verification == Crashed("TypeError: no")
