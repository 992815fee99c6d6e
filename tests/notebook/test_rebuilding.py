"""An edit to a constructor that cannot reach a live object builds the model anew, and no more."""

import re

import pytest

from tests.notebook import training
from tests.notebook.training import DATA, OPTIMIZER, TRAIN, assert_trains, run_all

NET = training.NET.replace("h += 1", "self.seen += h.detach().mean(0)").replace(
    "    def forward", "        self.seen = torch.zeros(1).expand(4)\n    def forward"
)
GROUPS = """decay, plain = [], []
for name, p in model.named_parameters():
    (plain if name.endswith("bias") else decay).append(p)
opt = torch.optim.SGD([{"params": decay}, {"params": plain}], lr=0.1)"""
LOADED = """model = Net()
weights = {"last.bias": torch.ones(1)}
model.load_state_dict(weights, strict=False)
del weights"""
BUILDS = {
    "parameter groups": ["model = Net()", GROUPS],
    "a list that is extended": [
        "model = Net()",
        "ps = []\nps.extend(model.parameters())\nopt = torch.optim.SGD(ps, lr=0.1)",
    ],
    "a timed line": ["model = Net()", f"%time {OPTIMIZER}"],
    "a deleted name": [LOADED, OPTIMIZER],
    "a corrected typo": ["model = Net()", OPTIMIZER.replace("meters", "mters"), OPTIMIZER],
    "a failed call": ["model = Net()", OPTIMIZER, "out = 0", "kept = model(x.T)\nout = model"],
    "the class run again": ["model = Net()", OPTIMIZER, NET],
    "a move": ["model = Net()", "model = model.to('cpu')", OPTIMIZER],
    "an earlier model": ["model = Net()", OPTIMIZER, "model = Net()", OPTIMIZER],
    "a wrapper": ["net = Net()", "model = nn.Sequential(net)", OPTIMIZER],
}


def trained_by_fix(notebook, fix, train=TRAIN):
    """Checks, and runs the inserted cell. Returns that cell, and the comments below it."""
    notebook.check(train)
    cell, printed = fix()
    notebook.run(cell)
    assert_trains(notebook)
    return cell, printed.removeprefix(cell)


@pytest.mark.parametrize("cells", BUILDS.values(), ids=BUILDS)
def test_the_inserted_cell_trains_however_the_notebook_got_there(notebook, fix, cells):
    for cell in (NET, DATA, *cells):
        notebook.run(cell, may_fail=True)
    data = notebook["x"]
    cell, comments = trained_by_fix(notebook, fix)
    assert cell.count("class Net") == cell.count("opt =") == 1 and notebook["x"] is data
    assert re.search("This builds `(model|net)` anew, so the weights start over", comments)


STEP = "model.last.bias.sum().backward(); opt.step()"
LASTING = {
    "a loop": (f"for _ in range(2):\n    {STEP}\n    done.append(1)", "trains"),
    "a helper": (
        f"def fit(model, opt):\n    {STEP}\n    done.append(1)\nfit(model, opt)",
        "trains",
    ),
    "a method": (
        f"class Trainer:\n    def go(self, model):\n        {STEP}\n        done.append(1)\n"
        "Trainer().go(model)",
        "trains",
    ),
    "a save": (
        "def keep(m):\n    torch.save(m.state_dict(), 'a'); done.append(1)\nkeep(model)",
        "",
    ),
    "a deletion": (
        "import os\ndef drop(m):\n    open('a', 'w').close(); os.remove('a'); done.append(1)\n"
        "drop(model)",
        "",
    ),
    "a result": ("done.append(model.last.bias.item())", ""),
}


@pytest.mark.parametrize(("cell", "words"), LASTING.values(), ids=LASTING)
def test_nothing_that_lasts_is_repeated(notebook, fix, tmp_path, monkeypatch, cell, words):
    monkeypatch.chdir(tmp_path)
    run_all(notebook, NET, DATA, "model = Net()\ndone = []", OPTIMIZER, cell)
    done = list(notebook["done"])
    _, comments = trained_by_fix(notebook, fix)
    assert notebook["done"] == done
    assert (
        not words
        or f"{words}, so it is not repeated. If you need what it did, run In[6]" in comments
    )


def test_what_was_set_up_is_set_up_again_and_other_models_stay(notebook, fix):
    freezing = "for p in model.first.parameters():\n    p.requires_grad = False"
    schedule = "schedule = torch.optim.lr_scheduler.StepLR(opt, 100)"
    run_all(notebook, NET, DATA, "other = Net()", "model = Net()", freezing, OPTIMIZER, schedule)
    other = notebook["other"]
    notebook.check(TRAIN)
    notebook.run(fix()[0])
    assert notebook["other"] is other and not notebook["model.first.bias.requires_grad"]
    assert notebook["schedule.optimizer is opt"]


def test_a_setting_that_has_changed_since_is_named(notebook, fix):
    optimizer = OPTIMIZER.replace("0.1", "rate")
    run_all(notebook, NET, DATA, "rate = 0.2", "model = Net()", optimizer, "rate = 0.1")
    _, comments = trained_by_fix(notebook, fix)
    assert notebook["rate"] == 0.1 and "`rate` has been assigned again since In[6]" in comments


@pytest.mark.parametrize(
    "building",
    [
        "models = {}\nfor key in 'ab':\n    models[key] = Net()",
        "models = {key: Net() for key in 'ab'}",
        "def build():\n    global models\n    models = {'a': Net()}\nbuild()",
    ],
)
def test_weights_that_start_over_are_named_wherever_they_are_kept(notebook, fix, building):
    cells = [NET, DATA, building, OPTIMIZER, TRAIN]
    *cells, train = (re.sub(r"\bmodel\b", "models['a']", cell) for cell in cells)
    run_all(notebook, *cells)
    _, comments = trained_by_fix(notebook, fix, train=train)
    assert "This builds `models` anew" in comments
