"""Each rule alone: on code that it fixes, and on code that it must leave."""

import importlib

import pytest

from inplace_magic import check
from inplace_magic.rewrite import edits, rules
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.plan import make_plan
from inplace_magic.rewrite.rules.table import RULES_BY_SITUATION
from inplace_magic.rewrite.situations import cases
from tests.rewrite.examples.catalogue import FAMILIES, RULES, section
from tests.rewrite.examples.programs import SETUP
from tests.support import without_magic

EXAMPLES = [importlib.import_module(f"tests.rewrite.examples.{family}") for family in FAMILIES]
FIXES = {name: rows for module in EXAMPLES for name, rows in module.FIXES.items()}
LEAVES = {name: rows for module in EXAMPLES for name, rows in module.LEAVES.items()}
# These never give more than a choice, so leaving code alone means offering nothing.
ONLY_CHOICES = {
    *(
        "write_to_copy",
        "copy_alias",
        "record_write",
        "copy_argument",
        "one_step",
        "restart_state",
        "update_in_place",
    ),
    *("clear_store", "one_backward", "compute_in_loop", "drop_cache", "new_forward"),
}


@pytest.fixture
def ask(notebook, monkeypatch):
    diagnoses = []
    monkeypatch.setattr(
        check, "make_plan", lambda found: diagnoses.append(found) or make_plan(found)
    )

    def answer(name, cell, setup=SETUP):
        notebook.setup(setup)
        notebook.check(cell)
        case, situation = next(cases(diagnoses[-1]))
        assert RULES[name] in RULES_BY_SITUATION[situation]
        return RULES[name].ask(case)

    return answer


def test_every_rule_has_examples_of_both_kinds():
    assert RULES.keys() == FIXES.keys() == LEAVES.keys()


@pytest.mark.parametrize("name", RULES)
def test_it_does_what_its_docstring_shows(notebook, ask, name):
    setup = section(rules, "Setup")
    before, after = (section(RULES[name].propose, heading) for heading in ("Before", "After"))
    (source,) = edits.apply(ask(name, before, setup).candidates[0].edits)
    assert without_magic(source.after).strip() == after
    notebook.setup(setup)
    assert notebook.check(after).ok and notebook.error is None


@pytest.mark.parametrize(("name", "index"), [(n, i) for n in FIXES for i in range(len(FIXES[n]))])
def test_it_fixes(notebook, ask, name, index):
    cell, expected = FIXES[name][index]
    (source,) = edits.apply(ask(name, cell).candidates[0].edits)
    assert expected in source.after
    notebook.setup(SETUP)
    assert notebook.check(without_magic(source.after)).ok and notebook.error is None


@pytest.mark.parametrize("name", RULES)
def test_a_cell_needs_no_final_newline(ask, name):
    def rewrites(cell, setup):
        candidates = ask(name, cell, setup).candidates
        return [edits.apply(each.edits)[0].after.rstrip("\n") for each in candidates]

    documented = section(RULES[name].propose, "Before"), section(rules, "Setup")
    for cell, setup in [documented, *((cell, SETUP) for cell, _ in FIXES[name])]:
        commented = cell.rstrip("\n") + "  # the end"
        assert rewrites(commented, setup) == rewrites(commented + "\n", setup)


@pytest.mark.parametrize(("name", "index"), [(n, i) for n in LEAVES for i in range(len(LEAVES[n]))])
def test_it_leaves_and_says_why(ask, name, index):
    cell, reason, line = LEAVES[name][index]
    answer = ask(name, cell)
    assert reason
    if answer.candidates:  # then it offers only choices, and their condition is the reason
        assert name not in ONLY_CHOICES and all(each.is_choice for each in answer.candidates)
        assert reason in answer.candidates[0].when
    else:
        assert reason in answer.declined.reason
        assert (answer.declined.place and answer.declined.place.code) == line


def test_a_rewrite_that_may_change_values_has_to_say_how():
    with pytest.raises(ValueError, match="must say how"):
        Candidate((), "detach it", Standing.READING)


def test_a_rewrite_that_stops_gradients_names_them_and_is_no_fix(notebook):
    notebook.setup(SETUP)
    data = notebook.check(LEAVES["detach_state"][0][0]).to_dict()
    assert data["fix"] is None
    (detaching,) = [each for each in data["alternatives"] if "detach" in each["summary"]]
    assert detaching["stops_gradients"] == ["G.0.weight", "G.0.bias", "G.2.weight", "G.2.bias"]


def test_a_parameter_with_another_way_into_the_loss_is_not_said_to_stop(notebook):
    notebook.setup(SETUP)
    shift = "def shifted(h):\n    w[:2].copy_(h.mean(0))\n    return h - w[:2]\n"
    data = notebook.check(shift + "shifted(G(x)).sum().backward()\ng.step()").to_dict()
    assert [each["stops_gradients"] for each in data["alternatives"]] == [[]]
