"""What is found and said, beyond the notebooks in cases/."""

import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from tests.support import check, summary

FORWARD = "w = torch.ones(3, requires_grad=True)\ny = w.exp()\n"


def leaf(*shape):
    return torch.linspace(0.5, 2, torch.Size(shape).numel()).view(shape).clone().requires_grad_()


def test_a_forward_only_cell_gets_a_warning(notebook):
    report = notebook.check(FORWARD + "y += 1")
    assert summary(report) == [("saved-modified", ["y += 1"], ["y = w.exp()"])]
    assert report.findings[0].severity == "warning"
    assert "only if you call backward" in report.findings[0].notes[1]


def test_a_dead_graph_gets_no_warning(notebook):
    assert notebook.check(FORWARD + "y += 1\ncycle = [y]\ncycle.append(cycle)\ndel y, cycle").ok


def test_a_graph_from_an_earlier_checked_cell_gets_the_full_diagnosis(notebook):
    notebook.check(FORWARD)
    notebook.check("y[0] = 2")
    report = notebook.check("y.sum().backward()")
    (finding,) = report.findings
    assert finding.severity == "error"
    assert [(p.file, p.line) for p in finding.saves + finding.writes] == [
        ("In[2]", 3),
        ("In[3]", 2),
    ]
    assert "y = w.exp().clone()" in report.fix.sources[0].after


def test_an_unchecked_forward_says_what_is_known_and_how_to_see_the_rest(notebook):
    notebook.setup(FORWARD)
    report = notebook.check("y += 1\ny.sum().backward()")
    assert summary(report) == [("saved-modified", ["y += 1"], [])]
    assert "`exp` keeps it" in str(report) and "%autograd_check on" in str(report)


def test_a_write_in_an_unchecked_cell_is_not_guessed(notebook):
    notebook.check(FORWARD + "y.data.mul_(1)")
    notebook.setup("y += 1")
    report = notebook.check("y.sum().backward()")
    assert summary(report) == [("saved-modified", [], ["y = w.exp()"])]
    assert "write was not seen" in str(report) and report.fix is None


def test_running_a_backward_cell_twice_suggests_no_retain_graph(notebook):
    notebook.check(FORWARD)
    notebook.check("y.sum().backward()")
    report = notebook.check("y.sum().backward()")
    assert summary(report) == [("graph-reused", [], ["y = w.exp()"])]
    assert report.fix is None and report.advice


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_a_write_from_another_thread_is_named_as_unseen():
    def program():
        y = leaf(3).exp()
        loss = y.sum()
        in_thread(lambda: y.detach().add_(1))
        loss.backward()

    report = check(program)
    assert summary(report) == [("saved-modified", [], ["y = leaf(3).exp()"])]
    assert "another thread" in report.findings[0].notes[0]


@pytest.mark.parametrize("reason", ["thread", "Compiled"])
def test_unobserved_code_is_never_called_ok(reason):
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")
    report = check(
        lambda: in_thread(lambda: leaf(2).exp()) if reason == "thread" else compiled(leaf(2))
    )
    assert report.ok and reason in report.blind_spots[0]
    assert str(report).startswith("partly checked")


SILENT_WRITES = {
    "data": lambda x: x.data.add_(1),
    "data assignment": lambda x: setattr(x, "data", x + 1),
    "numpy": lambda x: x.numpy().fill(7),
    "asarray": lambda x: np.asarray(x).fill(7),
    "apply_": lambda x: x.apply_(lambda value: value + 1),
    "dlpack": lambda x: torch.from_dlpack(x).add_(1),
    "storage": lambda x: x.untyped_storage().fill_(0),
    "unsafe_chunk": lambda x: x.unsafe_chunk(3)[0].add_(1),
}


@pytest.mark.parametrize("name", SILENT_WRITES)
@pytest.mark.parametrize("size", [3, 90_000])
def test_writes_that_never_bump(name, size):
    def program():
        x = torch.ones(size)
        loss = (leaf(size) * x).sum()
        SILENT_WRITES[name](x)
        loss.backward()

    report = check(program)
    ((kind, _, saves),) = summary(report)
    assert (kind, saves) == ("silent-write", ["loss = (leaf(size) * x).sum()"])
    (write,) = [mark for mark in report.findings[0].marks if mark.role == "write"]
    assert write.text.strip().startswith(f'"{name}"')
    assert "The gradient is wrong, and PyTorch will not raise" in str(report)


