"""Programs that a plain dispatch mode changes. Each must do under a check what it does without."""

import contextlib
import os
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from inplace_magic import autograd_check

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def leaf(*shape, **options):
    return torch.randn(*shape, requires_grad=True, **options)


def gradient_of(function):
    x = leaf(4, 4)
    y = function(x)
    y.sum().backward()
    return y, x.grad


@program
def foreach_step_between_forward_and_backward():
    w = nn.Parameter(torch.ones(2))
    w.grad = torch.ones(2)
    y = (w * w).sum()
    torch.optim.SGD([w], lr=0.5, foreach=True).step()
    y.backward()


@program
def optimizer_versions():
    versions = []
    for options in ({}, {"foreach": True}, {"fused": True}):
        w = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.AdamW([w], **options)
        for kept in (lambda: None, lambda w=w: w * w):
            w.grad, graph = torch.ones(2), kept()
            optimizer.step()
            versions += [w._version, w.detach().clone(), graph is None]
    return versions


@program
def complex_kernels_that_conjugate():
    a = torch.randn(3, 3, dtype=torch.cfloat)
    with torch.inference_mode():
        spectrum = torch.fft.hfft2(torch.randn(4, 4))
    return torch.linalg.pinv(a), torch.linalg.lstsq(a, a.mH, driver="gels").solution, spectrum


@program
def composite_view_in_inference_mode():
    w, x = leaf(2, 2), torch.ones(2, 2)
    y = (w * x).sum()
    with torch.inference_mode():
        x.flatten().add_(1)
    y.backward()


@program
def ctc_lengths_written_later():
    lengths, x = torch.tensor([5]), leaf(5, 1, 4)
    loss = F.ctc_loss(x.log_softmax(2), torch.tensor([[1, 2]]), lengths, torch.tensor([2]))
    lengths.add_(0)
    loss.backward()
    return x.grad


@program
def max_pool1d_result_written():
    with torch.no_grad():
        y = F.max_pool1d(torch.randn(1, 2, 8), 2)
    return y.mul_(leaf(1))


@program
def linear_on_non_contiguous_input():
    x, w = torch.randn(2, 3, 4).transpose(0, 1), torch.randn(4, 4)
    return F.linear(x, w, torch.ones(4))._version, F.linear(x, w, torch.ones(4).double())


@program
def other_algorithms():
    x = torch.tensor([1e-30, 1e-30, 1e30], requires_grad=True)
    x.prod().backward()
    (second,) = torch.autograd.grad(x.prod(), x, create_graph=True)
    return x.grad, second, torch.linalg.svdvals(torch.randn(50, 50))


@program
def value_check_in_forward():
    torch.arange(5.0).quantile(torch.tensor([-0.1]))


@program
def value_check_in_backward():
    torch.linalg.eig(leaf(3, 3, dtype=torch.cfloat))[1].imag.sum().backward()


@program
def gradient_versions_and_stealing():
    x, z, seen = leaf(3), leaf(3), []
    (x.sin() + x.cos()).sum().backward()
    z.register_hook(lambda gradient: seen.append(gradient.data_ptr()))
    z[torch.tensor([0, 0])].sum().backward()
    return x.grad._version, z.grad._version, z.grad.data_ptr() == seen[0]


class Tagged(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        Tagged.calls += 1
        return super().__torch_function__(func, types, args, kwargs)


@program
def subclass_constructor_and_calls():
    Tagged.calls = 0
    y = (Tagged([1.0, 2.0]) * leaf(2)).exp()
    y.clone().add_(1).sum().backward()
    return Tagged.calls, type(y).__name__, y.tolist()


@program
def wrapper_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    x = TwoTensor(torch.ones(2), torch.zeros(2)).requires_grad_()
    x.exp().clone().mul_(2).sum().backward()
    return x.grad.a, x.grad.b


@program
def transformer_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    padding = torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    with torch.no_grad():
        return nn.TransformerEncoder(layer, 1).eval()(torch.randn(2, 3, 8), None, padding)


@program
def compiled_function_stays_compiled():
    runs = []

    def backend(graph, _):
        return lambda *inputs: runs.append(graph.code) or graph(*inputs)

    def function(x):
        y = x.sin() + x.data
        torch._dynamo.graph_break()
        return y.cos() + y.nonzero().sum().item()

    torch.compiler.reset()
    return gradient_of(torch.compile(function, backend=backend)), runs


@program
def compiled_model_and_optimizer():
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    optimizer = torch.optim.Adam(model.parameters())
    result = gradient_of(torch.compile(model, backend="aot_eager", fullgraph=True))
    torch.compile(optimizer.step, backend="eager")()
    return result, model[0].weight


@program
def conditional():
    return gradient_of(
        lambda x: torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))
    )


@program
def function_transforms():
    x, layer = torch.randn(3, 2), nn.Linear(2, 2)
    per_sample = torch.func.vmap(torch.func.grad(lambda t: layer(t).sin().clone().mul_(2).sum()))
    return per_sample(x), torch.func.jacrev(torch.exp)(x[0]), torch.func.jvp(layer, (x,), (x,))


def scripted_and_traced():
    layer = nn.Linear(4, 4)
    return gradient_of(torch.jit.script(layer)), gradient_of(torch.jit.trace(layer, torch.ones(4)))


