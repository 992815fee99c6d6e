"""What a run computed, and whether two runs agree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from inplace_magic.diagnose.places import counted, listed
from inplace_magic.source.variables import Survey, is_a
from inplace_magic.trace.torch_api import is_plain, unobserved


@dataclass
class Results:
    losses: list[Tensor] = field(default_factory=list)
    returned: list[Tensor] = field(default_factory=list)  # by `autograd.grad`
    values: dict[Hashable, Tensor] = field(default_factory=dict)
    gradients: dict[Hashable, Tensor | None] = field(default_factory=dict)
    labels: dict[Hashable, str] = field(default_factory=dict)
    updated: set[Hashable] = field(default_factory=set)
    _leaves: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def note_backward(
        self, roots: list[Tensor], leaves: list[Tensor], returned: list[Tensor]
    ) -> None:
        self.losses += map(_copy, roots)
        self.returned += map(_copy, returned)
        for leaf in leaves:
            if id(leaf) not in self._leaves:
                self._leaves[id(leaf)] = (leaf, _copy(leaf))

    def collect(self, namespace: dict[str, Any], existed: Callable[[Tensor], bool]) -> None:
        with unobserved():
            paths: dict[int, str] = {}
            for path, _, value in Survey(namespace).found:
                if is_a(value, Tensor) and is_plain(value):
                    paths.setdefault(id(value), path)
                    self.values[path] = _copy(value)
            # Leaves inside functions have no path: tell them apart by their order.
            order: Counter[object] = Counter()
            for leaf, first in self._leaves.values():
                order[leaf.shape] += id(leaf) not in paths and not existed(leaf)
                key = (
                    id(leaf)
                    if existed(leaf)
                    else paths.get(id(leaf), (leaf.shape, order[leaf.shape]))
                )
                self.labels[key] = paths.get(id(leaf), "a parameter")
                self.values[key] = _copy(leaf)
                self.gradients[key] = None if leaf.grad is None else _copy(leaf.grad)
                if not torch.equal(first, self.values[key]):
                    self.updated.add(key)
        self._leaves.clear()


@dataclass
class Agreement:
    gradients: int = 0
    weights: int = 0
    has_loss: bool = False
    largest: float = 0.0
    mismatch: str | None = None

    def __str__(self) -> str:
        parts = [counted(self.gradients, "gradient")] * bool(self.gradients)
        parts += [counted(self.weights, "updated parameter")] * bool(self.weights)
        parts += ["the loss"] * self.has_loss
        return f"{listed(parts)} match the reference, largest difference {self.largest:.2g}"


def compare(
    reference: Results, trial: Results, *, drops_gradients: bool, spares: frozenset[str]
) -> Agreement:
    agreement = Agreement(weights=len(reference.updated))

    def check(label: str, expected: Tensor | None, got: Tensor | None) -> None:
        difference = _difference(expected, got)
        if difference is None:
            agreement.mismatch = agreement.mismatch or label
        else:
            agreement.largest = max(agreement.largest, difference)

    if len(reference.losses) == len(trial.losses):  # a fix may split one backward in two
        agreement.has_loss = bool(reference.losses)
        for expected, got in zip(reference.losses, trial.losses, strict=True):
            check("the loss", expected, got)
    for index, expected in enumerate(reference.returned):
        agreement.gradients += 1
        check("a result of `autograd.grad`", expected, next(iter(trial.returned[index:]), None))
    for key, gradient in reference.gradients.items():
        # What is left in `.grad` after a step has had its effect, or never will.
        is_spent = drops_gradients and (
            key in reference.updated or trial.gradients.get(key) is None
        )
        if not is_spent:
            agreement.gradients += gradient is not None
            check(f"the gradient of `{reference.labels[key]}`", gradient, trial.gradients.get(key))
    for key, value in reference.values.items():
        if key not in spares:
            check(f"`{reference.labels.get(key, key)}`", value, trial.values.get(key))
    return agreement


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to("cpu", copy=True)


def _difference(expected: Tensor | None, got: Tensor | None) -> float | None:
    """The largest difference, or None if it is more than rounding explains."""
    if expected is None or got is None:
        return 0.0 if expected is got else None
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        return None
    if not (expected.is_floating_point() or expected.is_complex()) or expected.numel() == 0:
        return 0.0 if torch.equal(expected, got) else None
    rounding = min(max(100 * torch.finfo(expected.dtype).eps, 1e-10), 1e-2)
    scale = float(expected.abs().nan_to_num(0.0, 0.0, 0.0).max())
    if not torch.allclose(got, expected, rounding, rounding * scale, equal_nan=True):
        return None
    return float((got - expected).abs().nan_to_num(0.0, 0.0, 0.0).max())
