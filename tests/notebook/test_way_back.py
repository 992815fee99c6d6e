"""From an error to training again, with no step that the screen does not name."""

import os
import re
import subprocess

import pytest
from IPython.core.error import UsageError

from inplace_magic import last_report
from inplace_magic.torch_compat.versions import READS_SLOTS
from tests.notebook.training import DATA, NET, OPTIMIZER, TRAIN, assert_trains, run_all

FAULT = "h = torch.tanh(w)\nh[0] = 0\nh.sum().backward()"
W = "w = torch.ones(3, requires_grad=True)"
FIT = """saves = []
def fit(model, opt):
    model.last.bias.sum().backward()
    opt.step()
    saves.append(1)"""


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        (FAULT, "`h` was changed in place"),
        ("def f():\n    g = w.exp()\n    g += 1\n    g.sum().backward()\nf()", "`g` was changed"),
        ("w.exp().add_(1).sum().backward()", "the result of exp (3) was changed"),
        ("w[0] += 1", "in-place write to `w`"),
        ("h = w.exp().sum()\nh.backward()\nh.backward()", "an earlier one has freed"),
    ],
)
def test_an_unchecked_cell_gets_a_note(notebook, capsys, cell, words):
    notebook.run(W)
    notebook.run(cell, may_fail=True)
    note = capsys.readouterr().err
    assert words in note and "%%autograd_check" in note and note.count("\n") == 2


@pytest.mark.parametrize("cell", ["w + torch.ones(2)", "1 / 0", "%%autograd_check\n" + FAULT])
def test_other_errors_and_checked_cells_get_none(notebook, capsys, cell):
    notebook.run(W)
    notebook.run(cell, may_fail=True)
    assert notebook.error and capsys.readouterr().err == ""


def test_one_cell_gives_the_model_its_new_class_and_keeps_all_its_state(notebook, fix):
    adam = OPTIMIZER.replace("SGD", "Adam")
    run_all(notebook, NET, DATA, "model = Net()\nprint(model)", adam, FIT, "results = {}")
    run_all(notebook, "fit(model, opt)", "results['first'] = 1")
    notebook.run(TRAIN, may_fail=True)
    assert "%autograd_fix" in str(notebook.check(TRAIN))
    model, opt = notebook["model"], notebook["opt"]
    cell, printed = fix()
    assert "start over" not in printed and "In[2] still holds the old text" in printed
    assert cell.count("class Net") == 1 and "fit(" not in cell and "randn" not in cell
    notebook.run(cell)
    assert_trains(notebook)
    assert notebook["model"] is model and notebook["opt"] is opt and notebook["type(model) is Net"]
    assert notebook["opt.state[model.last.bias]['step']"] == 21 and notebook["results"]
    assert notebook["saves"] == [1]


def test_apply_keeps_the_weights(notebook, fix):
    run_all(notebook, NET, DATA, "model = Net()", OPTIMIZER)
    notebook.check(TRAIN)
    weight = notebook["model.first.weight"]
    cell, printed = fix("--apply")
    assert cell is None and "`Net.forward`" in printed and "still holds the old text" in printed
    report = notebook.check(TRAIN)
    assert_trains(notebook)
    assert notebook["model.first.weight"] is weight
    assert "h = h + 1" in [line.code for line in report.lines]


BUILD = "def build():\n    return nn.Sequential(nn.Linear(2, 1), *LAYERS)"
LAYERS = "(nn.Tanh(), nn.ELU(inplace=True))"
MANY = "(m for _ in range(5) for m in (nn.Tanh(), nn.ELU(inplace=True)))"


@pytest.mark.parametrize("flag", ["", "--apply"])
@pytest.mark.parametrize("layers", [LAYERS, MANY])
def test_a_layer_that_was_built_in_place_is_switched_and_not_rebuilt(notebook, fix, flag, layers):
    run_all(notebook, BUILD.replace("LAYERS", layers), DATA, "model = build()", OPTIMIZER)
    notebook.check(TRAIN)
    model = notebook["model"]
    cell, printed = fix(flag)
    assert ("model[2].inplace = False" in printed) is (layers == LAYERS)
    notebook.run(cell or TRAIN)
    assert notebook["model"] is model and not model[2].inplace


