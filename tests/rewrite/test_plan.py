"""Which family of fix is chosen, and when none is."""

from dataclasses import replace

import pytest

from inplace_magic import last_report
from inplace_magic.rewrite.rules.table import RULES_BY_SITUATION
from inplace_magic.rewrite.situations import Situation
from tests.support import rewritten

SETUP = "w = torch.linspace(1, 2, 6).requires_grad_()\nlayer = nn.Linear(2, 2)\n"
CHOICES = {
    "an alias needs the write": (
        "y = w.exp()\nalias = y\ny += 1\nalias.sum().backward()",
        "y = w.exp().clone()",
    ),
    "a distribution holds it": (
        "y = w.exp()\nd = torch.distributions.Normal(y, 1)\ny += 1\nd.mean.sum().backward()",
        "y = w.exp().clone()",
    ),
    "a dtype would change": (
        "y = w.exp()\ny += torch.ones(6).double()\ny.sum().backward()",
        "y = w.exp().clone()",
    ),
    "a global inside a function": (
        "y = w.exp()\ndef f():\n    y.add_(1)\nf()\ny.sum().backward()",
        "y = w.exp().clone()",
    ),
    "a hook that returns nothing": (
        "def hook(module, args, out):\n    out *= 2\n"
        "act = nn.Tanh()\nact.register_forward_hook(hook)\ny = w * 1\ny = y + act(y)\n"
        "y.sum().backward()",
        "saved_tensors_hooks(torch.clone, lambda t: t):\n    y = y + act(y)",
    ),
    "the saving line also runs backward": (
        "def hook(module, args, out):\n    out *= 2\n"
        "act = nn.Tanh()\nact.register_forward_hook(hook)\nact(w).sum().backward()",
        "lambda t: t):\n    act(w).sum().backward()",
    ),
    "installed code runs the forward and the backward": (
        "def hook(module, args, out):\n    out *= 2\n"
        "act = nn.Tanh()\nact.register_forward_hook(hook)\n"
        "torch.autograd.functional.vjp(act, w, w)",
        None,
    ),
    "the later term of a sum also needs the spoiled graph": (
        "h = layer(w[:2]).sum()\na = h * 2\nb = w.sum()\nlayer.weight.data.mul_(2)\n"
        "c = layer(w[:2]).sum()\n(a * c + b).backward()",
        "lambda t: t):\n    h = layer(w[:2]).sum()",
    ),
    "an in-place operator saves its result": (
        "y = w * 1\ny.exp_()\ny[0] = 0\ny.sum().backward()",
        "y.exp_()\ny = y.clone()\ny[0] = 0",
    ),
    "an alias needs what follows an in-place operator": (
        "y = w * 1\nalias = y\ny.exp_()\ny[0] = 0\nalias.sum().backward()",
        "y.copy_(y.clone().exp_())",
    ),
    "an update through a temporary": (
        "w.exp().sum().backward()\nmoved = w - w.grad\nw.copy_(moved.clamp(0, 1))",
        "with torch.no_grad():\n    w.copy_(moved.clamp(0, 1))",
    ),
    "a step that is trained through": (
        "w -= torch.autograd.grad(w.exp().sum(), w, create_graph=True)[0]\nw.sum().backward()",
        "w = w - torch.autograd.grad",
    ),
    "a step by a named gradient that is trained through": (
        "(slope,) = torch.autograd.grad(w.exp().sum(), w, create_graph=True)\nw -= slope",
        "w = w - slope",
    ),
    "a function that expands several tensors": (
        "a, b = torch.broadcast_tensors(torch.ones(1), w * 1)\na += w",
        "[part.clone() for part in torch.broadcast_tensors(torch.ones(1), w * 1)]",
    ),
    "a detached alias": (
        "y = w.exp()\nloss = y.sum()\nshown = y.detach()\nshown -= 1\nloss.backward()",
        "y = w.exp().clone()",
    ),
    "a numpy alias": (
        "y = w.exp()\nloss = y.sum()\nshown = y.detach().numpy()\nshown -= 1\nloss.backward()",
        "y = w.exp().clone()",
    ),
    "initialisation": ("layer.weight[0] = 0", "with torch.no_grad():\n    layer.weight[0] = 0"),
    "a forward write to a leaf": (
        "x = torch.zeros(6, requires_grad=True)\nx += w * 2\nx.sum().backward()",
        "x = torch.zeros(6)\nx += w * 2",
    ),
    "a leaf whose gradient is read": ("w *= 2\nw.sum().backward()\nw.grad", None),
    "chunk": ("y = w * 1\na, b = y.chunk(2)\na += 1\ny.sum().backward()", "y.tensor_split(2)"),
    "split": (
        "y = w * 1\na, b = y.split([2, 4])\na += 1\ny.sum().backward()",
        "a, b = y[:2], y[2:]",
    ),
    "split by size": (
        "y = w * 1\nfor part in y.split(4):\n    part += 1\ny.sum().backward()",
        "[y[index:index + 4] for index in range(0, y.size(0), 4)]",
    ),
    "unbind": (
        "y = w.view(3, 2) * 1\na, b = y.unbind(-1)\na += 1\ny.sum().backward()",
        "a, b = y[..., 0], y[..., 1]",
    ),
    "iteration": (
        "y = w.view(3, 2) * 1\nfor row in y:\n    row += 1\ny.sum().backward()",
        "for index in range(len(y)):\n    row = y[index]\n    row += 1",
    ),
    "parts of a temporary": (
        "a, b = (w * 1).chunk(2)\na += 1\nb *= 2\n(a + b).sum().backward()",
        "a = a + 1\nb = b * 2",
    ),
    "two losses, no update": (
        "y = w.exp()\ny.sum().backward()\ny.mean().backward()",
        "y.sum().backward(retain_graph=True)",
    ),
    "an operand that starts as a number": (
        "b = torch.ones(6)\nloss = 0\nfor factor in (2, b):\n    loss = loss + (w * factor).sum()\n"
        "b[0] = 3\nloss.backward()",
        "loss.backward()\nb[0] = 3",
    ),
    "a step before backward": (
        "opt = torch.optim.SGD([w], lr=0.1)\nfor _ in range(2):\n    loss = (w * w).sum()\n"
        "    opt.step()\n    loss.backward()",
        "    loss.backward()\n    opt.step()",
    ),
}


