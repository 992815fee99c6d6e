"""The light check names the writing line, and changes nothing."""

import contextlib
import gc
import operator
import subprocess
import sys
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from inplace_magic import autograd_check
from inplace_magic.torch_compat.versions import READS_SLOTS
from inplace_magic.trace.light.log import LOG
from tests.support import HAS_TORCHSCRIPT, ROOT, Notebook, summary

pytestmark = pytest.mark.skipif(not READS_SLOTS, reason="the light check needs torch 2.11")


def light():
    return autograd_check(show=False, light=True)


def check(program):
    with contextlib.suppress(RuntimeError), light() as report:
        program()
    assert report.complete, report.blind_spots
    return report


def blamed(report):
    return [place.code for finding in report.findings for place in finding.writes]


def saved():
    return torch.ones(3, requires_grad=True).tanh()


def test_it_names_the_line_and_the_tensor_and_points_to_the_full_check():
    def program():
        hidden = saved()
        hidden[0] = 0
        hidden.sum().backward()

    report = check(program)
    assert summary(report) == [("saved-modified", ["hidden[0] = 0"], [])]
    assert "`hidden`, which backward still needs" in report.findings[0].message
    assert "`tanh` keeps this tensor" in report.findings[0].notes[0]
    assert report.fix is None and not report.alternatives and not report.lines
    assert "full check" in report.advice[0] and "looks only when" in report.blind_spots[0]


def test_a_healthy_run_is_not_called_ok():
    report = check(lambda: (saved() * 2).add_(1).sum().backward())
    assert report.ok and report.backward_passes == 1
    assert str(report).startswith("partly checked") and "in-place write" in str(report)


def test_only_writes_after_the_save_and_on_its_counter_are_blamed():
    def program():
        weight, buffer = torch.ones(3, requires_grad=True), torch.zeros(3)
        alias = buffer.data
        for _ in range(3):
            buffer += 1
            alias += 1
        loss = (weight * buffer).sum()
        buffer.detach().mul_(2)
        alias.mul_(2)
        buffer.data.mul_(2)
        loss.backward()

    assert blamed(check(program)) == ["buffer.detach().mul_(2)"]


def test_an_early_write_is_remembered_through_any_number_of_others():
    def program():
        hidden, other = saved(), torch.zeros(3)
        hidden *= 2
        for _ in range(10_000):
            other += 1
        hidden.sum().backward()

    assert blamed(check(program)) == ["hidden *= 2"]


def test_a_write_from_before_the_check_blames_no_line():
    hidden = saved()
    hidden *= 2
    (finding,) = check(lambda: hidden.sum().backward()).findings
    assert not finding.writes and "was not seen" in finding.message


def test_a_write_with_out():
    def program():
        weight, inputs = torch.ones(3, requires_grad=True), torch.ones(3)
        loss = (weight * inputs).sum()
        torch.add(inputs, 1, out=inputs)
        loss.backward()

    assert blamed(check(program)) == ["torch.add(inputs, 1, out=inputs)"]


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizers_step(foreach):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)

    def program(model=model):
        loss = model(torch.ones(1, 2)).sum()
        loss.backward(retain_graph=True)
        optimizer.step()
        loss.backward()

    report = check(program)
    assert blamed(report) == ["optimizer.step()"]
    assert "overwrites `model.1.weight` in place" in str(report)
    # On a GPU these are the only calls that can be heard.
    heard = {entry.operation for entry in LOG.writes_to(model[1].weight)}
    assert ("_foreach_addcdiv_" in heard) == foreach


def test_a_layer_that_writes_is_named_with_its_variable():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.ReLU(inplace=True)

        def forward(self):
            gate = saved()
            return self.act(gate)

    def program():
        net = Net()
        net().sum().backward()

    assert "`nn.ReLU(inplace=True)` at `net.act` overwrites `gate`" in str(check(program))


def test_the_write_and_the_backward_may_be_on_other_threads():
    hidden = saved()

    def write():
        hidden.mul_(2)

    def backward():
        with pytest.raises(RuntimeError):
            hidden.sum().backward()

    with light() as report:
        for task in (write, backward):
            thread = threading.Thread(target=task)
            thread.start()
            thread.join()
    assert blamed(report) == ["hidden.mul_(2)"]


