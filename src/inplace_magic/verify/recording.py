"""Notes what a run computes, for comparing it with another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from inplace_magic.source.live_objects import is_a, live_instances, own_attributes
from inplace_magic.source.variables import Survey
from inplace_magic.torch_compat.raw_memory import can_read
from inplace_magic.torch_compat.torch_api import is_plain, storage_of, unobserved
from inplace_magic.trace.fingerprint import Fingerprint
from inplace_magic.verify.outcome import Pass, Results

# This gives a stand-in that needs no copy, for a tensor whose memory the run has only read.
Unchanged = Callable[[Tensor], Tensor | None]


class Recording:
    """A recording is told of each backward pass and step of one run, and makes its `Results`."""

    def __init__(self) -> None:
        self._results = Results()
        self._leaves: dict[int, tuple[Tensor, Tensor]] = {}
        self._stepped: set[int] = set()

    def note_backward(
        self, code: str, roots: list[Tensor], leaves: list[Tensor], returned: list[Tensor]
    ) -> None:
        self._results.passes.append(Pass(code, list(map(_copy, roots)), list(map(_copy, returned))))
        for leaf in leaves:
            if id(leaf) not in self._leaves:
                self._leaves[id(leaf)] = (leaf, _digest(leaf))

    def note_step(self, optimizer: Optimizer, *_: object) -> None:
        with unobserved():
            gradients = (parameter.grad for parameter in _parameters(optimizer))
            self._results.steps.append([None if g is None else _sketch(g) for g in gradients])
            self._stepped.update(map(id, _parameters(optimizer)))

    def finish(
        self, namespace: dict[str, Any], existed: Callable[[Tensor], bool], unchanged: Unchanged
    ) -> Results:
        """Add the values and gradients that the run ended with, and return all results."""
        optimizers = live_instances(Optimizer)
        held = {id(parameter) for optimizer in optimizers for parameter in _parameters(optimizer)}
        with unobserved():
            paths = self._note_variables(namespace, unchanged)
            results = self._results
            for key, leaf, first_digest in self._keyed_leaves(paths, existed):
                results.labels[key] = paths.get(id(leaf), "a parameter")
                results.values[key] = _kept(leaf, unchanged)
                results.gradients[key] = None if leaf.grad is None else _kept(leaf.grad, unchanged)
                if not torch.equal(first_digest, _digest(leaf)):
                    results.updated.add(key)
                elif id(leaf) in held and id(leaf) not in self._stepped:
                    results.waiting.add(key)
        self._leaves.clear()
        return results

    def _note_variables(self, namespace: dict[str, Any], unchanged: Unchanged) -> dict[int, str]:
        """Keep each tensor that a variable leads to, and return their paths by their ids."""
        paths: dict[int, str] = {}
        for path, _, value in Survey(namespace).found:
            if is_a(value, Tensor) and _is_readable(value):
                paths.setdefault(id(value), path)
                self._results.values[path] = _kept(value, unchanged)
        return paths

    def _keyed_leaves(
        self, paths: dict[int, str], existed: Callable[[Tensor], bool]
    ) -> Iterator[tuple[Hashable, Tensor, Tensor]]:
        """Yield each leaf and its first digest, after a key that is the same in every run."""
        unnamed: Counter[torch.Size] = Counter()
        for leaf, digest in self._leaves.values():
            if existed(leaf):
                yield id(leaf), leaf, digest
            elif id(leaf) in paths:
                yield paths[id(leaf)], leaf, digest
            else:  # leaves inside functions have no path, so their order tells them apart
                unnamed[leaf.shape] += 1
                yield (leaf.shape, unnamed[leaf.shape]), leaf, digest


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    groups = own_attributes(optimizer).get("param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def _kept(tensor: Tensor, unchanged: Unchanged) -> Tensor:
    alias = unchanged(tensor) if is_plain(tensor) else None
    return _copy(tensor) if alias is None else alias


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to("cpu", copy=True)


def _is_readable(tensor: Tensor) -> bool:
    if not is_plain(tensor) or is_lazy(tensor) or (storage := storage_of(tensor)) is None:
        return False
    return can_read(storage) and bool(storage.nbytes() or not tensor.numel())


def _digest(leaf: Tensor) -> Tensor:
    """Return enough of a leaf to tell later whether it was updated."""
    values = leaf.detach().resolve_conj() if is_plain(leaf) else _copy(leaf)
    return Fingerprint(values, may_copy=False).values.cpu()


def _sketch(gradient: Tensor) -> Tensor:
    """Return a few numbers that change with any element. A copy for each step is too much."""
    flat = gradient.detach().to_dense().flatten()
    weights = torch.arange(len(flat), device=flat.device, dtype=torch.float32).cos()
    return torch.stack([flat.abs().sum(), flat.sum(), (flat * weights).sum().to(flat.dtype)]).cpu()