def test_a_function_that_is_only_called_needs_nothing_else_again(notebook, fix):
    predict = "def predict():\n    h = model(x).exp()\n    h -= 1\n    return h"
    run_all(notebook, DATA, predict, "model = nn.Linear(2, 1)", "first = predict()", OPTIMIZER)
    notebook.check(TRAIN.replace("model(x)", "predict()"))
    cell, _ = fix()
    assert "def predict" in cell and "model =" not in cell and "first =" not in cell


@pytest.mark.parametrize("failed_before", [None, "", "%%autograd_check\n"])
def test_state_that_the_failed_run_spoiled_starts_over(notebook, fix, failed_before):
    run_all(notebook, DATA, "model = nn.RNNCell(2, 1)\n" + OPTIMIZER, "h = torch.zeros(16, 1)")
    train = TRAIN.replace(
        "loss = F.mse_loss(model(x), y)", "h = model(x, h)\n    loss = F.mse_loss(h, y.tanh())"
    )
    if failed_before is not None:
        notebook.run(failed_before + train, may_fail=True)
    notebook.check(train)
    cell, _ = fix()
    assert "h = torch.zeros(16, 1)" in cell and "RNNCell" not in cell
    if failed_before == "":  # that run built the graph unchecked, so this cell is to check it
        assert notebook.check_as_typed(cell).fix
        cell, _ = fix()
    notebook.run(cell)
    assert_trains(notebook)


def test_state_inside_a_model_is_detached_and_the_model_kept(notebook, fix):
    stream = """class Stream(nn.RNNCell):
    state = None
    def forward(self, x):
        self.state = super().forward(x, self.state)
        return 3 * self.state"""
    run_all(notebook, DATA, stream, "model = Stream(2, 1)", OPTIMIZER)
    notebook.check(TRAIN)
    cell, _ = fix()
    assert "Stream(2" not in cell
    notebook.run(cell)
    assert_trains(notebook)


def test_half_accumulated_gradients_are_cleared_first(notebook, fix):
    notebook.run(W)
    notebook.check("w.sum().backward()\n" + FAULT)
    cell, _ = fix()
    assert notebook["w.grad"] is not None
    notebook.run(cell)
    assert notebook["w.grad[0].item()"] == 1


def test_a_cell_that_zeroes_its_gradients_is_left_alone(notebook, fix):
    run_all(notebook, W, "opt = torch.optim.SGD([w], lr=1)")
    notebook.check("opt.zero_grad()\nw.sum().backward()\n" + FAULT)
    assert fix()[0].startswith("%%autograd_check\nopt.zero_grad()")


def test_hooks_that_failed_runs_left_are_named_and_removed(notebook, fix):
    run_all(notebook, W, "act = nn.Identity()")
    cell = "def double(module, args, out):\n    return out * 2\n"
    cell += "handle = act.register_forward_hook(double)\n" + FAULT.replace("(w)", "(act(w))")
    notebook.run(cell + "\nhandle.remove()", may_fail=True)
    report = notebook.check(cell + "\nhandle.remove()")
    assert "The hook `double` is still registered on `act`" in " ".join(report.aftermath)
    notebook.run(fix()[0])
    assert notebook["len(act._forward_hooks)"] == 0
    torch_tanh = notebook["torch.tanh(torch.tensor(2.0))"]
    assert notebook["h[1]"] == torch_tanh


def test_a_mended_class_with_an_old_instance_gets_no_second_fix(notebook):
    run_all(notebook, NET, DATA, "model = Net()", OPTIMIZER, NET.replace("h += 1", "h = h + 1"))
    report = notebook.check(TRAIN)
    assert report.fix is None and not report.alternatives
    assert "`model` still uses the old `Net`" in report.advice[0]
    assert "In[4] and In[5]" in report.advice[0]
    model = notebook["model"]
    run_all(notebook, re.search("`(%autograd_fix .*?)`", report.advice[0])[1])
    notebook.check(TRAIN)
    assert_trains(notebook)
    assert notebook["model"] is model


