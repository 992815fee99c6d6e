"""A fault in the fifth pass of a loop is in iteration 5, whatever else the loop holds."""

import re
import textwrap

import pytest

from tests.support import rewritten

SETUP = """
    from torch.utils.data import DataLoader, TensorDataset
    w = torch.ones(3, requires_grad=True)
    data = torch.ones(4, 3)
    loader = DataLoader(TensorDataset(data), batch_size=2)
    def batches(count):
        for index in range(count):
            yield data[index % 4] * 2
"""
FAULT = """
h = w.exp()
{}
if next(counter) == 5:
    h += 1
h.sum().backward()
"""
HEADS = {
    "a range": "for step in range(10):",
    "no variable": "while True:",
    "a test on tensors": "while (w > 0).all():",
    "a generator": "for x in batches(10):",
    "a numbered generator": "for step, x in enumerate(batches(10)):",
    "a loader": "for (x,) in DataLoader(TensorDataset(torch.ones(10, 3))):",
    "unpacked rows": "for a, b in torch.ones(10, 2):",
}
BODIES = {
    "a loader": "for (y,) in loader:\n    y = y + 1",
    "a generator": "for y in batches(3):\n    y + 1",
    "a generator and no operator": "for y in batches(3):\n    pass",
    "a test on tensors": "n = torch.zeros(())\nwhile n < 3:\n    n = n + 1",
    "a comprehension": "parts = [h * k + 1 for k in range(3)]",
    "a comprehension with the loop's name": "parts = {step: h * 2 + 1 for step in range(3)}",
    "nested comprehensions": "torch.cat([sum([h * j for j in (1, 2)]) + k for k in range(3)])",
    "a handler": "try:\n    1 / 0\nexcept ZeroDivisionError:\n    h * 2",
}


def iterations(report):
    labels = [mark.label for mark in report.findings[0].marks]
    return {int(number) for number in re.findall(r"in iteration (\d+)", " ".join(labels))}


def in_block(head, body):
    return f"{head}\n{textwrap.indent(body.strip(), '    ')}\n"


@pytest.mark.parametrize("place", ["cell", "function"])
@pytest.mark.parametrize("head", HEADS)
def test_inner_repetition_is_no_pass_of_the_loop_around_it(notebook, head, place):
    notebook.setup(SETUP)
    found = {}
    for name, body in BODIES.items():
        loop = in_block(HEADS[head], FAULT.format(body))
        if place == "function":
            loop = in_block("def train():", loop) + "train()"
        found[name] = iterations(notebook.check("counter = iter(range(1, 11))\n" + loop))
    assert found == {name: {5} for name in BODIES}


@pytest.mark.parametrize("source", ["list(loader)", "loader", "((x,) for x in batches(3))"])
def test_carried_state_is_detached_whatever_the_batches_come_from(notebook, source):
    notebook.setup(SETUP)
    report = notebook.check(f"""
        cell = nn.RNNCell(3, 3)
        opt = torch.optim.SGD(cell.parameters(), 0.1)
        for epoch in range(2):
            state = torch.zeros(2, 3)
            for (x,) in {source}:
                state = cell(x.expand(2, 3), state)
                opt.zero_grad()
                state.sum().backward()
                opt.step()
    """)
    assert "        state = state.detach()\n" in rewritten(report)


def test_a_write_during_a_fetch_belongs_to_the_pass_that_it_fetches_for(notebook):
    notebook.setup(SETUP)
    report = notebook.check("""
        def refilled(buffer):
            for row in data:
                yield buffer.copy_(row)
        total = 0
        for x in refilled(torch.empty(3)):
            total = total + (w * x).sum()
        total.backward()
    """)
    assert iterations(report) == {1, 2}