if hasattr(torch.jit, "script"):  # gone in torch 2.16
    program(scripted_and_traced)


@program
def autocast():
    with torch.autocast("cpu"):
        return gradient_of(lambda x: nn.Linear(4, 4)(x @ x).float().softmax(0))


@program
def checkpoints():
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh())
    return [
        gradient_of(lambda x, form=form: checkpoint(layers, x, use_reentrant=form))
        for form in (True, False)
    ], layers[1].running_mean


@program
def write_through_view_inside_checkpoint():
    def region(x):
        y = x.clone()
        y[0].mul_(x[1]).sigmoid_()
        return y

    return gradient_of(lambda x: checkpoint(region, x, use_reentrant=False))


@program
def saved_on_cpu():
    with save_on_cpu():
        return gradient_of(lambda x: x.exp() @ x)


@program
def anomaly_detection():
    with torch.autograd.detect_anomaly():
        gradient_of(lambda x: x.exp().add_(1))


@program
def flop_counter_inside():
    with FlopCounterMode(display=False) as counter:
        return gradient_of(nn.Linear(4, 4)), counter.get_total_flops()


@program
def loader_workers():
    def collate(_):
        return torch._C._len_torch_dispatch_stack()

    loader = torch.utils.data.DataLoader
    return list(loader([0], num_workers=1, collate_fn=collate, multiprocessing_context="fork"))


@program
def threads():
    results = []
    thread = threading.Thread(target=lambda: results.append(gradient_of(nn.Linear(4, 4))))
    thread.start()
    thread.join()
    return results


@program
def nested_checks():
    with autograd_check(show=False):
        inner = gradient_of(torch.exp)
    return inner, gradient_of(torch.sin)


@program
def unusual_tensors():
    sparse = torch.eye(4).to_sparse().requires_grad_()
    torch.sparse.mm(sparse, leaf(4, 2)).sum().backward()
    table = nn.Embedding(5, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    torch.optim.SGD(table.parameters(), lr=0.1).step()
    nested = [
        torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=layout)
        for layout in (torch.strided, torch.jagged)
    ]
    meta = leaf(3, device="meta").exp().clone().add_(1)
    meta.sum().backward()
    quantized = torch.quantize_per_tensor(torch.randn(3), 0.1, 0, torch.qint8)
    parts = [tensor.requires_grad_().relu().clone().mul_(2).unbind() for tensor in nested]
    return sparse.grad.to_dense(), table.weight, parts, meta.shape, quantized.relu_().int_repr()


@program
def swapped_tensors():
    parameter, activation = leaf(3), leaf(3) * 2
    torch.utils.swap_tensors(activation, torch.ones(3))
    (parameter * parameter).sum().backward()
    torch.utils.swap_tensors(parameter, torch.ones(3))
    return parameter, activation


@program
def data_reshaped_between_passes():
    w = leaf(2)
    (w * 2).sum().backward()
    w.data, w.grad = torch.ones(3), None
    (w * 2).sum().backward()
    return w.grad


@program
def collectives():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        x, y = torch.ones(3), torch.zeros(3)
        distributed.all_reduce(x)
        distributed.all_gather([y], x)
        return x._version, y._version, y
    finally:
        distributed.destroy_process_group()


@torch.library.custom_op("inplace_magic_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


@torch.library.custom_op("inplace_magic_tests::conjugate", mutates_args=[])
def conjugate(x: torch.Tensor) -> torch.Tensor:
    return x.conj() * 1


@program
def custom_operators():
    x = torch.ones(2)
    bump(x)
    return x._version, conjugate(torch.tensor(1j))


@program
def recurrent_layers():
    return [gradient_of(lambda x, kind=kind: kind(4, 3)(x)[0]) for kind in (nn.GRU, nn.LSTM)]


@program
def lazy_module_and_copies():
    import copy

    layer = nn.LazyLinear(2)
    return gradient_of(layer), copy.deepcopy(layer).double().weight


def observe(function, surrounding):
    torch.manual_seed(0)
    with surrounding as report:
        try:
            result = tree_leaves(function())
        except (RuntimeError, TypeError) as error:
            result = [f"{type(error).__name__}: {error}"]
    assert report is None or report.complete, report.blind_spots
    return [(v.dtype, v.tolist()) if isinstance(v, torch.Tensor) else v for v in result]


RAISING = {
    foreach_step_between_forward_and_backward,
    composite_view_in_inference_mode,
    value_check_in_forward,
    value_check_in_backward,
    anomaly_detection,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_the_same_during_and_after_a_check(function):
    before = observe(function, contextlib.nullcontext())
    assert ("Error: " in str(before[0])) == (function in RAISING), before
    assert repr(observe(function, autograd_check(show=False))) == repr(before)
    assert repr(observe(function, contextlib.nullcontext())) == repr(before)


def test_a_flop_counter_outside_counts_the_same():
    def flops(surrounding):
        with FlopCounterMode(display=False) as counter, surrounding:
            gradient_of(nn.Linear(4, 4))
        return counter.get_total_flops()

    assert flops(autograd_check(show=False)) == flops(contextlib.nullcontext()) > 0
