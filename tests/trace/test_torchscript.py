"""TorchScript records and computes the same under a check, and our wrappers do not show."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

from inplace_magic.torch_compat.torch_api import autograd_dispatch, plain_dispatch
from tests.support import HAS_TORCHSCRIPT, check, summary

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="there is no TorchScript")


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Numbers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        h = self.linear(x / 255) * 2
        h += 0.5
        h[0] = 1
        return torch.where(h > 0, 1 - h, 0.1) ** 2 / x.size(0) + (x.half() * 0.1 + 2) % 2


class Intercepted(Numbers):
    def forward(self, x):
        h = Double.apply(self.linear(x / 255))
        h.register_hook(lambda gradient: gradient * 3)
        return h * x.clone().requires_grad_() + h.detach().numpy().sum().item()


def traced(model, x):
    return torch.jit.trace(model, x, check_trace=not isinstance(model, Intercepted))


def frozen(model, x):
    return torch.jit.freeze(torch.jit.trace(model, x))


def scripted(model, x):
    return torch.jit.script(model)


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 8)


def outcome(make, convert):
    torch.manual_seed(0)
    x = torch.randn(3, 2, 4, requires_grad=True)
    with warnings.catch_warnings(record=True, action="always") as warned:
        model = convert(make().eval(), x)
    results = [model(x) for _ in range(3)]  # the third call runs an optimised graph
    sum(results).sum().backward()
    operators = [node.kind() for node in model.inlined_graph.nodes()]
    said = [str(each.message) for each in warned if each.category is torch.jit.TracerWarning]
    return [each.tolist() for each in (*results, x.grad)], operators, said


@needs_torchscript
@pytest.mark.parametrize(
    ("make", "convert"),
    [
        (Numbers, traced),
        (Numbers, frozen),
        (Numbers, scripted),
        (Intercepted, traced),
        (encoder, traced),
    ],
)
def test_a_model_is_converted_and_runs_as_without_a_check(make, convert):
    seen = []
    report = check(lambda: seen.append(outcome(make, convert)))
    assert seen == [outcome(make, convert)] and report.ok


@needs_torchscript
def test_a_fault_after_a_model_traced_earlier_is_found():
    x = torch.ones(2, 4, requires_grad=True)
    model = torch.jit.trace(lambda x: (x / 255 * 2).exp(), x, check_trace=False)

    def program():
        h = model(x)
        h += 1
        h.sum().backward()

    assert summary(check(program)) == [("saved-modified", ["h += 1"], ["h = model(x)"])]


@pytest.mark.parametrize(
    "name", ["numpy", "__dlpack__", "apply_", "requires_grad_", "detach_", "register_hook"]
)
def test_a_bound_method_that_we_wrap_can_be_pickled(name):
    made = []

    def program():
        method = getattr(torch.ones(2), name)
        made.extend([pickle.dumps(method), copy.copy(method).__name__, pickle.dumps(Double.apply)])

    check(program)
    assert pickle.loads(made[0]).__name__ == made[1] == name
    assert pickle.loads(made[2]) == Double.apply


@pytest.mark.parametrize("guard", [plain_dispatch, autograd_dispatch])
def test_our_guards_switch_no_devices_autocast_on(guard):
    devices = ("cpu", "cuda", "mps", "xpu", "hpu", "xla")
    with torch.autocast("cpu"), guard():
        assert [device for device in devices if torch.is_autocast_enabled(device)] == []
