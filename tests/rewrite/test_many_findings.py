"""Plans for several findings: partial fixes, choices for one finding, and what is held back."""

import pytest

from inplace_magic.report import EditedSource, Place
from inplace_magic.rewrite.advice import EXPECTED
from inplace_magic.rewrite.rules.table import RULES_BY_SITUATION
from inplace_magic.rewrite.symptoms import Symptom, persisting

SETUP = """
import contextlib
w, scale, shift = (torch.ones(3, requires_grad=True) for _ in range(3))
opt = torch.optim.SGD([w, scale, shift], 0.1)
"""
FIXABLE = "y = w.exp()\ny.data += 1\ny.sum().backward()\n"


def computed_once(name, source):
    return (
        f"{name} = {source}.exp()\n"
        "with contextlib.suppress(RuntimeError):\n"
        "    for _ in range(2):\n"
        "        opt.zero_grad()\n"
        f"        ({name} * w).sum().backward()\n"
        "        opt.step()\n"
    )


@pytest.mark.parametrize("flags", ["", "--verify"])
def test_what_can_be_fixed_is_and_the_rest_is_named(notebook, flags):
    notebook.setup(SETUP)
    report = notebook.check(FIXABLE + "torch.ones(3, requires_grad=True).resize_(4)\n", flags)
    partial = report.to_dict()["partial_fix"]
    assert report.fix is None and partial["verified"] is None
    assert [report.findings[index].kind for index in partial["mends"]] == ["silent-write"]
    assert "The partial fix leaves the fault at line 5." in report.advice
    again = notebook.check_as_typed(partial["sources"][0]["after"])
    assert [finding.kind for finding in again.findings] == ["resize-write"]


def test_choices_are_those_of_one_finding_and_include_the_other_fixes(notebook):
    notebook.setup(SETUP)
    cell = FIXABLE + computed_once("gain", "scale") + computed_once("bias", "shift")
    report = notebook.check(cell)
    assert report.fix is None and report.partial_fix.mends == [0] and "`gain`" in report.question
    assert len(report.alternatives) >= 2
    assert "After a choice, check again for the fault at line 15." in report.advice
    for choice in report.alternatives:
        notebook.setup(SETUP)
        again = notebook.check_as_typed(choice.sources[0].after)
        assert len(again.findings) == 1 and "`bias`" in again.question


def test_a_line_says_why_the_usual_rewrite_is_not_the_fix(notebook):
    notebook.setup(SETUP)
    report = notebook.check("y = w.exp()\nalias = y\ny += 1\nalias.sum().backward()")
    (line,) = report.advice
    assert ".clone()" in report.fix.sources[0].after
    assert line.startswith("The usual rewrite") and "this line" not in line


def test_the_usual_rewrite_needs_no_excuse(notebook):
    notebook.setup(SETUP)
    assert notebook.check("y = w.exp()\ny[0] = 0\ny.sum().backward()").advice == []


def test_each_expected_rule_is_asked_in_its_situation():
    for situation, names in EXPECTED.items():
        assert set(names) <= {rule.name for rule in RULES_BY_SITUATION[situation]}


def stale(write, backward):
    return Symptom("saved-modified", (Place("f", write, ""),), (), (Place("f", backward, ""),))


@pytest.mark.parametrize(
    ("after", "found", "persists"),
    [
        ("step()\na.backward(inputs=p)\nb.backward()", stale(1, 2), True),
        ("step()\na.backward(inputs=p)\nb.backward()", stale(1, 3), False),
        ("new()\nstep()\na.backward()\nb.backward()", stale(2, 3), True),
        ("step()\nb.backward()\na.backward(inputs=p)", stale(1, 3), True),
        ("step()\nb.backward()\na.backward(inputs=p)", stale(1, 2), False),
    ],
)
def test_a_fault_persists_only_at_the_same_backward(after, found, persists):
    source = EditedSource("f", "step()\na.backward()\nb.backward()", after, is_cell=False)
    assert bool(persisting([stale(1, 2)], [source], [found])) is persists


def test_all_of_many_findings_are_fixed(notebook):
    notebook.setup(SETUP)
    cell = "".join(f"h{n} = w.exp()\nh{n} += 1\nloss = loss + h{n}.sum()\n" for n in range(12))
    report = notebook.check(f"loss = 0\n{cell}loss.backward()")
    assert len(report.findings) == 12 and "+=" not in report.fix.sources[0].after


def test_verifying_mends_and_compares_faults_that_the_first_run_did_not_reach(notebook):
    notebook.setup(SETUP)
    cell = "y = w.exp()\ny += 1\ny.sum().backward()\nz = w.tanh()\nz *= 2\nz.sum().backward()"
    report = notebook.check(cell, "--verify")
    assert report.fix.verified and "z = z * 2" in report.fix.sources[0].after
    assert notebook.check(cell, "--verify --keep-going").fix.verified


def test_a_run_that_kept_going_is_rolled_back(notebook):
    notebook.setup(SETUP)
    cell = "y = w.exp()\ny += 1\ny.sum().backward()\nopt.step()"
    assert notebook.check(cell, "--rollback --keep-going").has_error and notebook.error is None
    assert notebook["w.tolist(), w.grad"] == ([1, 1, 1], None)


@pytest.mark.parametrize(
    ("net", "warns"), [("torch.nn.Linear(3, 1)", False), ("net.train()", True)]
)
def test_gradients_of_a_model_that_the_cell_builds_cannot_count_twice(notebook, net, warns):
    notebook.setup("net = torch.nn.Linear(3, 1)")
    first = f"net = {net}\nnet(torch.ones(3)).backward()\n"
    report = notebook.check(first + "y = net.weight.exp()\ny += 1\ny.sum().backward()")
    assert ("count twice" in report.aftermath[0]) is warns
