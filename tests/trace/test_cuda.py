"""On CUDA, backward runs on autograd's own threads and optimizers default to foreach."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from inplace_magic import autograd_check
from tests.support import check, summary

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def ones(*shape):
    return torch.ones(*shape, device="cuda", requires_grad=True)


def train(options):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout())
    model = nn.ModuleList([body, nn.LSTM(8, 4)]).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for reentrant in (True, False, True):
        with torch.autocast("cuda"):
            hidden = checkpoint(body, ones(3, 2, 8).cumsum(2), use_reentrant=reentrant)
            loss = model[1](hidden)[0].float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [(p.detach(), p.grad, p._version) for p in model.parameters()]


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_training_is_unchanged_and_quiet(options):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        with autograd_check(show=False) as report:
            checked = train(options)
        torch.testing.assert_close(checked, train(options), rtol=0, atol=0)
    assert report.ok and not report.blind_spots


def test_no_operation_waits_for_the_device():
    w, layer = ones(4, 4), nn.Linear(4, 4).cuda()
    with autograd_check(show=False) as report, contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        y = layer(w).exp()
        y[0] += 1
        layer(w).tanh().sum().backward()
    assert report.complete


@pytest.mark.parametrize(
    ("options", "kind"), [({}, "saved-modified"), ({"fused": True}, "silent-write")]
)
def test_a_step_between_forward_and_backward(options, kind):
    def program():
        w = nn.Parameter(ones(3))
        w.grad = torch.ones_like(w)
        loss = (w * w).sum()
        torch.optim.Adam([w], **options).step()
        loss.backward()

    assert summary(check(program)) == [
        (kind, ["torch.optim.Adam([w], **options).step()"], ["loss = (w * w).sum()"])
    ]


def test_a_fault_inside_a_reentrant_checkpoint():
    def region(t):
        y = t.exp()
        y += 1
        return y

    report = check(lambda: checkpoint(region, ones(2), use_reentrant=True).sum().backward())
    assert summary(report) == [("saved-modified", ["y += 1"], ["y = t.exp()"])]


def test_a_hook_on_autograds_thread_is_blamed_on_the_backward_line():
    def program():
        y = ones(2).exp()
        z = y + 1
        z.register_hook(lambda _: y.detach().add_(1))
        z.sum().backward()

    assert summary(check(program))[0][1] == ["z.sum().backward()"]


def test_verify_restores_device_state(notebook):
    notebook.setup("model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.Tanh()).cuda()")
    cell = "y = model(torch.randn(8, 2, device='cuda'))\ny += 1\ny.sum().backward()"
    assert notebook.check(cell, "--verify").fix.verified
