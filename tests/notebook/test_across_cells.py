"""A fault whose lines stand in several cells leads to one checked cell, and then to its fix."""

import pytest
import torch

from inplace_magic import last_report
from inplace_magic.torch_compat.versions import READS_SLOTS
from tests.notebook.training import DATA, OPTIMIZER, TRAIN, run_all

W = "w = torch.ones(3, requires_grad=True)"
BACKWARD = "h.sum().backward()"
SLOPE = 1 - torch.tanh(torch.tensor(1.0)).item() ** 2
needs_light = pytest.mark.skipif(not READS_SLOTS, reason="the light check needs torch 2.11")

WRITES = {
    "an item": ["h[0] = 0"],
    "a view": ["first = h[:1]", "print(h)", "first.zero_()"],
    "a helper": ["def mask(t):\n    t[0] = 0\n    return 1", "count = mask(h)"],
    "a name used again": ["h[0] = 0", "h = h * 1"],
    "a result beside it": ["kept = []", "h[0] = 0; kept.append(h.sum().item())"],
}


def checked_together(notebook, fix):
    cell, printed = fix()
    return notebook.check_as_typed(cell), printed


@pytest.mark.parametrize("cells", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", ["off", pytest.param("on --light", marks=needs_light)])
def test_two_runs_of_the_magic_give_the_right_gradient(notebook, fix, capsys, cells, mode):
    run_all(notebook, f"%autograd_check {mode}", W, "h = torch.tanh(w)", *cells)
    weight = notebook["w"]
    notebook.run(BACKWARD, may_fail=True)
    assert "builds on In[4]" in " ".join("".join(capsys.readouterr()).split())
    report, _ = checked_together(notebook, fix)
    assert report.findings[0].writes and report.findings[0].saves
    run_all(notebook, fix()[0], "%autograd_check off")
    assert weight.grad.tolist() == pytest.approx([0, SLOPE, SLOPE])
    assert len(notebook.shell.user_ns.get("kept", [0])) == 1


@needs_light
def test_running_the_cell_again_under_the_check_keeps_the_writer(notebook, fix):
    run_all(notebook, "%autograd_check --light on", W, "h = torch.tanh(w)", "h[0] = 0")
    notebook.run(BACKWARD, may_fail=True)
    report = notebook.check(BACKWARD)
    notebook.run("%autograd_check off  # done")
    assert report.fix is None and "`h[0] = 0`" in report.advice[0]
    assert checked_together(notebook, fix)[0].fix


@needs_light
def test_a_full_check_blames_a_write_that_only_a_light_check_saw(notebook):
    run_all(notebook, "%autograd_check on --light", W, "z = w * 2\nh = z.sin()", "z.mul_(3)")
    (finding,) = notebook.check(BACKWARD).findings
    notebook.run("%autograd_check off")
    assert [place.code for place in finding.writes] == ["z.mul_(3)"]


def test_a_graph_from_an_unchecked_cell_gets_its_line_before_any_fix(notebook, fix):
    run_all(notebook, W, "opt = torch.optim.SGD([w], lr=0.1)", "e = w.exp()")
    loop = "for _ in range(3):\n    opt.zero_grad()\n    (e * w).sum().backward()\n    opt.step()"
    report = notebook.check(loop)
    assert not report.fix and "builds on In[4]" in report.advice[0]
    report, _ = checked_together(notebook, fix)
    assert report.findings[0].saves[0].code == "e = w.exp()" and report.alternatives


def test_an_unchecked_graph_that_nothing_trains_is_detached_at_once(notebook, fix):
    run_all(notebook, DATA, W, "opt = torch.optim.SGD([w], lr=0.1)", "e = nn.Linear(2, 3)(x)")
    loop = "for _ in range(3):\n    opt.zero_grad()\n    (e * w).sum().backward()\n    opt.step()"
    assert "detach `e`" in notebook.check(loop).fix.summary
    assert notebook.check_as_typed(fix()[0]).ok and notebook.error is None


def test_an_earlier_backward_is_repeated_and_counts_once(notebook, fix):
    run_all(notebook, W, "h = w.tanh()", BACKWARD)
    notebook.run("(2 * h).sum().backward()", may_fail=True)
    assert checked_together(notebook, fix)[0].findings[0].kind == "graph-reused"
    notebook.run(fix()[0])
    assert notebook["w.grad[0].item()"] == pytest.approx(3 * SLOPE)


def test_a_step_is_named_and_not_repeated(notebook, fix):
    model = "model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))"
    step = "h.mean().backward(retain_graph=True); opt.step()"
    run_all(notebook, DATA, model, OPTIMIZER, "h = model(x)", step)
    notebook.run(BACKWARD, may_fail=True)
    weights = notebook["model[1].weight.tolist()"]
    cell, printed = fix()
    notebook.run(cell)
    assert notebook["model[1].weight.tolist()"] == weights and "In[6], line 1 trains" in printed
    assert notebook.check_as_typed(cell.replace("# opt.step", "opt.step")).has_error


@pytest.mark.parametrize(("data", "is_in_use"), [(DATA, True), ("x = torch.ones(4, 2)", False)])
def test_data_is_not_changed_twice(notebook, fix, data, is_in_use):
    run_all(notebook, data, "model = nn.Linear(2, 1)", "h = model(x)", "x /= 2")
    notebook.run(BACKWARD, may_fail=True)
    values = notebook["x.tolist()"]
    report, printed = checked_together(notebook, fix)
    assert notebook["x.tolist()"] == values and report.ok is is_in_use
    assert ("In[5], line 1 changes `x`" in printed) is is_in_use


def test_lists_that_a_rollout_fills_stay_as_long_as_each_other(notebook, fix):
    rollout = "for t in range(3):\n    p = w.exp(); outs.append(p); p[0] = 0; paid.append(1.0)"
    run_all(notebook, W, "outs = []\npaid = []", rollout, "h = torch.stack(outs)")
    notebook.run(BACKWARD, may_fail=True)
    assert checked_together(notebook, fix)[0].has_error
    assert notebook["len(outs), len(paid)"] == (3, 3)


CARRYING = """class Net(nn.Linear):
    kept = None
    def forward(self, x):
        %s
        return super().forward(x) * self.kept
model = Net(2, 1)"""


def test_state_that_the_failed_run_spent_is_detached_for_the_check(notebook, fix):
    state = "self.kept = (self.bias + (0 if self.kept is None else self.kept)).tanh()"
    run_all(notebook, DATA, CARRYING % state, OPTIMIZER)
    notebook.run(TRAIN, may_fail=True)
    assert checked_together(notebook, fix)[0].findings[0].saves


def test_what_was_computed_once_is_not_detached_unasked(notebook, fix):
    run_all(notebook, DATA, CARRYING % "pass", "model.kept = model.bias.exp()", OPTIMIZER)
    notebook.run(TRAIN, may_fail=True)
    assert "detach" not in fix()[0]
    assert "`model.kept` was computed before the check" in notebook.check(TRAIN).next_step


def test_under_the_full_check_the_fix_comes_at_once(notebook, fix):
    run_all(notebook, "%autograd_check on", W, "h = torch.tanh(w)", "h[0] = 0")
    notebook.run(BACKWARD, may_fail=True)
    assert last_report().fix
    run_all(notebook, fix()[0], "%autograd_check off")
    assert notebook["w.grad.tolist()"] == pytest.approx([0, SLOPE, SLOPE])
