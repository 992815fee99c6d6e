"""The way from an error to training again, in JupyterLab."""

from tests.notebook.training import DATA, IMPORTS, NET, OPTIMIZER, TRAIN
from tests.test_browser import (  # noqa: F401  (fixtures, and the mark for a missing browser)
    command,
    executed,
    lab,
    page,
    pytestmark,
    wait_for_kernel,
)

NOTEBOOK = "jupyterapp.shell.currentWidget.content"


def run_last(page):  # noqa: F811
    """Runs the last cell, and returns what it shows."""
    page.evaluate(f"() => {{ {NOTEBOOK}.activeCellIndex = {NOTEBOOK}.widgets.length - 1 }}")
    command(page, "notebook:run-cell")
    wait_for_kernel(page)
    return page.evaluate(f"{NOTEBOOK}.activeCell.outputArea.node.innerText")


def type_and_run(page, source):  # noqa: F811
    add = f"source => {{ {NOTEBOOK}.model.sharedModel.addCell({{cell_type: 'code', source}}) }}"
    page.evaluate(add, source)
    return run_last(page)


def test_the_inserted_cell_trains(lab, page):  # noqa: F811
    page.goto(lab("new"))
    wait_for_kernel(page)
    for cell in ("%load_ext inplace_magic\n" + IMPORTS, NET, DATA, "model = Net()", OPTIMIZER):
        type_and_run(page, cell)
    assert "%%autograd_check" in type_and_run(page, TRAIN)
    assert "%autograd_fix" in type_and_run(page, "%%autograd_check\n" + TRAIN)
    count = page.evaluate(f"{NOTEBOOK}.widgets.length")
    type_and_run(page, "%autograd_fix")
    assert page.evaluate(f"{NOTEBOOK}.widgets.length") == count + 2
    assert "no in-place fault" in run_last(page)
    assert "True" in type_and_run(page, "losses[-1] < losses[0] / 2")
