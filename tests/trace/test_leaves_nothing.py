"""After a check, the process is as if it had never run."""

import json
import subprocess
import sys
import types

import pytest
import torch

from inplace_magic import autograd_check
from inplace_magic.torch_compat.patching import wrapped

# Everything happens for the first time in the block: imports, compilations and cached lookups.
WORKLOAD = """
import contextlib, gc, json, sys, warnings
import torch
from torch import nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)

def loss(model, x):
    hidden = F.max_pool1d(Double.apply(model(x))[None], 2)[0]
    return F.cross_entropy(hidden, torch.tensor([0, 1, 0])) + torch.linalg.norm(hidden)

def workload():
    import torch._dynamo, torch.export
    torch._dynamo.reset()
    results = []
    ways = (loss, torch.compile(loss, backend="aot_eager"),
            lambda *args: checkpoint(loss, *args, use_reentrant=False))
    for way in ways:
        torch.manual_seed(0)
        model, x = nn.Linear(4, 4), torch.randn(3, 4).requires_grad_()
        way(model, x).backward()
        torch.optim.Adam(model.parameters()).step()
        results += [x.grad.tolist(), model.weight.data.numpy().tolist()]
    results.append(torch.export.export(model, (x,)).run_decompositions().graph_module.code)
    overridable = torch.overrides.get_overridable_functions()[torch.Tensor]
    return [*results, torch.Tensor.requires_grad_ in overridable]

def ours():
    # Functions and objects of the package that another module, or one of its tables, holds.
    def is_ours(value):
        value = value.__func__ if type(value) in (staticmethod, classmethod) else value
        if type(value) is type(ours):
            return "inplace_magic" in value.__globals__.get("__name__", "")
        return str(type(value).__module__).startswith("inplace_magic.trace")
    for name, module in list(sys.modules.items()):
        for key, value in () if name.startswith("inplace_magic") else vars(module).items():
            inner = vars(value) if issubclass(type(value), type) else value
            is_table = type(inner) in (dict, type(vars(type)))
            held = [value, *inner, *inner.values()] if is_table else [value]
            if "main__" not in name and any(map(is_ours, held)):
                yield f"{name}.{key}"

warnings.simplefilter("ignore")
from inplace_magic import autograd_check
with autograd_check(show=False) if sys.argv[1] == "checked" else contextlib.nullcontext():
    first = workload()
tables = [torch._C._dispatch_dump_table(f"aten::{name}") for name in ("linear", "linalg_norm")]
print(json.dumps([first, workload(), tables, list(ours())]))
"""


def test_a_varied_workload_is_the_same_in_and_after_a_check():
    def run(way):
        done = subprocess.run([sys.executable, "-c", WORKLOAD, way], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    checked = run("checked")
    assert checked == run("plain") and checked[-1] == []


def test_whoever_picked_up_a_wrapper_gets_the_real_function_back():
    library = types.ModuleType("library")
    real = library.function = lambda: 1
    with wrapped(library, "function", lambda original: lambda: original() + 1):
        picked = library.function
        table, listed, members = {picked: picked}, [picked], {picked}
        holder, kind = types.SimpleNamespace(f=picked), type("Kind", (), {"f": picked})
        assert kind.f() == 2

        def closure():
            return picked

    assert (table, listed, members) == ({real: real}, [real], {real})
    assert holder.f is kind.f is closure() is real


CALLS = {
    "numpy": lambda t: t.numpy(),
    "requires_grad_": lambda t: t.requires_grad_(),
    "apply_": lambda t: t.apply_(abs),
    "map_": lambda t: t.map_(t, max),
    "dlpack": lambda t: t.__dlpack__(),
    "data": lambda t: t.data,
    "data =": lambda t: setattr(t, "data", torch.ones(2)),
    "as_subclass": lambda t: t.as_subclass(torch.Tensor),
    "parameter": torch.nn.Parameter,
    "constructors": lambda t: (torch.Tensor([1.0]), torch.from_numpy(t.numpy())),
    "linear": lambda t: torch.nn.functional.linear(t, t[None].requires_grad_()).exp().backward(),
}


@pytest.mark.parametrize("name", CALLS)
def test_torch_function_receives_what_it_would_without_a_check(name):
    seen = []

    class Sub(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    def calls():
        seen.clear()
        CALLS[name](torch.ones(2).as_subclass(Sub))
        with Mode():
            CALLS[name](torch.ones(2))
        return list(seen)

    plain = calls()
    with autograd_check(show=False):
        assert calls() == plain


def test_a_stand_in_that_a_mock_puts_back_late_still_works():
    with pytest.MonkeyPatch.context() as patch, autograd_check(show=False):
        patch.setattr(torch.Tensor, "numpy", None)
    with autograd_check(show=False):
        assert torch.ones(1).numpy() == 1
    assert vars(torch.Tensor).get("numpy") is None
