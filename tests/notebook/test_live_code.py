"""`--write`, `--apply` and `--update` give the objects that exist their new code."""

import os
import sys

import pytest
from IPython.core.error import UsageError

from inplace_magic import last_report
from tests.notebook.training import DATA, NET, OPTIMIZER, TRAIN, assert_trains, run_all

FAULTY = f"from torch import nn\n\n{NET}\n"
MENDED = FAULTY.replace("h += 1", "h = h + 1")


class File:
    def __init__(self, path):
        self.path, self.name, self.time = path, path.stem, 10**9

    def save(self, text):
        self.time += 5
        self.path.write_text(text)
        os.utime(self.path, (self.time, self.time))


@pytest.fixture
def file(notebook, tmp_path, monkeypatch):
    """A file whose faulty `Net` the notebook has built."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    file = File(tmp_path / f"{tmp_path.name}.py")
    file.save(FAULTY)
    importing = f"import {file.name} as layers\nfrom {file.name} import Net"
    run_all(notebook, importing, DATA, "model = Net()", OPTIMIZER)
    yield file
    del sys.modules[file.name]


@pytest.fixture
def autoreload(notebook, file):
    pytest.importorskip("IPython.extensions.autoreload")  # IPython 7's needs Python 3.11
    run_all(notebook, "%load_ext autoreload\n%autoreload 2", "pass")


def assert_trains_on(notebook):
    model = notebook["model"]
    notebook.check(TRAIN)
    assert_trains(notebook)
    assert notebook["model"] is model


def test_only_write_edits_the_file(notebook, fix, file):
    assert "`%autograd_fix --write`" in notebook.check(TRAIN).next_step
    assert fix()[0] is None and "still holds the old text" in fix("--apply")[1]
    assert file.path.read_text() == FAULTY
    assert_trains_on(notebook)
    assert "Run In[6] again" in fix("--write")[1] and file.path.read_text() == MENDED
    assert notebook.check(TRAIN).ok


def test_write_finds_the_file_from_another_folder(notebook, fix, file, monkeypatch):
    notebook.check(TRAIN)
    monkeypatch.chdir(file.path.parent.parent)
    fix("--write")
    assert file.path.read_text() == MENDED


@pytest.mark.parametrize("text", [MENDED, "# a note\n" + FAULTY])
def test_apply_works_once_the_file_is_edited(notebook, fix, file, text):
    notebook.check(TRAIN)
    file.save(text)
    assert "Changed `Net.forward`" in fix("--apply")[1]
    assert_trains_on(notebook)


def test_write_keeps_an_edit_that_was_made_since_the_check(notebook, fix, file):
    notebook.check(TRAIN)
    file.save("# a note\n" + FAULTY)
    with pytest.raises(UsageError, match=r"Nothing was written.*edited since the check"):
        fix("--write")
    assert notebook.check(TRAIN, "--verify").fix.verified
    fix("--write")
    assert file.path.read_text() == "# a note\n" + MENDED


def test_a_read_only_file_changes_nothing(notebook, fix, file):
    notebook.check(TRAIN)
    file.path.chmod(0o444)
    with pytest.raises(UsageError, match="read-only"):
        fix("--write")
    assert notebook.check(TRAIN).has_error


def test_a_second_fix_is_written_with_the_first_that_was_only_applied(notebook, fix, file):
    file.save(FAULTY + "\ndef grown(t):\n    t = t.exp()\n    t += 1\n    return t\n")
    notebook.run("import importlib; importlib.reload(layers); model.__class__ = layers.Net")
    assert notebook.check(TRAIN).fix, "the model has the new class"
    fix("--apply")
    notebook.check("layers.grown(model(x)).sum().backward()")
    fix("--write")
    assert "+=" not in file.path.read_text()


def test_a_file_that_was_mended_by_hand_is_loaded_as_the_report_says(notebook, file):
    file.save(MENDED)
    assert f"`%autograd_fix --update {file.name}.py`" in notebook.check(TRAIN).advice[0]
    notebook.run(f"%autograd_fix --update {file.name}.py")
    assert_trains_on(notebook)


def test_apply_says_so_when_it_replaced_nothing(notebook, fix, file, autoreload):
    notebook.check(TRAIN)
    file.save(FAULTY.replace("h += 1", "h.mul_(2)"))
    notebook.run("pass")
    printed = fix("--apply")[1]
    assert "No live function was changed" in printed and "Run In[" not in printed


def test_a_reloaded_method_and_a_moved_function_get_one_verified_fix(
    notebook, fix, file, autoreload
):
    tail = "\ndef grown(t):\n    t = t.exp()\n    t += 1\n    return t\n"
    file.save(MENDED + tail)
    notebook.run("pass")
    longer = FAULTY.replace("h += 1", "h = h.tanh()\n        h += 1") + tail
    file.save(longer)
    report = notebook.check("layers.grown(model(x)).sum().backward()", "--verify")
    (source,) = (each for each in report.fix.sources if not each.is_cell)
    assert report.fix.verified and source.before == longer and len(report.findings) == 2


def test_a_reload_after_apply_blames_the_right_line(notebook, fix, file, autoreload):
    notebook.check(TRAIN)
    fix("--apply")
    file.save(FAULTY.replace("h += 1", "h = h + 1\n        h = h.tanh()\n        h *= 2"))
    (write,) = notebook.check(TRAIN).findings[0].writes
    assert (write.line, write.code) == (11, "h *= 2")


HOLDERS = {
    "a subclass": "class Big(Net):\n    def forward(self, x):\n        return super().forward(x)\n"
    "model = Big()",
    "a part": "model = nn.Sequential(Net())",
    "a bound method": "net = Net()\nmodel = nn.Sequential()\nmodel.net = net\n"
    "model.forward = net.forward",
}


@pytest.mark.parametrize("building", HOLDERS.values(), ids=HOLDERS)
def test_the_inserted_cell_reaches_an_object_however_it_is_held(notebook, fix, building):
    run_all(notebook, NET, DATA, building, OPTIMIZER)
    notebook.check(TRAIN)
    model = notebook["model"]
    notebook.run(fix()[0])
    assert_trains(notebook)
    assert (
        notebook["model"] is model and notebook["any(isinstance(m, Net) for m in model.modules())"]
    )


def test_a_decorated_function_that_an_object_holds_is_reached(notebook, fix):
    loss = "@torch.enable_grad()\ndef loss_of(t):\n    t = t.exp()\n    t += 1\n    return t.sum()"
    run_all(notebook, "w = torch.ones(2, requires_grad=True)", loss, "held = [loss_of]")
    notebook.check("held[0](w).backward()")
    notebook.run(fix()[0])
    assert last_report().ok


def test_a_model_of_an_older_class_of_that_name_keeps_its_code(notebook, fix):
    older = NET.replace("h += 1", "h = h * 0")
    run_all(notebook, DATA, older, "baseline = Net()", NET, "model = Net()", OPTIMIZER)
    before = notebook["baseline(x).tolist()"]
    notebook.check(TRAIN)
    cell, _ = fix()
    run_all(notebook, cell, cell)
    assert notebook["baseline(x).tolist()"] == before


def test_trials_and_a_rollback_take_an_update_back(notebook, fix):
    run_all(notebook, NET, DATA, "model = Net()", OPTIMIZER)
    old = notebook["Net"]
    notebook.check(TRAIN + "\nout = model(x).exp()\nout += 1\nout.sum().backward()")
    cell, _ = fix()
    assert notebook.check_as_typed(
        cell.replace("check", "check --verify --rollback", 1)
    ).fix.verified
    assert notebook["type(model)"] is notebook["Net"] is old


MEMO = """class Net(nn.Linear):
    table = None
    def forward(self, x):
        if self.table is None:
            self.table = self.bias.exp()
        return x.sum(1, keepdim=True) * self.table + self.weight.sum()"""


def test_the_choices_outlast_the_cell_of_one_which_the_next_takes_back(notebook, fix):
    run_all(notebook, MEMO, DATA, "model = Net(2, 1)", OPTIMIZER)
    choices = notebook.check(TRAIN).alternatives
    for number, choice in enumerate(choices, 1):
        notebook.run(fix(str(number))[0])
        wanted = next((each.after for each in choice.sources if each.file == "In[2]"), MEMO)
        assert ("detach" in notebook["type(model).forward.__code__.co_names"]) is (
            "detach" in wanted
        )
    assert len(choices) > 1


def test_update_needs_something_that_exists(notebook, fix):
    for name in ("Missing", "missing.py"):
        with pytest.raises(UsageError, match="issing"):
            fix(f"--update {name}")
