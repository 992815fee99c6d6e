"""`--steps`, announcements and signals."""

import os
import signal
import textwrap
from itertools import count

import pytest
import torch

from inplace_magic.cli import steps
from inplace_magic.cli.steps import StepLimit, StepsDone

ENDLESS = """
import itertools, torch
w = torch.ones(3, requires_grad=True)
def step(fault=True):
    h = w.exp()
    if fault:
        h.data += 1
    h.sum().backward()
"""


def leaf():
    return torch.ones(1, requires_grad=True)


def plain(log):
    optimizer = torch.optim.SGD([w := leaf()], 0.1)
    for _ in count():
        w.backward()
        optimizer.step()
        log.append("step")


def accumulating(log):
    optimizer = torch.optim.SGD([w := leaf()], 0.1)
    for batch in count(1):
        w.backward()
        if batch % 8 == 0:
            optimizer.step()
            log.append("step")


def adversarial(log):
    critic, generator = (torch.optim.SGD([leaf()], 0.1) for _ in range(2))
    for _ in count():
        leaf().backward()
        critic.step()
        leaf().backward()
        generator.step()
        log.append("step")


def with_a_closure(log):
    optimizer = torch.optim.LBFGS([w := leaf()], 0.1)

    def closure():
        loss = (w**4).sum()
        loss.backward()
        return loss

    for _ in count():
        optimizer.step(closure)
        log.append("step")


def with_a_new_optimizer_each_time(log):
    w = leaf()
    for _ in count():
        w.backward()
        torch.optim.SGD([w], 0.1).step()
        log.append("step")


@pytest.mark.parametrize(
    "train", [plain, accumulating, adversarial, with_a_closure, with_a_new_optimizer_each_time]
)
def test_steps_are_whole_iterations(train):
    log = []
    with pytest.raises(StepsDone), StepLimit(3, pytest.fail).counting():
        train(log)
    assert len(log) == 3


def test_an_optimizer_that_never_steps_is_not_waited_for_without_end(monkeypatch):
    monkeypatch.setattr(steps, "LONGEST_ACCUMULATION", 10)
    optimizer = torch.optim.SGD([w := leaf()], 0.1)
    with pytest.raises(StepsDone), StepLimit(3, pytest.fail).counting():
        for _ in count():
            w.backward()
    assert w.grad == 13 and optimizer


def test_without_an_optimizer_backward_calls_count(project):
    project.write(train=ENDLESS + "for n in itertools.count():\n    step(n > 3)\n    print(n)")
    done = project.check("--steps", "3", "--strict", "train.py")
    assert (done.returncode, done.stdout.split()) == (0, ["0", "1", "2"])
    assert "after 3 training steps" in done.stderr and "ok:" in done.stderr


@pytest.mark.parametrize(
    "loop",
    [
        "while True:\n    try: step()\n    except: pass",
        "from threading import *\nThread(target=Event().wait).start()\nwhile True: step()",
    ],
)
def test_a_script_that_resists_is_still_ended(project, loop):
    project.write(train=ENDLESS + loop)
    done = project.check("--steps", "2", "--strict", "train.py")
    assert done.returncode == 1 and done.stderr.count("error[silent-write]") == 1


@pytest.mark.parametrize(
    ("number", "flags", "send"),
    [
        (signal.SIGTERM, [], os.kill),
        (signal.SIGINT, [], os.kill),
        (signal.SIGTERM, ["--fix"], os.kill),
        (signal.SIGINT, ["--verify"], os.killpg),
    ],
)
def test_a_finding_is_announced_at_once_and_survives_a_signal(project, number, flags, send):
    project.write(train=ENDLESS + "try:\n    while True: step()\nfinally:\n    print('finally')")
    source = project.read("train.py")
    process = project.start("-m", "inplace_magic", *flags, "--json", "report.json", "train.py")
    announced = process.stderr.readline()
    assert "silent-write in backward pass 1" in announced and "line 7 of train.py" in announced
    send(process.pid, number)
    done = project.finish(process)
    assert done.returncode == -number and "in backward pass" not in done.stderr
    assert done.stdout == "finally\n" * (number == signal.SIGINT)  # as without the check
    assert "error[silent-write]" in done.stderr and project.read("train.py") == source
    assert [finding["kind"] for finding in project.report()["findings"]] == ["silent-write"]


def test_an_error_that_the_script_catches_is_announced_too(project):
    caught = "try: w.exp().add_(1).sum().backward()\nexcept RuntimeError: pass\n"
    project.write(train=ENDLESS + caught + "__import__('time').sleep(600)")
    process = project.start("-m", "inplace_magic", "train.py")
    assert "saved-modified in backward pass 1" in process.stderr.readline()


def test_the_scripts_own_sigterm_handler_decides(project):
    handler = """
    import os, signal
    earlier = signal.signal(signal.SIGTERM, lambda *got: callable(earlier) and earlier(*got))
    os.kill(os.getpid(), signal.SIGTERM)
    step()
    print("went on")
    """
    project.write(train=ENDLESS + textwrap.dedent(handler))
    done = project.check("train.py")
    assert (done.returncode, done.stdout) == (0, "went on\n") and "error[" in done.stderr