def same_values(w, x):
    loss = (w * x).sum()
    x.data.clamp_(-9, 9)
    return loss


def changed_and_restored(w, x):
    loss = (w * x).sum()
    x.data.add_(0.1)
    x.data.sub_(0.1)
    return loss


def other_elements(w, x):
    loss = (w[:2] * x[:2]).sum()
    x.data[2] = 5
    return loss


def only_signs_are_used(w, x):
    y = w.relu()
    y.data.mul_(3)
    return y.sum()


def no_gradient_flows_there(w, x):
    y = w * x
    x.data[2] = 5
    return y[0]


def a_view_keeps_the_old_memory(w, x):
    loss = (w * x[:]).sum()
    x.data = x + 1
    return loss


def added_after_the_last_save_in_a_checkpoint(w, x):
    first = checkpoint(lambda t: t.sin() + x, w, use_reentrant=False)
    second = checkpoint(lambda t: t.sin() + x, w, use_reentrant=True)
    x.add_(1)
    return (first + second).sum()


class KeepsForItsShape(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t, other):
        ctx.other = other
        return t * 2

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient.view(ctx.other.shape), None


def kept_on_ctx_but_not_read(w, x):
    y = KeepsForItsShape.apply(w, x)
    x.add_(1)
    return y.sum()


def two_training_passes_of_batch_norm(w, x):
    norm = nn.BatchNorm1d(1)
    return (checkpoint(norm, w[:, None], use_reentrant=False) * norm(w[:, None] * 2)).sum()


@pytest.mark.parametrize(
    "forward",
    [
        same_values,
        changed_and_restored,
        other_elements,
        only_signs_are_used,
        no_gradient_flows_there,
        a_view_keeps_the_old_memory,
        added_after_the_last_save_in_a_checkpoint,
        kept_on_ctx_but_not_read,
        two_training_passes_of_batch_norm,
    ],
)
def test_no_alarm_when_the_gradient_is_right(forward):
    report = check(lambda: forward(leaf(3), torch.tensor([0.3, 0.7, 1.9])).backward())
    assert report.ok and report.backward_passes == 1 and report.stopped_by is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_rereads_a_changed_tensor(reentrant):
    def program():
        shift = torch.ones(3)
        y = checkpoint(lambda t: (t + shift).sin(), leaf(3), use_reentrant=reentrant)
        shift.mul_(2)
        y.sum().backward()

    ((kind, writes, _),) = summary(check(program))
    assert (kind, writes) == ("silent-write", ["shift.mul_(2)"])


def test_saved_tensor_hooks_switch_the_version_check_off():
    def program():
        with save_on_cpu():
            y = leaf(3).exp()
        y += 1
        y.sum().backward()

    assert summary(check(program)) == [("silent-write", ["y += 1"], ["y = leaf(3).exp()"])]


def test_a_numpy_write_under_a_debugger_is_found_but_not_placed():
    def program():
        array = np.ones(3, "float32")
        loss = (leaf(3) * torch.from_numpy(array)).sum()
        array[0] = 5
        loss.backward()

    sys.settrace(lambda *_: None)
    try:
        report = check(program)
    finally:
        sys.settrace(None)
    assert [found[:2] for found in summary(report)] == [("silent-write", [])]


def test_a_saved_gradient_that_backward_adds_to_is_blamed_on_that_line():
    def program():
        w = leaf(3)
        w.grad = torch.ones(3)
        penalty = (w * w.grad).sum()
        w.sum().backward()
        penalty.backward()

    assert summary(check(program))[0][1] == ["w.sum().backward()"]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        ctx.save_for_backward(t)
        return t * t

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def test_an_apply_that_was_bound_before_the_check():
    square = Square.apply

    def program():
        x = leaf(2) * 2
        y = square(x)
        x += 1
        y.sum().backward()

    assert summary(check(program)) == [("saved-modified", ["x += 1"], ["y = square(x)"])]


def test_a_view_used_after_its_base_was_written():
    def program():
        whole = leaf(4) * 2
        left, _ = whole.chunk(2)
        whole += 1
        return left * 3

    assert summary(check(program)) == [("view-write", ["whole += 1"], [])]


