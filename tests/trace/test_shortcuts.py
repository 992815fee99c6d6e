"""Long loops and deep recursions take shortcuts, and find the same faults."""

import difflib
import gc
import random
import sys
import weakref

import numpy as np
import pytest
import torch

from inplace_magic import autograd_check
from inplace_magic.source.line_diff import opcodes
from inplace_magic.torch_compat.versions import READS_SLOTS
from inplace_magic.trace import stack
from inplace_magic.trace.intercept import numpy as numpy_watch
from inplace_magic.trace.light.log import LOG
from tests.support import check, summary


def descend(state, calls, at_bottom):
    return descend(state.sin(), calls - 1, at_bottom) + 1 if calls else at_bottom(state)


def test_the_frames_read_grow_with_a_recursion_and_not_with_its_square(monkeypatch):
    read, real = [], stack.is_top_level
    monkeypatch.setattr(stack, "is_top_level", lambda code: read.append(code) or real(code))

    def count(calls):
        read.clear()
        check(lambda: descend(torch.ones(1, requires_grad=True), calls, torch.exp).backward())
        return len(read)

    assert count(400) < 12 * count(40)


def test_a_fault_at_the_bottom_of_a_recursion_has_its_iteration():
    def program():
        for step in range(9):

            def at_bottom(state, is_faulty=step == 7):
                h = state.exp()
                if is_faulty:
                    h += 1
                return h

            descend(torch.ones(1, requires_grad=True), 40, at_bottom).backward()

    report = check(program)
    assert summary(report) == [("saved-modified", ["h += 1"], ["h = state.exp()"])]
    assert "in iteration 8" in str(report)


def test_a_marked_frame_keeps_no_variable_alive_and_bears_a_trace_function():
    states = []

    def at_bottom(state):
        states.append(weakref.ref(state))
        sys.settrace(lambda *event: None)
        return state * 2

    debugger = sys.gettrace()
    gc.disable()
    try:
        with autograd_check(show=False):
            result = descend(torch.zeros(1), 40, at_bottom)
            assert states[0]() is None and result.item() == 40
    finally:
        sys.settrace(debugger)
        gc.enable()


def fill(weight, faulty_row=None):
    states = torch.zeros(30, 2)
    for row in range(1, 30):
        last = states[row - 1] if row == faulty_row else states[row - 1].clone()
        states[row] = torch.tanh(weight @ last + 1)
    states.sum().backward()


def test_a_late_write_of_a_routine_line_is_blamed_and_named():
    weight = torch.ones(2, 2, requires_grad=True)
    report = check(lambda: [fill(weight), fill(weight), fill(weight), fill(weight, 25)])
    line = "states[row] = torch.tanh(weight @ last + 1)"
    assert summary(report) == [("saved-modified", [line], [line])]
    assert "`states" in report.findings[0].message


@pytest.mark.skipif(not READS_SLOTS, reason="the light check needs a newer PyTorch")
def test_the_light_check_logs_no_write_to_a_gradient_on_its_way(monkeypatch):
    logged = []
    monkeypatch.setattr(LOG, "add", lambda operation, *rest: logged.append(operation))
    weight = torch.ones(2, 2, requires_grad=True)
    weight.grad = torch.zeros(2, 2)
    with autograd_check(show=False, light=True):
        fill(weight)
    assert logged == ["copy_"] * 29 + ["add_"]  # the last one goes to `weight.grad`


def test_numpy_is_watched_for_a_number_of_lines_and_not_for_a_time(monkeypatch):
    monkeypatch.setattr(numpy_watch, "FREE_UNITS", 100)

    def program(idle_lines):
        array = np.ones(3, "f")
        product = torch.from_numpy(array) * torch.ones(3, requires_grad=True)
        for _ in range(idle_lines):
            pass
        array[0] = 5
        product.sum().backward()

    (watched,), (unwatched,) = (summary(check(lambda n=n: program(n))) for n in (5, 100))
    assert watched[:2] == ("silent-write", ["array[0] = 5"])
    assert unwatched[:2] == ("silent-write", [])


def test_the_difference_of_two_texts_turns_one_into_the_other(monkeypatch):
    choose = random.Random(0).choices
    for _ in range(200):
        before, after = (choose("abc", k=size) for size in choose(range(6), k=2))
        parts = opcodes(before, after)
        assert [line for _, start, end, _, _ in parts for line in before[start:end]] == before
        built = [before[i:j] if tag == "equal" else after[k:m] for tag, i, j, k, m in parts]
        assert [line for part in built for line in part] == after

    compared, real = [], difflib.SequenceMatcher
    monkeypatch.setattr(
        difflib, "SequenceMatcher", lambda *args, **more: compared.append(args) or real(*args)
    )
    opcodes([*"ab" * 99, "c", *"ab"], [*"ab" * 99, "d", *"ab"])
    assert compared == [(None, ["c"], ["d"])]
