"""A check that keeps going gives the gradient as written, or says why it could not."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from inplace_magic.check import Check
from inplace_magic.model.lending import GROWING_PASSES, KEPT_PASSES
from inplace_magic.torch_compat.versions import READS_SLOTS
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.running import listening
from inplace_magic.trace.tracer import Tracer
from tests.support import assert_no_internal_error, summary

pytestmark = pytest.mark.skipif(not READS_SLOTS, reason="lending needs torch 2.11")


class Run:
    """One run of a program that keeps going, with its result or its error."""

    def __init__(self, program):
        check = Check("", keep_going=True)
        self.result = self.error = None
        torch.manual_seed(0)
        check.start()
        try:
            self.result = program()
        except RuntimeError as error:
            self.error = error
        self.report = check.finish(self.error, {})
        assert_no_internal_error(self.report)
        self.trace = check.tracer.trace
        self.lending = self.trace.lending
        self.notes = " ".join(check.diagnosis.lending_notes())
        self.kinds = [finding.kind for finding in self.report.findings]
        self.writes = [writes for _, writes, _ in summary(self.report)]


def as_written(program):
    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        return program()


def leaf():
    return torch.linspace(1, 2, 6).requires_grad_()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return 3 * x**2 * gradient


class CubeOnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.x**2 * gradient


def saved_result():
    w = leaf()
    h = w.exp()
    h[0] = 0
    return torch.autograd.grad(h.sum(), w)


def hidden_result():
    w = leaf()
    h = w * 1
    h[1:3].exp_()
    h[1] = 0
    return torch.autograd.grad(h.sum(), w), h.detach()


def hidden_operand():
    w = leaf()
    h = w * 1
    h[:3] *= h[2:5].view(3)[0].expand(3).clone() * h[3:]
    h[:3].mul_(h[3:])
    return torch.autograd.grad(h.sum(), w), h.detach()


def own_operand():
    w = leaf()
    h = w * 1
    h *= h
    return torch.autograd.grad(h.sum(), w), h.detach()


def reused_index():
    w, index = leaf(), torch.tensor([0, 1])
    y = w[index]
    index += 2
    return torch.autograd.grad(y.sum(), w), index


def reshaped_in_place():
    w = torch.randn(3, 3, requires_grad=True)
    h = w * 1
    y = h.sin()
    h.t_()
    return torch.autograd.grad(y.sum(), w)


def part_of_a_chunk():
    w = leaf()
    h = w * 1
    y = h.chunk(2)[1].sin()
    h += 1
    return torch.autograd.grad(y.sum(), w)


def conjugated():
    w = torch.randn(3, dtype=torch.complex64, requires_grad=True)
    h = w * 1
    y = h.conj() * w
    h += 1
    return torch.autograd.grad(y.abs().sum(), w)


def sparse_matrix():
    w, matrix = torch.randn(3, 2, requires_grad=True), torch.eye(3).to_sparse()
    y = torch.sparse.mm(matrix, w)
    matrix.values().mul_(2)
    return torch.autograd.grad(y.sum(), w)


def custom_function():
    w = leaf()
    h = w * 1
    y = Cube.apply(h)
    h *= 3
    return torch.autograd.grad(y.sum(), w)


def double_backward():
    w = leaf()
    h = w * 2
    y = h.sin() + Cube.apply(h)
    h *= 3
    (slope,) = torch.autograd.grad(y.sum(), w, create_graph=True)
    return torch.autograd.grad(slope.pow(2).sum(), w)


def write_in_a_hook():
    w = leaf()
    h = w * 1
    y = h.sin() * 2
    y.register_hook(lambda _: h.detach().zero_() is None or None)
    return torch.autograd.grad(y.sum(), w)


def batch_norm_reloaded():
    norm, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    y = norm(x).pow(3) + norm(x + 1)
    norm.running_mean.zero_()
    return torch.autograd.grad(y.sum(), norm.weight)


def through_data():
    w = leaf()
    y = w.pow(3)
    w.data.mul_(2)
    return torch.autograd.grad(y.sum(), w)


def data_assigned():
    w = leaf()
    y = w.pow(3)
    w.data = w.data * 2
    return torch.autograd.grad(y.sum(), w)


def data_of_a_custom_function():
    w = leaf()
    y = Cube.apply(w)
    w.data.mul_(2)
    return torch.autograd.grad(y.sum(), w)


def through_numpy():
    w, x = leaf(), torch.ones(6)
    array = x.numpy()
    y = w * x
    array[:] = 5
    return torch.autograd.grad(y.sum(), w)


def fused_step():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    optimizer = torch.optim.Adam(net.parameters(), 0.1, fused=True)
    loss = net(torch.randn(2, 3)).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    return torch.autograd.grad(loss, net[0].weight)


RAISING = [
    saved_result,
    hidden_result,
    hidden_operand,
    own_operand,
    reused_index,
    reshaped_in_place,
    part_of_a_chunk,
    conjugated,
    sparse_matrix,
    custom_function,
    double_backward,
    write_in_a_hook,
    batch_norm_reloaded,
]
SILENT = [through_data, data_assigned, data_of_a_custom_function, through_numpy, fused_step]


@pytest.mark.parametrize("program", RAISING + SILENT)
def test_the_gradient_is_that_of_the_code_as_written(program):
    run = Run(program)
    assert run.error is None
    torch.testing.assert_close(run.result, as_written(program), rtol=0, atol=0)
    assert set(run.kinds) == {"saved-modified" if program in RAISING else "silent-write"}
    assert all(run.writes) and not run.report.ok
    assert run.trace.has_passed_errors == (program in RAISING)
    assert "still has to be fixed" in run.notes and "wrong gradient" not in run.notes


def test_a_fault_is_listed_once_with_its_own_count():
    def train():
        w = leaf()
        for step in range(100):
            h, p = w.tanh(), w.sigmoid()
            h += 1
            if step % 10 == 0:
                p *= 2
            if step == 50:
                h -= 2
            (h + p).sum().backward()

    run = Run(train)
    assert sorted(run.writes) == [["h += 1", "h -= 2"], ["p *= 2"]]
    assert len(run.trace.failures) == 2
    assert sorted(run.trace.failures[0].repeats.values()) == [10, 100]


def test_listeners_hear_of_each_fault_once():
    heard = []

    class Hearing(Listener):
        def note_passed_fault(self, failure):
            heard.append(failure.backward.number)

    with listening(Hearing()):
        Run(lambda: [program() for program in (saved_result, saved_result, own_operand)])
    assert heard == [1, 3]


def test_silent_writes_can_be_left_as_they_are():
    tracer = Tracer()
    tracer.keep_going(lends_silent=False)
    tracer.start()
    got = [through_data(), data_assigned(), through_numpy(), saved_result()]
    tracer.stop(None, {})
    expected = [through_data(), data_assigned(), through_numpy(), as_written(saved_result)]
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("reads_all", [False, True], ids=["row saved", "whole saved"])
def test_a_recurrence_copies_rows(reads_all):
    rows, width = 60, 32

    def recurrence():
        w = (torch.randn(width, width) / width).requires_grad_()
        mix, states = torch.rand(rows, requires_grad=True), torch.ones(rows, width)
        for i in range(1, rows):
            states[i] = torch.tanh(w @ (mix @ states if reads_all else states[i - 1]))
        return torch.autograd.grad(states.sum(), w)

    run = Run(recurrence)
    torch.testing.assert_close(run.result, as_written(recurrence), rtol=0, atol=0)
    assert run.lending.copied_bytes == (rows - 1) * width * 4


def test_a_journal_that_outgrows_its_tensor_closes():
    def many_writes():
        w, table = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8)
        y = w * table
        for i in range(200):
            table[i % 8] += 1
        return torch.autograd.grad(y.sum(), w)

    run = Run(many_writes)
    torch.testing.assert_close(run.result, as_written(many_writes), rtol=0, atol=0)
    assert run.lending.copied_bytes == 2 * 8 * 8 * 4


def test_a_weight_that_was_saved_many_times_is_copied_once():
    def unrolled():
        w, h = torch.randn(4, 4, requires_grad=True), torch.ones(4, requires_grad=True)
        for _ in range(20):
            h = w @ h / 4
        with torch.no_grad():
            w += 1
        h.sum().backward()

    assert Run(unrolled).lending.copied_bytes == 4 * 4 * 4


@pytest.mark.parametrize("retains", [False, True])
def test_a_healthy_loop_copies_nothing_after_its_first_steps(retains):
    def copied(steps):
        def train():
            net = nn.Sequential(nn.Linear(300, 300, False), nn.Linear(300, 300, False))
            optimizer = torch.optim.SGD(net.parameters(), 0.1)
            for _ in range(steps):
                loss = net(torch.randn(2, 300)).sum()
                loss.backward(retain_graph=retains)
                optimizer.step()

        run = Run(train)
        assert run.report.ok and not run.notes
        return run.lending.copied_bytes

    assert copied(KEPT_PASSES) == copied(KEPT_PASSES + 5)


@pytest.mark.parametrize("passes", [1, 2])
def test_a_running_total_does_not_hold_the_kept_graphs(passes):
    def train():
        w, total, saved = leaf(), 0, []
        for _ in range(12):
            h = w.exp()
            saved.append(weakref.ref(h.untyped_storage()))
            loss = h.sum()
            for _ in range(passes):
                loss.backward()
            total = total + loss
        del h
        gc.collect()
        return sum(storage() is not None for storage in saved)

    assert Run(train).result == (0 if passes == 1 else 2)


def two_losses(retains=False):
    trunk, head = nn.Linear(3, 3), nn.Linear(3, 1)
    optimizer = torch.optim.SGD([*trunk.parameters(), *head.parameters()], 0.1)
    for _ in range(10):
        score = head(trunk(torch.randn(4, 3)).tanh()).mean()
        score.backward(retain_graph=retains)
        optimizer.step()
        (score * score).backward()
    return trunk.weight.grad


def computed_once(retains=False):
    w = leaf()
    table = w.exp()
    for step in range(20):
        (table * step).sum().backward(retain_graph=retains)
        (table + 1).sum().backward(retain_graph=retains)
        w.data -= 0.01
    return w.grad


@pytest.mark.parametrize("program", [two_losses, computed_once])
def test_a_freed_graph_is_kept_for_the_second_backward(program):
    run = Run(program)
    assert torch.equal(run.result, as_written(lambda: program(retains=True)))
    assert run.kinds == ["graph-reused"] and "was kept until" in run.notes


@pytest.mark.parametrize("retains", [False, True])
def test_a_growing_graph_ends_with_pytorchs_own_error(retains):
    steps = []

    def train():
        cell, h = nn.GRUCell(2, 2), torch.zeros(1, 2)
        optimizer = torch.optim.SGD(cell.parameters(), 0.1)
        for step in range(100):
            h = cell(torch.randn(1, 2), h)
            h.sum().backward(retain_graph=retains)
            optimizer.step()
            steps.append(step)

    run = Run(train)
    assert GROWING_PASSES <= len(steps) <= GROWING_PASSES + 3
    assert ("Hint: " if retains else "Saved intermediate values") in str(run.error)
    assert run.kinds == ["saved-modified" if retains else "graph-reused"]
    assert run.lending.stopped_by == "growing"


def late_second_backward():
    w = leaf()
    for step in range(10):
        loss = w.exp().sum()
        loss.backward()
        if step == 9:
            loss.backward()


def checkpoint_input():
    h = leaf() * 1
    y = checkpoint(torch.sin, h, use_reentrant=False)
    h += 1
    y.sum().backward()


def hidden_in_double_backward():
    w = leaf()
    h = w * 1
    h[1:3].exp_()
    h[1] = 0
    torch.autograd.grad(h.sum(), w, create_graph=True)


def hidden_and_reshaped():
    h, other = leaf().view(2, 3) * 1, torch.randn(2, 2)
    h[:, :2] *= other
    other.t_()
    h.sum().backward()


def unseen_write():
    w, x = leaf(), torch.ones(6)
    loss = (w * x).sum()
    torch.autograd.graph.increment_version(x)
    x += 1
    loss.backward()


@pytest.mark.parametrize(
    ("program", "obstacle"),
    [
        (late_second_backward, "freed"),
        (checkpoint_input, "checkpoint"),
        (hidden_in_double_backward, "double backward"),
        (hidden_and_reshaped, "reshaped"),
        (unseen_write, "unseen"),
    ],
)
def test_what_cannot_be_lent_ends_the_run_with_all_that_was_found(program, obstacle):
    run = Run(lambda: (saved_result(), program()))
    assert run.error and run.lending.stopped_by == obstacle
    assert len(run.kinds) == 2 and "raised after all" in run.notes


def test_a_refused_write_ends_the_run():
    run = Run(lambda: (saved_result(), leaf().add_(1)))
    assert sorted(run.kinds) == ["leaf-write", "saved-modified"] and "refuses" in run.notes


def test_a_wrong_gradient_is_admitted():
    def program():
        h = leaf() * 1
        y = CubeOnContext.apply(h)
        h += 1
        y.sum().backward()

    run = Run(program)
    assert run.kinds == ["silent-write"] and "wrong gradient" in run.notes
    assert "was given" not in run.notes


def test_after_the_check_pytorch_raises_as_ever():
    def program():
        stale, freed = leaf().exp(), leaf().exp().sum()
        stale += 1
        freed.backward()
        return stale.sum(), freed

    stale, freed = Run(program).result
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        freed.backward()


def test_values_are_taken_back_when_a_node_raises():
    def program():
        h = leaf() * 1
        h[1:3].exp_()
        node = h.grad_fn
        h[1] = 0
        node.register_hook(lambda *_: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            h.sum().backward()
        return h[1].item(), h._version

    assert Run(program).result == (0, 2)