def test_a_choice_is_taken_by_its_number(notebook, fix):
    run_all(notebook, W, "opt = torch.optim.SGD([w], lr=0.1)")
    loop = "for _ in range(2):\n    opt.zero_grad()\n    (e * w).sum().backward()\n    opt.step()"
    report = notebook.check("e = w.exp()\n" + loop)
    for number, choice in enumerate(report.alternatives, 1):
        assert fix(str(number))[0] == choice.sources[0].after.rstrip()
    for arguments, words in [("", "left a choice"), ("9", "no choice 9"), ("--go", "--go")]:
        with pytest.raises(UsageError, match=words):
            fix(arguments)


def test_under_on_the_fix_outlasts_other_cells_and_a_warning_is_one_line(notebook, fix, capsys):
    run_all(notebook, W, "%autograd_check on")
    notebook.run(FAULT, may_fail=True)
    capsys.readouterr()
    run_all(notebook, "kept = w.exp()", "kept += 1", "z = w * 2")
    assert capsys.readouterr().out.count("\n") == 1
    assert "torch.tanh(w).clone()" in fix()[0]
    notebook.run("%autograd_check off")


@pytest.mark.parametrize("watching", [False, True])
@pytest.mark.parametrize(
    "head",
    [
        "#@title Train\n\n{}",
        "%%time\n{}",
        "{}%%time\n",
        "%%capture\n{}",
        "{}%%capture\n",
        "{}from __future__ import annotations\n",
        "{}# paste a patch\n",
    ],
)
def test_lines_are_the_editors_among_the_neighbours(notebook, head, watching):
    run_all(notebook, W, "%autograd_check on" if watching else "pass")
    cell = head.format("" if watching else "%%autograd_check --verify\n") + FAULT
    notebook.run(cell, may_fail=True)
    report = last_report()
    notebook.run("%autograd_check off")
    write = report.findings[0].writes[0]
    assert (write.file, write.line) == ("In[4]", cell.splitlines().index("h[0] = 0") + 1)
    assert report.fix.sources[0].after == cell.replace("(w)", "(w).clone()")
    assert watching or report.fix.verified


def test_a_function_from_an_earlier_timed_cell(notebook):
    run_all(notebook, W, "%%time\ndef grow(t):\n    return t.exp()")
    report = notebook.check("%%time\nh = grow(w)\nh[0] = 0\nh.sum().backward()")
    save = report.findings[0].saves[0]
    assert (save.file, save.line, save.code) == ("In[3]", 3, "return t.exp()")


def test_cells_under_other_file_names(notebook):
    notebook.shell.compile.get_code_name = lambda raw, code, number: f"/tmp/command-77-{number}"
    notebook.run(W)
    report = notebook.check(FAULT, "--verify")
    assert report.findings[0].writes[0].file == "In[3]" and report.fix.verified


def test_a_blank_cell_inside_does_not_end_the_check(notebook):
    notebook.run(W)
    assert not notebook.check("get_ipython().run_cell('')\n" + FAULT).ok


MODULE = "def net(w):\n    h = w.tanh()  # saved\n    h[0] = 0\n    return h\n"


@pytest.fixture
def module(notebook, tmp_path, monkeypatch):
    name = tmp_path.name
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / f"{name}.py"
    path.write_text(MODULE)
    return path


def test_a_file_edited_since_its_import_is_not_quoted(notebook, module):
    run_all(notebook, W, f"from {module.stem} import net")
    module.write_text(
        "def other(w):\n    g = w.relu()\n    g[1] = 2\n" + MODULE.replace("()", "().clone()")
    )
    report = notebook.check("net(w).sum().backward()")
    assert report.fix is None and "has changed since it was imported" in report.advice[0]
    assert "g[1]" not in str(report)


