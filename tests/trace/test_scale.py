"""The work of a check grows with the job, and not with what merely lies beside it."""

import runpy

import numpy as np
import pytest
import torch
from torch import nn

from inplace_magic import autograd_check
from inplace_magic.analysis.aliasing import Aliasing
from inplace_magic.source import variables
from inplace_magic.trace import fingerprint
from inplace_magic.trace.detectors import shared_gradients
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import Ledger
from inplace_magic.trace.stack import Stack
from tests.support import check, summary


@pytest.fixture
def calls(monkeypatch):
    """Collects the arguments of each call to a function of ours."""

    def listen(owner, name):
        real, seen = getattr(owner, name), []
        monkeypatch.setattr(owner, name, lambda *args: seen.append(args) or real(*args))
        return seen

    return listen


def test_a_large_dictionary_of_numbers_is_not_walked(calls):
    looked_at = calls(variables, "is_a")
    survey = variables.Survey({"vocabulary": dict.fromkeys(range(100_000), 1), "t": torch.ones(1)})
    assert [path for path, *_ in survey.found] == ["t"] and survey.size == 0
    assert len(looked_at) < 50


def test_an_expanded_tensor_is_not_spelled_out():
    row = torch.ones(8)
    huge = row.expand(2**20, 2**20, 8)  # 35 TB
    before = fingerprint.Fingerprint(huge, with_sums=True)
    row[0] = 2
    assert before.compare(huge, may_be_undone=True) == (True, None)


def test_the_surveys_of_a_model_do_not_grow_with_its_depth(calls, tmp_path):
    surveys = calls(variables.Survey, "__init__")

    def count(depth):
        path = tmp_path / f"depth_{depth}.py"
        path.write_text("def forward(h, model):\n" + "    h += 1\n" * depth)
        forward = runpy.run_path(str(path))["forward"]
        model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(200)))
        surveys.clear()
        with autograd_check(show=False) as report:
            forward(torch.zeros(1), model)
        assert sum(bump.name == "h" for line in report.lines for bump in line.bumps) == depth
        return len(surveys)

    assert count(100) == count(10)


def test_a_gradient_for_a_recent_tensor_does_not_walk_its_history():
    position = momentum = torch.ones(3, requires_grad=True) * 1
    for _ in range(100):
        momentum = momentum - position.sin()
        position = position + momentum
    graph = Graph([(position.cos() * momentum).sum()], [position], accumulates=False)
    assert len(graph.running) == 3 and len(graph.nodes) < 10
    assert len(graph.leaves_below(graph.roots)) == 1


def test_a_numpy_table_is_read_only_for_operators_that_save_it(calls):
    digests = calls(fingerprint, "_digest")
    array = np.ones((3000, 100), "f")

    def program():
        table = torch.from_numpy(array).requires_grad_()
        inputs = torch.ones(3000, 100, requires_grad=True)
        for _ in range(10):
            nn.functional.embedding(torch.arange(3), table).sum().backward()
        assert len(digests) == 1
        for step in range(3):
            product = table * inputs
            if step == 2:
                array[0] = 5
            product.sum().backward()

    assert summary(check(program)) == [
        ("silent-write", ["array[0] = 5"], ["product = table * inputs"])
    ]


def test_an_old_output_does_not_make_each_update_be_traced():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters())

    def train():
        for _ in range(3):
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()

    check(train)
    alone = check(train).operations
    with autograd_check(show=False):
        old = model(torch.ones(1, 2))
    check(train)  # its first update spoils the old graph, and is traced
    assert check(train).operations == alone
    assert summary(check(lambda: old.sum().backward()))[0][1] == ["optimizer.step()"]


def test_the_sites_of_a_recursion_do_not_grow_with_its_paths(calls):
    sites = calls(Stack, "_new_site")
    weight = torch.ones(2, requires_grad=True)

    def tree(depth):
        if depth == 0:
            return weight * 2
        left = tree(depth - 1)
        right = tree(depth - 1)
        merged = torch.tanh(left + right)
        if depth == 3:
            merged += 1
        return merged

    report = check(lambda: tree(8).sum().backward())
    assert summary(report) == [
        ("saved-modified", ["merged += 1"], ["merged = torch.tanh(left + right)"])
    ]
    assert len(sites) < 100


def test_a_node_is_probed_once_for_all_the_hooks_below_it(calls):
    probed = calls(shared_gradients, "_views_of_input")

    def program():
        parts = [torch.ones(2, requires_grad=True) * 2 for _ in range(50)]
        for part in parts:
            part.register_hook(lambda gradient: gradient.clamp_(-1, 1))
        (torch.stack(parts) * 2).sum().backward()

    assert check(program).findings == [] and 0 < len(probed) < 5


def test_an_array_of_numpys_own_is_not_looked_for_among_all_memories(calls):
    searches = calls(Ledger, "lender")
    check(lambda: [torch.from_numpy(np.ones(4)).div_(255) for _ in range(9)])
    assert searches == []


def test_findings_in_one_function_share_its_analysis(calls, notebook):
    analyses = calls(Aliasing, "__init__")
    body = "".join(f"h{i} = w.exp()\nh{i} += 1\ns = s + h{i}\n" for i in range(9))
    report = notebook.check(f"w, s = torch.ones(3).requires_grad_(), 0\n{body}s.sum().backward()")
    assert len(report.findings) == 9 and report.fix and len(analyses) == 1
