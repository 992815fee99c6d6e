"""After `--verify` a namespace is what one plain run leaves, and after `--rollback` what it was."""

import random

import numpy as np
import pytest
import torch

from tests.support import Notebook
from tests.verify.namespaces import PRELUDE, SORTS

FAULT = "h = torch.tanh(w)\nh[0] = 0\nh.sum().backward()"
SEEDS = range(12)

pytestmark = pytest.mark.usefixtures("small_heap")


def program(chosen, before, after):
    """`before` and `after` hold a variable's index and a change. Only trials get to `after`."""

    def named(text, index):
        return text.replace("@", f"v{index}")

    setup = [named(sort.make, index) for index, sort in enumerate(chosen)]
    halves = [[named(change, index) for index, change in half] for half in (before, after)]
    reading = ", ".join(f"({named(sort.read, index)})" for index, sort in enumerate(chosen))
    cell = "\n".join([*halves[0], FAULT, *halves[1]])
    return "\n".join(["w = torch.ones(3, requires_grad=True)", *setup]), cell, f"[{reading}]"


def require_exact_undo(setup, cell, reading, rollback="--rollback"):
    def state():
        generators = torch.get_rng_state().sum(), np.random.get_state()[2], random.getstate()[1][-1]
        return repr([notebook[reading], notebook["described(w)"], generators])

    def start():
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        notebook.run(setup)

    with Notebook() as notebook:
        notebook.run(f"import numpy as np, torch\nfrom torch import nn\n{PRELUDE}")
        start()
        before = state()
        notebook.run(cell, may_fail=True)
        assert "modified by an inplace operation" in str(notebook.error)
        once = state()

        start()
        fix = notebook.check(cell, "--verify").fix
        assert state() == once
        assert fix.verified, fix.verification

        start()
        report = notebook.check(cell, rollback)
        assert state() == before
        assert report.aftermath[0].startswith("Nothing")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_namespaces(seed):
    draw = random.Random(seed)
    chosen = draw.sample(list(SORTS.values()), 6)

    def changes():
        indices = [draw.randrange(len(chosen)) for _ in range(6)]
        return [(index, draw.choice(chosen[index].changes)) for index in dict.fromkeys(indices)]

    rollback = "--verify " * (seed % 2) + "--rollback"
    require_exact_undo(*program(chosen, changes(), changes()), rollback)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SORTS)
def test_every_change_by_the_real_run_and_by_trials_alone(name):
    changes = SORTS[name].changes
    before, after = enumerate(changes), enumerate(changes, len(changes))
    require_exact_undo(*program([SORTS[name]] * 2 * len(changes), before, after))