@pytest.mark.parametrize("name", CHOICES)
def test_choice(notebook, name):
    cell, expected = CHOICES[name]
    notebook.run(SETUP)
    report = notebook.check(cell)
    assert not report.ok
    if expected is None:
        assert report.fix is None and (report.advice or report.alternatives)
        return
    assert expected in rewritten(report)
    notebook.run(SETUP)
    assert notebook.check(rewritten(report)).ok and notebook.error is None


def test_two_valid_fixes_with_other_numbers_are_both_shown(notebook):
    report = notebook.check("""
        G, D = nn.Linear(2, 2), nn.Linear(2, 1)
        opt_g, opt_d = (torch.optim.SGD(net.parameters(), lr=0.1) for net in (G, D))
        score = D(G(torch.ones(2)))
        score.backward(retain_graph=True)
        opt_d.step()
        opt_g.zero_grad()
        (-score).backward()
        opt_g.step()
    """)
    assert "(-score).backward(inputs=list(G.parameters()))\nopt_d.step()" in rewritten(report)
    (other,) = report.alternatives
    assert "opt_d.step()\nscore = D(G(torch.ones(2)))" in other.sources[0].after
    assert (report.fix.keeps_values, other.keeps_values) == (True, False)
    assert "updated weights" in other.effect


IN_PLACE_SUM = "w = torch.ones(3, requires_grad=True)\ny = w.exp()\ny += 1\ny.sum().backward()"


def break_rule(monkeypatch, name):
    def broken(case):
        raise KeyError("planted")

    row = RULES_BY_SITUATION[Situation.OVERWRITTEN]
    row = tuple(replace(rule, propose=broken) if rule.name == name else rule for rule in row)
    monkeypatch.setitem(RULES_BY_SITUATION, Situation.OVERWRITTEN, row)


def report_despite_errors(notebook, cell):
    notebook.run(f"%%autograd_check\n{cell}", may_fail=True)
    return last_report()


def test_an_error_in_one_rule_costs_only_its_own_rewrite(notebook, monkeypatch):
    break_rule(monkeypatch, "out_of_place")
    report = report_despite_errors(notebook, IN_PLACE_SUM)
    assert "y = w.exp().clone()" in report.fix.sources[0].after
    assert report.complete and "incomplete" not in str(report)
    (notice,) = report.blind_spots
    assert "compute a new tensor" in notice and "KeyError: 'planted'" in notice
    assert "planted" in report.to_dict()["declined"][0]["reason"]


@pytest.mark.parametrize("name", ["copy_alias", "copy_argument"])
def test_an_error_in_a_rule_that_could_demote_the_fix_makes_it_a_choice(
    notebook, monkeypatch, name
):
    break_rule(monkeypatch, name)
    report = report_despite_errors(notebook, IN_PLACE_SUM)
    first = report.alternatives[0]
    assert report.fix is None and "y = y + 1" in first.sources[0].after
    assert first.when and not first.keeps_values and "internal error" in first.effect


def test_an_error_outside_the_rules_leaves_the_findings_complete(notebook, monkeypatch):
    monkeypatch.setattr("inplace_magic.check.make_plan", lambda diagnosis: {}["planted"])
    report = report_despite_errors(notebook, IN_PLACE_SUM)
    assert report.complete and report.fix is None and len(report.findings) == 1
    assert "No rewrite was worked out" in str(report) and "planted" in str(report)


def test_the_json_says_why_a_rewrite_was_declined_and_where(notebook):
    cell = "w, b = torch.ones(3, requires_grad=True), torch.ones(3)\ny = w * b\nb += 1\n"
    report = notebook.check(cell + "loss = (y + b).sum()\nloss.backward()")
    declined = {each["rewrite"]: each for each in report.to_dict()["declined"]}
    moving = declined["make the write after backward"]
    assert moving["reason"] and moving["place"]["line"] == 5
    assert moving["place"]["code"] == "loss = (y + b).sum()"