def test_a_fault_inside_a_reentrant_checkpoint_is_one_finding():
    def block(x):
        return x.tanh().mul_(2)

    report = check(lambda: checkpoint(block, saved(), use_reentrant=True).sum().backward())
    assert blamed(report) == ["return x.tanh().mul_(2)"] and report.backward_passes == 1


def leaf_write():
    weight = torch.ones(3, requires_grad=True)
    weight += 1


def inference_write():
    with torch.inference_mode():
        total = torch.ones(3)
    total += 1


def late_view_write():
    whole = saved() * 2
    first, _ = whole.chunk(2)
    whole += 1
    first.sum()


def second_backward():
    loss = saved().sum()
    loss.backward()
    loss.backward()


@pytest.mark.parametrize(
    ("program", "kind", "lines"),
    [
        (leaf_write, "leaf-write", ["weight += 1"]),
        (inference_write, "inference-write", ["total += 1"]),
        (late_view_write, "view-write", ["whole += 1"]),
        (second_backward, "graph-reused", []),
    ],
)
def test_the_other_errors_are_the_same_and_are_explained(program, kind, lines):
    with pytest.raises(RuntimeError) as plain:
        program()
    with pytest.raises(RuntimeError) as watched, light() as report:
        program()
    assert str(watched.value) == str(plain.value)
    assert summary(report) == [(kind, lines, [])]


def test_cells_are_joined():
    with Notebook(extension=False) as notebook:
        notebook.setup("import torch; from inplace_magic import autograd_check")
        opening = "with autograd_check(show=False, light=True) as report:\n    "
        notebook.run(opening + "h = torch.ones(3, requires_grad=True).exp(); h += 1")
        notebook.run(opening + "h.sum().backward()", may_fail=True)
        assert [place.file for place in notebook["report"].findings[0].writes] == ["In[2]"]


def test_a_full_check_inside_a_light_one_sees_all_that_it_would():
    def program():
        hidden = (saved() * 2).relu_()
        hidden += 1
        hidden.sum().backward()

    def full():
        with contextlib.suppress(RuntimeError), autograd_check(show=False) as report:
            program()
        return report.to_dict()

    with light() as outer:
        inside = full()
        check(program)
    assert inside == full() and "hidden += 1" in blamed(outer)


def test_by_needs_the_full_check():
    with pytest.raises(ValueError, match="light"), autograd_check(light=True, by="line"):
        pass


def under_vmap():
    return torch.vmap(torch.func.grad(lambda x: (x * 2).relu_().sum()))(torch.ones(2, 3)).tolist()


def functionalized():
    return torch.func.functionalize(lambda x: x.clone().add_(1))(torch.ones(2)).tolist()


def functionalized_graph():
    function = torch.func.functionalize(lambda x: x.clone().mul_(2))
    return make_fx(function, tracing_mode="fake")(torch.ones(2)).code


def traced():
    if not HAS_TORCHSCRIPT:
        pytest.skip("this PyTorch has no TorchScript")
    return str(torch.jit.trace(lambda x: x.clone().add_(1), torch.ones(2)).code)


def unusual_tensors():
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    kinds = (torch.eye(2).to_sparse(), torch.ones(2, device="meta"), nested)
    return [tensor.mul_(2)._version for tensor in kinds]


def seen_by_overrides():
    seen = []

    class Sub(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Mode():
        torch._foreach_add_([nn.Parameter(torch.ones(2), requires_grad=False)], 1)
        torch.ones(2).as_subclass(Sub).add_(1)
    return seen


def warned():
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.add(torch.ones(2), 1, out=torch.ones(3))
    return [(warning.filename, warning.lineno) for warning in caught]


def numbers_inside_kernels():
    exponents = [torch.arange(3).to(dtype) for dtype in (torch.half, torch.double, torch.uint8)]
    with torch.inference_mode():
        powers = [base**exponent for base in (2, 1.1, 300) for exponent in exponents]
    return [(power.dtype, power.tolist()) for power in powers]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "program",
    [
        under_vmap,
        functionalized,
        functionalized_graph,
        traced,
        unusual_tensors,
        seen_by_overrides,
        warned,
        numbers_inside_kernels,
    ],
)
def test_the_same_as_without_a_check(program):
    plain = program()
    with light() as report:
        watched = program()
    assert watched == plain and report.complete


