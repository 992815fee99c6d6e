"""Programs in which a careless look is fatal. Each runs in a child, with and without a check."""

import mmap
import multiprocessing
import tempfile

import numpy as np
import pytest
import torch
from torch.utils._mode_utils import no_dispatch

from inplace_magic import autograd_check

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def leaf(size=3, **options):
    return torch.ones(size, requires_grad=True, **options)


@program
def hooks_registered_on_a_slot():
    x = leaf()
    h = x * 3
    y = h.sin()
    y.grad_fn._raw_saved_self.register_hooks(lambda t: t.half(), lambda t: t.float())
    h.add_(1)
    return y, torch.autograd.grad(y.sum(), x, retain_graph=True)[0].tolist()


@program
def a_pack_hook_that_raises():
    x = leaf()
    y = x.sin()
    errors = []
    for pack in (lambda t: t.view(7), lambda t: t):
        with pytest.raises(RuntimeError) as raised:
            y.grad_fn._raw_saved_self.register_hooks(pack, lambda t: t.view(7))
        errors.append(str(raised.value))
    with pytest.raises((TypeError, RuntimeError)):
        y.sum().backward()
    return None, errors


@program
def stale_replayed_views():
    results = []
    for view in (torch.real, torch.conj, lambda t: t[0], lambda t: t.chunk(2)[0]):
        for is_input in (False, True):
            r, x = leaf(2, dtype=torch.cfloat), torch.ones(2, dtype=torch.cfloat)
            with torch.autograd._force_original_view_tracking(True):
                v = view(x)
                x.add_(r)
            try:
                root, target = (x, v) if is_input else (v, r)
                results.append(torch.autograd.grad(root, target, torch.ones_like(root)))
            except RuntimeError as error:
                results.append(str(error)[:40])
    return None, repr(results)


@program
def reentrant_dispatch():
    made = []

    class Sub(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            with torch.overrides.enable_reentrant_dispatch():
                made.append(leaf().exp().grad_fn.name())
            with no_dispatch():
                return func(*args, **(kwargs or {}))

    torch.Tensor._make_subclass(Sub, torch.ones(1)) + 1
    return None, made


@program
def a_saved_map_is_closed():
    memory = mmap.mmap(-1, 1 << 20)
    y = leaf(1) * torch.frombuffer(memory, dtype=torch.float32)
    y.sum()
    memory.close()
    total = y.sum().item()
    return y, total


@program
def a_saved_maps_file_is_cut_short():
    with tempfile.TemporaryFile() as file:
        y = leaf(1) * torch.from_numpy(np.memmap(file, "f", "w+", shape=(1 << 18,)))
        y.sum()
        file.truncate(0)
        total = y.sum().item()
    return y, total


@program
def saved_tensors_without_memory():
    x, freed = leaf(), torch.ones(3)
    y = x * torch._efficientzerotensor(3) + x * freed
    freed.untyped_storage().resize_(0)
    freed.data = torch.ones(3)
    return None, y.tolist()


@program
def a_huge_expanded_operand():
    huge = torch.from_numpy(np.ones(1, "f")).expand(1 << 40)
    return None, torch.gather(huge.requires_grad_(), 0, torch.tensor([0])).tolist()


def outcome(function, is_checked):
    def run():
        if is_checked:
            with autograd_check(show=False) as report:
                kept = function()
            assert report.complete and report.ok, str(report)
        else:
            kept = function()
        sending.send(kept[1:])

    receiving, sending = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    assert child.exitcode == 0
    return receiving.recv()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_it_ends_as_it_does_without_a_check(function):
    assert outcome(function, True) == outcome(function, False)