def test_autoreload_keeps_the_files_line_numbers(notebook, module):
    pytest.importorskip("IPython.extensions.autoreload")  # IPython 7's needs Python 3.11
    run_all(notebook, W, "%load_ext autoreload\n%autoreload 2", f"from {module.stem} import net")
    notebook.run("pass")
    module.write_text("\n\n" + MODULE.replace("tanh", "sigmoid"))
    os.utime(module, (module.stat().st_mtime + 5,) * 2)
    report = notebook.check("net(w).sum().backward()")
    notebook.run("%autoreload 0")
    assert (report.findings[0].writes[0].line, report.findings[0].writes[0].code) == (5, "h[0] = 0")
    assert "h = w.sigmoid().clone()  # saved" in report.fix.sources[0].after


def test_a_file_outside_the_folder_gets_a_diff_or_is_changed_live(notebook, module, fix):
    subprocess.run(["git", "init", "-q", module.parent], check=True)
    run_all(notebook, W, f"from {module.stem} import net")
    notebook.check("net(w).sum().backward()")
    subprocess.run(["git", "apply", "--check"], input=fix()[1].encode(), cwd="..", check=True)
    assert "`net`" in fix("--apply")[1] and module.read_text() == MODULE
    assert notebook.check("net(w).sum().backward()").ok


def test_it_says_why_there_is_nothing_to_insert(notebook, fix, monkeypatch):
    monkeypatch.setattr("inplace_magic.notebook.execution.last_report", lambda: None)
    run_all(notebook, "%autograd_check on", W)
    with pytest.raises(UsageError, match="No cell has had a finding"):
        fix()
    notebook.run("%autograd_check off")


@pytest.mark.skipif(not READS_SLOTS, reason="the light check needs torch 2.11")
def test_a_light_finding_leads_to_the_full_check(notebook, fix):
    notebook.run(W)
    assert "`%autograd_fix`" in notebook.check(FAULT, "--light").advice[0]
    assert fix()[0] == "%%autograd_check\n" + FAULT


@pytest.mark.parametrize(
    ("registering", "table"),
    [
        ("act.register_forward_hook(tap.method)", "act._forward_hooks"),
        ("act.register_forward_hook(tap)", "act._forward_hooks"),
        ("act.register_forward_hook(functools.partial(Tap.method, tap))", "act._forward_hooks"),
        ("w.register_hook(lambda gradient: gradient / 2)", "w._backward_hooks"),
    ],
)
def test_a_hook_of_any_sort_is_named_and_removed(notebook, fix, registering, table):
    tap = "class Tap:\n    def method(*args): pass\n    __call__ = method\ntap = Tap()"
    run_all(notebook, W, "import functools\nact = nn.Identity()", tap)
    report = notebook.check(f"handle = {registering}\n{FAULT}\nhandle.remove()")
    assert "is still registered" in " ".join(report.aftermath)
    notebook.run(fix()[0])
    assert not notebook[table]


@pytest.mark.parametrize(("first", "warns"), [("w.grad = None", False), ("pass", True)])
def test_it_asks_for_zeroed_gradients_only_where_the_cell_would_not(notebook, first, warns):
    notebook.run(W)
    report = notebook.check(f"{first}\nw.sum().backward()\n{FAULT}")
    assert ("count twice" in report.aftermath[0]) is warns


def test_gradients_that_a_rollback_brings_back_are_cleared(notebook, fix):
    cell = "w.sum().backward()\n" + FAULT
    notebook.run(W)
    notebook.run(cell, may_fail=True)
    notebook.check(cell, "--rollback")
    notebook.run(fix()[0])
    assert notebook["w.grad[0]"] == 1


FLAGGED = NET.replace("(self):", "(self, in_place=True):\n        self.flag = in_place", 1)


@pytest.mark.parametrize(
    ("cells", "again"),
    [
        (
            [NET, "class Big(Net): pass", "model = Big()", NET.replace("+=", "= h +")],
            "In[4], In[5]",
        ),
        ([FLAGGED, "model = Net()", FLAGGED.replace("=True", "=False")], "In[4] and"),
    ],
    ids=["a base class", "a default"],
)
def test_any_change_to_the_class_is_noticed(notebook, cells, again):
    run_all(notebook, DATA, *cells, OPTIMIZER)
    report = notebook.check(TRAIN)
    assert report.fix is None and "the old `Net`" in report.advice[0]
    assert f"run {again}" in report.advice[0]