WITH_NUMBERS = {
    "+=": lambda y: operator.iadd(y, 1),
    "*=": lambda y: operator.imul(y, 0.1),
    "/=": lambda y: operator.itruediv(y, 3),
    "alpha": lambda y: y.sub_(0.3, alpha=2),
    "rounded": lambda y: y.div_(0.3, rounding_mode="floor"),
    "aliases": lambda y: y.subtract_(0.1).multiply_(True).true_divide_(7).divide_(0.3),
    "one element": lambda y: y * y.sum().mul_(0.1).add_(0.1),
    "a tensor": lambda y: y.mul_(y.detach().cos()),
    "copy": lambda y: y * y.detach().clone().copy_(0.1).floor_divide_(0.03),
    "out": lambda y: y * torch.mul(y.detach(), 0.1, out=torch.empty_like(y)),
    "number first": lambda y: y * torch.sub(2, y.detach(), out=torch.empty_like(y)),
    "no derivative": lambda y: y.heaviside_(torch.ones_like(y)),
    "refused": lambda y: y * y.long().mul_(0.5),
}
TRANSFORMS = {
    "grad": torch.func.grad,
    "jacrev": torch.func.jacrev,
    "jacfwd": torch.func.jacfwd,
    "vmap": torch.vmap,
    "functionalize": torch.func.functionalize,
}
# Here a 16-bit number is rounded at another moment, as docs/internals/limits.md says.
NESTED = {"hessian": torch.func.hessian, "vmap of grad": lambda f: torch.vmap(torch.func.grad(f))}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", [*TRANSFORMS, *NESTED])
def test_a_write_with_a_number_inside_a_transform(transform):
    def outcome(write, dtype):
        function = (TRANSFORMS | NESTED)[transform](lambda x: write(x * 2).sin().sum())
        try:
            result = function(torch.tensor([0.3, 1.7, -2.9], dtype=dtype))
        except RuntimeError as error:
            return type(error)
        return result.dtype, result.tolist()

    def outcomes():
        dtypes = [torch.float32, torch.float64] + [torch.bfloat16] * (transform not in NESTED)
        return {(n, d): outcome(write, d) for n, write in WITH_NUMBERS.items() for d in dtypes}

    plain = outcomes()
    with light() as report:
        watched = outcomes()
    assert watched == plain and report.complete


def test_a_compiled_transform_with_such_a_write():
    function = torch.func.grad(lambda x: (x * 2).add_(1).sin().sum())
    with light():
        watched = torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(2))
    assert torch.equal(watched, function(torch.ones(2)))


def test_a_sample_of_pytorchs_own_operator_tests():
    command = [sys.executable, "-m", "tests.operator_sweep", "--every", "7", "--light"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "same behaviour" in done.stdout, done.stdout + done.stderr


def test_it_keeps_no_memory_alive_and_does_not_grow():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))
    optimizer = torch.optim.Adam(model.parameters())

    def held_after(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
        gc.collect()
        return len(gc.get_objects())

    with light():
        storage = weakref.ref(torch.ones(3).add_(1).untyped_storage())
        assert storage() is None
        early, late = held_after(20), held_after(300)
    assert late - early < 30


def test_the_dispatcher_is_left_as_it_was():
    def state():
        names = ("add_.Tensor", "add.out", "_foreach_add_.Scalar")
        tables = [torch._C._dispatch_dump_table(f"aten::{name}") for name in names]
        return tables, torch.autograd._engine_run_backward, warnings._showwarnmsg

    before = state()
    with light(), torch._dispatch.python.enable_python_dispatcher():
        torch._foreach_add_([torch.ones(1)], 1)
    assert state() == before
    assert not torch.ops.aten._foreach_add_.Scalar._dispatch_cache


WRITING_MEANWHILE = """
import threading, torch
from inplace_magic import autograd_check
total, done = torch.zeros(1), threading.Event()
def write():
    count = 0
    while not done.is_set():
        total.add_(1)
        count += 1
    print(count == total._version)
thread = threading.Thread(target=write)
thread.start()
for _ in range(30):
    with autograd_check(show=False, light=True):
        done.wait(0.002)
done.set()
"""


def test_a_thread_may_be_writing_while_a_check_begins_and_ends():
    done = subprocess.run([sys.executable, "-c", WRITING_MEANWHILE], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