def test_an_error_that_the_code_catches_is_reported_once(notebook):
    report = notebook.check("""
        for _ in range(3):
            y = torch.ones(3, requires_grad=True).exp()
            y += 1
            try:
                y.sum().backward()
            except RuntimeError:
                pass
    """)
    assert len(report.findings) == 1 and notebook.error is None


def test_library_writers_iterations_and_what_the_run_left(notebook):
    notebook.setup("""
        critic = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        optimizer = torch.optim.Adam(critic.parameters())
        x = torch.ones(2, requires_grad=True)
    """)
    report = notebook.check("""
        for step in range(50):
            loss = critic(x).sum()
            if step == 41:
                optimizer.step()
            loss.backward()
    """)
    labels = " ".join(mark.label for mark in report.findings[0].marks)
    assert "`nn.Linear` at `critic.0` keeps `critic.0.weight`" in labels
    assert "overwrites `critic.0.weight` in place in iteration 42" in labels
    assert ".grad" in report.aftermath[0] and "updated `critic.0.weight`" in report.aftermath[1]


def test_a_long_recurrence_on_one_buffer_is_one_finding(notebook):
    report = notebook.check("""
        w, states = torch.ones(2, requires_grad=True), torch.ones(501, 2)
        for t in range(500):
            states[t + 1] = w * states[t]
        states.sum().backward()
    """)
    (finding,) = report.findings
    assert "went from 499 to 500" in finding.notes[
        0
    ] and "version 500; expected version 499" in str(notebook.error)
    assert "w * states[t].clone()" in report.fix.sources[0].after


@pytest.mark.parametrize(("written", "overlaps"), [(3, True), (1, False)])
def test_real_and_complex_views_of_one_memory_are_compared_in_bytes(notebook, written, overlaps):
    report = notebook.check(f"""
        z = torch.ones(4, dtype=torch.cfloat, requires_grad=True) * 1
        size = z[3:].abs()
        z.real[{written}] = 1
    """)
    assert ("another part of it" not in report.findings[0].message) is overlaps
    assert report.findings[0].memory is None


def test_a_chain_over_several_lines_is_marked_at_the_method_that_saves(notebook):
    report = notebook.check("""
        y = (
            torch.ones(3, requires_grad=True)
            .exp()
        )
        y += 1
    """)
    (saving,) = (mark for mark in report.findings[0].marks if mark.role == "save")
    assert saving.text[saving.start : saving.end] == "exp()"
    assert summary(report)[0][2] == ["y = ("]


def test_a_saved_tensor_without_a_name_is_called_what_the_writer_calls_it(notebook):
    report = notebook.check("""
        def drop_first(chosen):
            chosen[0] = 0
        def route(scores):
            top, chosen = scores.max(dim=1)
            drop_first(chosen)
            return top
        route(torch.eye(2, requires_grad=True)).sum().backward()
    """)
    assert "overwrites `chosen`" in report.findings[0].message
    assert "`scores.max` keeps `chosen`" in str(report)


def test_a_fix_to_an_earlier_cell_names_that_cell(notebook):
    notebook.setup("def grow(t):\n    return t.exp()")
    report = notebook.check("y = grow(torch.ones(3, requires_grad=True))\ny[0] = 0")
    assert "┌ In[2]\n   2 - return t.exp()" in str(report)


@pytest.mark.parametrize(
    "write", ["th.relu_(y)", "functional.relu_(y)", "y.relu_()", "F = y\nF.relu_()"]
)
def test_the_written_tensor_is_named_however_pytorch_was_imported(notebook, write):
    notebook.setup("import torch as th\nfrom torch.nn import functional")
    report = notebook.check(
        f"y = th.ones(3, requires_grad=True).exp()\n{write}\ny.sum().backward()"
    )
    (bump,) = [bump for line in report.lines for bump in line.bumps]
    assert bump.name == ("F" if write.startswith("F") else "y")


def test_a_freed_row_write_is_not_said_to_keep_tensors(notebook):
    notebook.run("w = torch.ones(3, requires_grad=True)")
    cell = "b = torch.zeros(2, 3)\nb[0] = w + 1\nb.sum().backward()\nb.sum().backward()"
    text = str(notebook.check(cell))
    assert "records a step" in text and "keeps tensors" not in text
