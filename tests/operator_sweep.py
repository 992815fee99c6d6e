"""Runs PyTorch's own operator samples with and without a check.

    python -m tests.operator_sweep [--every N] [--samples N] [--only NAME] [--light]

A program of its own, because importing `torch.testing._internal` changes global flags.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from inplace_magic import autograd_check

NEEDED_AGREEMENT = 99.5
VARIANTS = {
    "float": (torch.float32, contextlib.nullcontext),
    "complex": (torch.complex64, contextlib.nullcontext),
    "non-contiguous": (torch.float32, contextlib.nullcontext),
    "in-place": (torch.float32, contextlib.nullcontext),
    "out": (torch.float32, torch.no_grad),
    "no-grad": (torch.float32, torch.no_grad),
    "inference": (torch.float32, torch.inference_mode),
}


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def samples(op, dtype, count):
    if dtype not in op.supported_dtypes("cpu") or "empty" in op.name:  # uninitialised memory
        return []
    needs_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    found = op.sample_inputs("cpu", dtype, requires_grad=needs_grad)
    filled = (s for s in found if all(t.numel() for t in tensors((s.input, s.args))))
    return list(itertools.islice(filled, count))


def fresh(sample):
    def copy(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    torch.manual_seed(0)
    return tree_map_only(torch.Tensor, copy, ((sample.input, *sample.args), sample.kwargs))


def backward(outputs):
    roots = [output for output in outputs if output.requires_grad]
    torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])


def behaviour(op, sample, variant, surrounding):
    args, kwargs = fresh(sample.noncontiguous() if variant == "non-contiguous" else sample)
    if variant == "non-contiguous":
        args = tree_map_only(torch.Tensor, spread_out, args)
    inputs, function = tensors((args, kwargs)), op
    if variant == "in-place":
        function, args = op.inplace_variant, (args[0].clone(), *args[1:])
    if variant == "out":
        with torch.no_grad(), contextlib.suppress(Exception):
            kwargs["out"] = tree_map_only(torch.Tensor, torch.zeros_like, op(*args, **kwargs))
    outputs, error = [], None
    with surrounding() as report:
        try:
            with VARIANTS[variant][1]():
                outputs = tensors(function(*args, **kwargs))
            backward(outputs)
        except Exception as raised:
            error = (type(raised), str(raised).partition("\n")[0])
    if report is not None and not report.complete:
        error = report.blind_spots
    gradients = [t.grad for t in inputs if t.is_leaf]
    versions = [None if t.is_inference() else t._version for t in (*inputs, *outputs)]
    views = [t._is_view() for t in outputs]
    return {"error": error, "versions": versions, "views": views}, [*inputs, *outputs, *gradients]


def spread_out(tensor):
    if tensor.layout is not torch.strided:
        return tensor
    wide = torch.stack([tensor.detach()] * 2, dim=-1)
    return wide[..., 0].detach().requires_grad_(tensor.requires_grad)


def difference(first, second):
    for key, value in first[0].items():
        if value != second[0][key]:
            return f"{key}: {value} became {second[0][key]}"
    try:
        torch.testing.assert_close(first[1], second[1], rtol=0, atol=0, equal_nan=True)
    except (AssertionError, TypeError, ValueError) as error:
        return "values: " + " ".join(str(error).split())[:150]
    return None


def sweep_sameness(ops, count, light):
    runs, differing = 0, []
    watched = functools.partial(checked, light)
    for op, (variant, (dtype, _)) in itertools.product(ops, VARIANTS.items()):
        if variant == "in-place" and op.inplace_variant is None:
            continue
        if variant == "out" and not (light and op.supports_out):
            continue
        for sample in samples(op, dtype, count):
            layouts = {tensor.layout for tensor in tensors((sample.input, sample.args))}
            if variant != "float" and layouts - {torch.strided}:
                continue
            plain = behaviour(op, sample, variant, contextlib.nullcontext)
            found = difference(plain, behaviour(op, sample, variant, watched))
            # Some kernels do not repeat their own last bits.
            again = (behaviour(op, sample, variant, contextlib.nullcontext) for _ in range(8))
            runs += 1
            if found and not any(difference(plain, other) for other in again):
                differing.append(f"{op.full_name} ({variant}): {found}")
    return runs, differing


def checked(light=False):
    return autograd_check(show=False, light=light)


def forward_and_bump(op, sample, index):
    args, kwargs = fresh(sample)
    outputs = tensors(op(*args, **kwargs))
    target = [*tensors((args, kwargs)), *outputs][index].detach()
    target.copy_(target.clone())
    return outputs


def sweep_oracle(ops, count):
    programs, disagreeing = 0, []
    for op in (op for op in ops if op.supports_autograd):
        for sample in samples(op, torch.float32, count):
            operands = len(tensors((sample.input, sample.args, sample.kwargs)))
            for index in range(operands + 1):
                raises = False
                try:
                    backward(forward_and_bump(op, sample, index))
                except (RuntimeError, IndexError) as error:
                    raises = "modified by an inplace operation" in str(error)
                    if not raises:
                        continue  # the write itself is refused, or there is no backward
                with checked() as report:
                    outputs = forward_and_bump(op, sample, index)
                programs += 1
                if raises == report.ok:
                    what = "missed" if raises else "false alarm"
                    disagreeing.append(f"{op.full_name}, tensor {index}: {what}")
                del outputs
    return programs, disagreeing


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--every", type=int, default=1, help="take every Nth operator")
    parser.add_argument("--samples", type=int, default=1, help="samples for each operator")
    parser.add_argument("--only", default="", help="operators whose name contains this")
    parser.add_argument("--light", action="store_true", help="hold the light check to it")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.freeze()  # each warning runs a collection, which need not walk the operator database
    ops = [op for op in op_db[:: options.every] if options.only in op.full_name]

    runs, differing = sweep_sameness(ops, options.samples, options.light)
    print(*differing, f"same behaviour: {runs - len(differing)} of {runs} runs", sep="\n")
    if options.light:  # it predicts no error, so there is nothing to hold to the oracle
        return int(bool(differing))
    programs, disagreeing = sweep_oracle(ops, options.samples)
    agreement = 100 * (1 - len(disagreeing) / programs)
    print(*disagreeing, f"oracle: {programs - len(disagreeing)} of {programs} programs", sep="\n")
    return int(bool(differing) or agreement < NEEDED_AGREEMENT)


if __name__ == "__main__":
    sys.exit(main())
