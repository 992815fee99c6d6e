import random

import numpy as np
import pytest
import torch

from inplace_magic.torch_compat.versions import READS_SLOTS
from tests.support import rewritten

TRAINING = """
    import random
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters())
    buffer, array, log = torch.zeros(2, 2), np.zeros(2), []
    generator = np.random.default_rng(0)
"""
FAILS_IN_SECOND_STEP = """
    model.register_forward_hook(lambda *_: None)
    for step in range(3):
        print("step", step)
        array += generator.random() + np.random.rand() + random.random()
        log.append(step)
        out = model(torch.randn(4, 2))
        if step:
            out += 1
        out.sum().backward()
        optimizer.step()
    finished = True
"""


def state(notebook):
    model, optimizer = notebook["model"], notebook["optimizer"]
    tensors = [*model.parameters(), *model.buffers(), notebook["buffer"]]
    return repr(
        [
            [(t.tolist(), t._version, t.requires_grad) for t in tensors],
            [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
            optimizer.state_dict(),
            notebook["array.tolist(), log, generator.bit_generator.state"],
            len(model._forward_hooks),
            torch.get_rng_state().tolist(),
            np.random.get_state()[1:3][1],
            random.getstate(),
        ]
    )


def start(notebook):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    notebook.setup(TRAINING)


def test_the_kernel_ends_as_the_one_real_run_left_it(notebook, capsys):
    start(notebook)
    assert notebook.check(FAILS_IN_SECOND_STEP).fix.verified is None
    once = state(notebook)
    start(notebook)
    capsys.readouterr()
    report = notebook.check(FAILS_IN_SECOND_STEP, "--verify")
    assert report.fix.verified is True
    assert "the loss match the reference, largest difference 0" in report.fix.verification
    assert state(notebook) == once
    assert "finished" not in notebook.shell.user_ns
    assert capsys.readouterr().out.count("step 0\n") == 1


def test_rollback_puts_everything_back(notebook):
    start(notebook)
    before = state(notebook)
    report = notebook.check(FAILS_IN_SECOND_STEP, "--rollback")
    assert notebook.error and state(notebook) == before
    assert "rolled back" in report.aftermath[0]


def test_rollback_leaves_a_cell_that_worked(notebook):
    notebook.setup("x = torch.zeros(1)")
    notebook.check("x += 1", "--rollback")
    assert notebook["x.item()"] == 1


def test_a_buffer_keeps_the_graph_that_the_real_run_gave_it(notebook):
    notebook.setup("w, buffer = torch.ones(2, requires_grad=True), torch.zeros(2)")
    cell = "buffer.copy_(w * 3)\ny = w.exp()\ny += buffer\ny.sum().backward(retain_graph=True)"
    assert notebook.check(cell, "--verify").fix.verified
    assert notebook["torch.autograd.grad(buffer.sum(), w)[0].tolist()"] == [3, 3]


def test_user_code_runs_once_without_the_flag(notebook, tmp_path):
    cell = f"open({str(tmp_path / 'log')!r}, 'a').write('x')\n"
    notebook.check(cell + "torch.ones(1, requires_grad=True).exp().add_(1).backward()")
    assert (tmp_path / "log").read_text() == "x"


def test_faults_that_appear_only_after_the_first_is_fixed(notebook):
    notebook.setup(
        "w = torch.ones(2, requires_grad=True)\ndef second(t):\n    return t.tanh().mul_(2)"
    )
    report = notebook.check(
        "y = w.exp()\ny += 1\ny.sum().backward()\nsecond(w).sum().backward()", "--verify"
    )
    after = "".join(change.after for change in report.fix.sources)
    assert report.fix.verified and "y = y + 1" in after and "t.tanh().mul(2)" in after
    assert "mul_" in notebook["second.__code__.co_names"]


def test_a_trial_stops_soon_after_the_point_of_failure(notebook, tmp_path):
    notebook.setup("w = torch.ones(2, requires_grad=True)\nopt = torch.optim.SGD([w], lr=0.01)")
    report = notebook.check(
        f"""
        for epoch in range(100_000):
            open({str(tmp_path / "epochs")!r}, "a").write(".")
            y = w.exp()
            y += 1
            opt.zero_grad()
            y.sum().backward()
            opt.step()
        """,
        "--verify",
    )
    assert report.fix.verified and "for 18 backward passes" in report.fix.verification
    control = 18 if READS_SLOTS else 1  # An older PyTorch cannot go on past the fault.
    assert len((tmp_path / "epochs").read_text()) == 1 + control + 2 * 18  # trial and reference


def test_a_later_unrelated_error_is_not_called_verified(notebook):
    cell = "y = torch.ones(1, requires_grad=True).exp()\ny += 1\ny.backward()\nmissing"
    fix = notebook.check(cell, "--verify").fix
    assert fix.verified is False and "NameError" in fix.verification


@pytest.mark.parametrize(
    ("setup", "first_line", "reason"),
    [
        ("batches = iter([1, 2, 3])", "next(batches)", "`batches` is an iterator"),
        ("w = w.sin()", "pass", "graph from an earlier cell"),
        (
            "import functools; once = functools.cache(lambda: None)",
            "w.requires_grad_(not once.cache_info().currsize); once()",
            "does not fail the same way",
        ),
    ],
)
def test_it_says_why_it_cannot_verify(notebook, setup, first_line, reason):
    notebook.setup(f"w = torch.ones(1, requires_grad=True)\n{setup}")
    report = notebook.check(f"{first_line}\ny = w.exp()\ny += 1\ny.backward()", "--verify")
    assert report.fix.verified is None and reason in report.fix.verification
    assert "y = y + 1" in rewritten(report)
