import gc
import multiprocessing
import subprocess
import sys
import threading
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.utils.flop_counter import FlopCounterMode

from inplace_magic import autograd_check
from inplace_magic import check as check_module
from inplace_magic.trace import backward, intercept, mode, recorder, saves, stack, tracer
from tests.support import ROOT, check, summary

PATCHED = (
    torch.Tensor,
    torch.autograd,
    torch.utils,
    sys.modules["torch.optim.adam"],
    _SingleLevelFunction,
    torch.autograd.Function,
    BackwardCFunction,
    threading.Thread,
    ThreadPoolExecutor,
    warnings,
)


def global_state():
    return (
        [
            {k: v for k, v in vars(owner).items() if not isinstance(v, type(sys))}
            for owner in PATCHED
        ],
        torch._C._len_torch_dispatch_stack(),
        torch._C._dispatch_has_kernel_for_dispatch_key("aten::linear", "AutogradCPU"),
        sys.gettrace(),
        sys._getframe(1).f_trace,
    )


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("during_backward", [False, True])
def test_everything_is_undone_on_every_exit(ending, during_backward):
    def end(*_):
        if ending:
            raise ending

    before = global_state()
    x = torch.ones(2, requires_grad=True)
    x.register_hook(end)
    try:
        with autograd_check(show=False) as report:
            y = (x * torch.from_numpy(np.ones(2, "float32"))).sum()
            assert global_state() != before
            y.backward() if during_backward else end()
    except (ValueError, KeyboardInterrupt, SystemExit) as raised:
        assert type(raised) is ending
        assert report.stopped_by == (None if ending is SystemExit else ending.__name__)
    assert global_state() == before
    assert report.operations > 0


def test_a_mode_that_the_block_leaves_on_stays_on():
    with autograd_check(show=False):
        counter = FlopCounterMode(display=False).__enter__()
    torch.ones(2, 2) @ torch.ones(2, 2)
    counter.__exit__(None, None, None)
    assert counter.get_total_flops() == 16
    assert torch._C._len_torch_dispatch_stack() == 0


def test_tensors_die_when_they_would_without_a_check():
    def function():
        y = torch.ones(9, requires_grad=True).exp()
        y[0].clone().add_(1)  # makes the tracer read this frame's variables
        tensor, storage = weakref.ref(y), weakref.ref(y.untyped_storage())
        z = y * y
        del y
        assert storage() is not None
        z.sum().backward()
        assert (tensor(), storage()) == (None, None)
        last = z.exp()
        storage = weakref.ref(last.untyped_storage())
        del last
        assert storage() is None

    gc.disable()
    try:
        with autograd_check(show=False):
            function()
    finally:
        gc.enable()


def test_a_report_keeps_no_tensor_alive():
    references = []

    def fault():
        y = torch.ones(9, requires_grad=True).exp()
        references.append(weakref.ref(y.untyped_storage()))
        y.add_(1).sum().backward()

    report = check(fault)
    gc.collect()
    assert not report.ok and references[0]() is None


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (recorder.Recorder, "_begin_call"),
        (recorder.Recorder, "_await_node"),
        (saves.SaveReader, "adopt"),
        (saves.SaveReader, "read"),
        (backward.BackwardPass, "__init__"),
        (backward.BackwardPass, "finish"),
        (tracer.Tracer, "_conclude"),
        (mode, "describe"),
        (stack.Stack, "document"),
        (intercept.optimizers, "patches"),
        (intercept.numpy.NumpyWatch, "before_operator"),
        (check_module, "diagnose"),
    ],
)
def test_a_fault_of_ours_leaves_the_run_alone(monkeypatch, owner, name):
    def broken(*args, **kwargs):
        raise KeyError("planted")

    monkeypatch.setattr(mode, "OPERATORS", {})  # so that each operator is described anew
    monkeypatch.setattr(owner, name, broken)
    x = torch.ones(2, requires_grad=True)
    x.register_hook(lambda gradient: gradient * 1)
    before = global_state()
    with autograd_check(show=False) as report:
        torch.nn.functional.linear(x * x, torch.ones(1, 2)).sum().backward()
    assert x.grad.tolist() == [2, 2]
    assert not report.complete and global_state() == before
    assert "incomplete" in str(report) and "planted" in str(report) and "ok:" not in str(report)


