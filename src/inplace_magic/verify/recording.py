"""Notes what a run computes, for comparing it with another."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from inplace_magic.source.variables import Survey, is_a, own_attributes
from inplace_magic.trace.torch_api import is_plain, unobserved
from inplace_magic.verify.outcome import Pass, Results


class Recording:
    def __init__(self) -> None:
        self._results = Results()
        self._leaves: dict[int, tuple[Tensor, Tensor]] = {}

    def note_backward(
        self, code: str, roots: list[Tensor], leaves: list[Tensor], returned: list[Tensor]
    ) -> None:
        self._results.passes.append(Pass(code, list(map(_copy, roots)), list(map(_copy, returned))))
        for leaf in leaves:
            if id(leaf) not in self._leaves:
                self._leaves[id(leaf)] = (leaf, _copy(leaf))

    def note_step(self, optimizer: Optimizer, *_: object) -> None:
        with unobserved():
            gradients = (parameter.grad for parameter in _parameters(optimizer))
            self._results.steps.append([None if g is None else _sketch(g) for g in gradients])

    def finish(self, namespace: dict[str, Any], existed: Callable[[Tensor], bool]) -> Results:
        results = self._results
        optimizers = (value for value in gc.get_objects() if is_a(value, Optimizer))
        held = {id(parameter) for optimizer in optimizers for parameter in _parameters(optimizer)}
        with unobserved():
            paths: dict[int, str] = {}
            for path, _, value in Survey(namespace).found:
                if is_a(value, Tensor) and is_plain(value):
                    paths.setdefault(id(value), path)
                    results.values[path] = _copy(value)
            # Leaves inside functions have no path: tell them apart by their order.
            order: Counter[object] = Counter()
            for leaf, first in self._leaves.values():
                order[leaf.shape] += id(leaf) not in paths and not existed(leaf)
                key = (
                    id(leaf)
                    if existed(leaf)
                    else paths.get(id(leaf), (leaf.shape, order[leaf.shape]))
                )
                results.labels[key] = paths.get(id(leaf), "a parameter")
                results.values[key] = _copy(leaf)
                results.gradients[key] = None if leaf.grad is None else _copy(leaf.grad)
                if not torch.equal(first, results.values[key]):
                    results.updated.add(key)
                if id(leaf) in held:
                    results.held.add(key)
        self._leaves.clear()
        return results


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    groups = own_attributes(optimizer).get("param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to("cpu", copy=True)


def _sketch(gradient: Tensor) -> Tensor:
    """A few numbers that change with any element: a copy for each step would be too much."""
    flat = gradient.detach().to_dense().flatten()
    weights = torch.arange(len(flat), device=flat.device, dtype=torch.float32).cos()
    return torch.stack([flat.abs().sum(), flat.sum(), (flat * weights).sum().to(flat.dtype)]).cpu()
