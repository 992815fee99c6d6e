"""Listeners hear the tracer and the engine, in a fixed order."""

import contextlib

import pytest
import torch

from inplace_magic import autograd_check
from inplace_magic.torch_compat.versions import READS_SLOTS
from inplace_magic.trace import intercept
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.running import listening
from inplace_magic.trace.waiting import Waiting


class Around(Listener):
    def __init__(self, name, heard):
        self.name, self.heard = name, heard

    def around_backward(self, call, run):
        self.heard.append(self.name)
        return run()


def backward():
    torch.ones(1, requires_grad=True).sum().backward()


def test_the_latest_listener_is_outermost_and_the_engine_is_wrapped_once(monkeypatch):
    heard, engine = [], torch.autograd._engine_run_backward
    own = (*intercept.LISTENERS, lambda *_: Around("the check's", heard))
    monkeypatch.setattr(intercept, "LISTENERS", own)
    with (
        listening(Around("earlier", heard)),
        autograd_check(show=False),
        listening(Around("later", heard)),
    ):
        assert torch.autograd._engine_run_backward.__wrapped__ is engine
        backward()
    assert heard == ["later", "the check's", "earlier"]
    assert torch.autograd._engine_run_backward is engine


@pytest.mark.parametrize("is_own", [True, False])
def test_own_listeners_and_guests_hear_the_same_events(is_own, monkeypatch):
    heard = []

    class Everything(Listener):
        def before_write(self, tensor, **_):
            heard.append(tensor.tolist())

        def around_backward(self, call, run):
            heard.append("backward")
            return run()

        def before_pass(self, graph):
            heard.append(len(graph.leaves))

    if is_own:
        monkeypatch.setattr(intercept, "LISTENERS", (*intercept.LISTENERS, lambda *_: Everything()))
    guest = contextlib.nullcontext() if is_own else listening(Everything())
    with autograd_check(show=False), guest:
        torch.zeros(1).add_(1)
        backward()
    assert heard == [[0.0], "backward", 1]


@pytest.mark.skipif(not READS_SLOTS, reason="nothing waits on this version")
@pytest.mark.parametrize(
    ("event", "ends_waiting"),
    [
        (lambda t: t.requires_grad_(), False),
        (lambda t: t.requires_grad_().register_hook(lambda gradient: None), False),
        (lambda t: setattr(t, "data", t), False),
        (lambda t: setattr(t, "data", t + 1), True),
        (lambda t: t.numpy(), True),
        (lambda t: t.detach_(), True),
    ],
)
def test_only_a_wrapper_that_reads_slots_ends_the_waiting(event, ends_waiting, monkeypatch):
    closed, close = [], Waiting._close
    monkeypatch.setattr(Waiting, "_close", lambda self: closed.append(1) or close(self))
    weight = torch.ones(1, requires_grad=True)
    with autograd_check(show=False):
        for step in range(12):
            loss = weight.exp().sum()
            if step == 10:
                event(torch.ones(1))
            loss.backward()
        assert bool(closed) == ends_waiting
