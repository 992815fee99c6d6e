"""A rewrite that claims to keep values has to, far beyond the iteration that the check saw."""

import os

import pytest
import torch

from tests.rewrite.training_loops import generate, outcome
from tests.support import Notebook, without_magic

pytestmark = pytest.mark.usefixtures("small_heap")

SEEDS = int(os.environ.get("TRAINING_LOOPS", "60"))


def run(*cells):
    variables = {}
    for cell in cells:
        exec(cell, variables)
    return outcome(variables)


def reference(setup, loop):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        return run(setup, loop)


def fixed(setup, loop):
    """Applies fixes until the check finds nothing. None if one is missing, or changes values."""
    for _ in range(5):
        with Notebook() as notebook:
            notebook.run(setup)
            report = notebook.check(loop)
        if report.ok:
            return setup, loop
        if report.fix is None or not report.fix.keeps_values:
            return None
        after = {change.before.strip(): change.after for change in report.fix.sources}
        setup = after.get(setup.strip(), setup)
        loop = without_magic(after.get(f"%%autograd_check\n{loop}".strip(), loop))
    raise AssertionError(f"the fixes do not come to an end:\n{loop}")


@pytest.mark.filterwarnings("ignore")
def test_a_rewrite_that_keeps_values_matches_the_reference_in_every_iteration():
    faulty = mended = 0
    for seed in range(SEEDS):
        cells = generate(seed)
        result = fixed(*cells)
        if result == cells:
            continue
        faulty += 1
        if result:
            mended += 1
            torch.testing.assert_close(
                run(*result), reference(*cells), msg=f"seed {seed}:\n{cells[1]}\n{result[1]}"
            )
    assert faulty > SEEDS / 2 and mended > 0.7 * faulty, (faulty, mended)