def test_a_torch_without_a_private_api_gets_one_clear_message(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_get_sequence_nr")
    with pytest.raises(
        RuntimeError, match=r"cannot trace with torch .*_get_sequence_nr is missing"
    ):
        autograd_check().__enter__()
    assert torch._C._len_torch_dispatch_stack() == 0


def test_tracebacks_hold_no_frame_of_ours():
    with pytest.raises(RuntimeError, match="size") as raised, autograd_check(show=False):
        torch.ones(2) + torch.ones(3)
    assert [frame.filename for frame in traceback.extract_tb(raised.tb)] == [__file__]


def test_an_outer_check_learns_what_an_inner_one_found():
    def fault():
        y = torch.ones(2, requires_grad=True).exp()
        y += 1
        y.sum().backward()

    inner = []
    outer = check(lambda: inner.append(check(fault)))
    assert summary(outer) == summary(inner[0]) != []


def test_checks_on_two_threads_keep_apart():
    barrier = threading.Barrier(2)

    def run(writes):
        def program():
            y = torch.ones(2, requires_grad=True).exp()
            barrier.wait()
            if writes:
                y += 1
            barrier.wait()
            y.sum().backward()

        return check(program).ok

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, [True, False])) == [False, True]


def test_loading_and_tracing_do_not_import_dynamo():
    code = (
        "import sys, torch, IPython\n"
        "shell = IPython.InteractiveShell.instance()\n"
        "shell.run_cell('%load_ext inplace_magic')\n"
        "shell.run_cell('%%autograd_check\\nimport torch\\nx = torch.ones(2, requires_grad=True)\\n"
        "y = x.exp()\\ny[0] *= x[1]\\ny.sum().backward()')\n"
        "assert not sys.modules['inplace_magic'].last_report().ok\n"
        "assert not {'torch._dynamo', 'torch.distributed.tensor'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_sample_of_pytorchs_own_operator_tests():
    command = [sys.executable, "-m", "tests.operator_sweep", "--every", "7"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "oracle:" in done.stdout


def test_a_warning_from_a_kernel_names_the_same_line_as_without_a_check():
    def origins():
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.ones(1).var()
        return [(warning.filename, warning.lineno) for warning in caught]

    with autograd_check(show=False):
        checked = origins()
    assert checked == origins() and checked[0][0] == __file__


def test_an_enclosing_check_knows_what_a_nested_one_left_behind():
    weight = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError), autograd_check(show=False) as report:
        with autograd_check(show=False):
            weight.sum().backward()
        weight.exp().add_(1).sum().backward()
    assert "already added to the `.grad` of `weight`" in report.aftermath[0]


def test_an_error_from_an_unseen_backward_is_reported_after_an_earlier_finding():
    weight, factor = torch.ones(2, requires_grad=True), torch.ones(2)

    def program():
        loss = (weight * factor).sum()
        factor.data.add_(1)
        loss.backward()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: weight.exp().add_(1).sum().backward()).result()

    assert [finding.kind for finding in check(program).findings] == [
        "silent-write",
        "saved-modified",
    ]


def test_the_users_code_in_another_process_is_a_blind_spot():
    def unseen(start):
        running = tracer.Tracer()
        running.start()
        start()
        return running.stop(None, {}).unseen

    def in_a_process():
        child = multiprocessing.get_context("fork").Process(target=lambda: None)
        child.start()
        child.join()

    def loading():
        list(torch.utils.data.DataLoader([0], num_workers=1, multiprocessing_context="fork"))

    assert (unseen(in_a_process), unseen(loading)) == ({"process"}, set())
