"""Each rule alone: on code that it fixes, and on code that it must leave."""

import pytest

from inplace_magic import check
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.plan import ask, cases, make_plan
from inplace_magic.rewrite.remedies import REMEDIES
from tests.rewrite.rule_examples import FIXES, LEAVES, SETUP
from tests.support import without_magic

RULES = {rule.__name__: rule for rules in REMEDIES.values() for rule in rules}
# These never give more than a choice, so leaving code alone means offering nothing.
ONLY_CHOICES = {
    *(
        "write_to_copy",
        "copy_alias",
        "copy_argument",
        "one_step",
        "restart_state",
        "update_in_place",
    ),
    *("clear_store", "one_backward", "compute_in_loop", "drop_cache", "new_forward"),
}


@pytest.fixture
def candidates(notebook, monkeypatch):
    diagnoses = []
    monkeypatch.setattr(
        check, "make_plan", lambda found: diagnoses.append(found) or make_plan(found)
    )

    def of(name, cell):
        notebook.setup(SETUP)
        notebook.check(cell)
        case, situation = next(cases(diagnoses[-1]))
        assert RULES[name] in REMEDIES[situation]
        return list(ask(RULES[name], case))

    return of


def test_every_rule_has_examples_of_both_kinds():
    assert RULES.keys() == FIXES.keys() == LEAVES.keys()


@pytest.mark.parametrize(("name", "index"), [(n, i) for n in FIXES for i in range(len(FIXES[n]))])
def test_it_fixes(notebook, candidates, name, index):
    cell, expected = FIXES[name][index]
    (change,) = edits.apply(candidates(name, cell)[0].edits)
    assert expected in change.after
    notebook.setup(SETUP)
    assert notebook.check(without_magic(change.after)).ok and notebook.error is None


@pytest.mark.parametrize(("name", "index"), [(n, i) for n in LEAVES for i in range(len(LEAVES[n]))])
def test_it_leaves(candidates, name, index):
    found = candidates(name, LEAVES[name][index])
    assert [each.summary for each in found if name in ONLY_CHOICES or not each.is_choice] == []


def test_a_rewrite_that_may_change_values_has_to_say_how():
    with pytest.raises(ValueError, match="must say how"):
        Candidate((), "detach it", Standing.READING)


def test_a_rewrite_that_stops_gradients_names_them_and_is_no_fix(notebook):
    notebook.setup(SETUP)
    data = notebook.check(LEAVES["detach_state"][0]).to_dict()
    assert data["fix"] is None
    (detaching,) = [each for each in data["alternatives"] if "detach" in each["summary"]]
    assert detaching["stops_gradients"] == ["G.0.weight", "G.0.bias", "G.2.weight", "G.2.bias"]


def test_a_parameter_with_another_way_into_the_loss_is_not_said_to_stop(notebook):
    notebook.setup(SETUP)
    shift = "def shifted(h):\n    w[:2].copy_(h.mean(0))\n    return h - w[:2]\n"
    data = notebook.check(shift + "shifted(G(x)).sum().backward()\ng.step()").to_dict()
    assert [each["stops_gradients"] for each in data["alternatives"]] == [[]]
