"""Remembers everything a namespace leads to, and puts it back in place."""

from __future__ import annotations

import copy
import random
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from inplace_magic.source.variables import is_a, user_variables
from inplace_magic.trace import torch_api
from inplace_magic.verify.reach import Reach, is_numpy_random, slot_values

SIZE_LIMIT = 2 << 30
Restore = Callable[[], object]


class SnapshotTooLarge(Exception):
    pass


class Snapshot:
    def __init__(self, namespace: dict[str, Any], earlier: Snapshot | None = None) -> None:
        """With `earlier`, covers the same objects: no others can be reached after restoring it."""
        self._namespace = namespace
        self._variables = user_variables(namespace)
        self._reach: Reach = earlier._reach if earlier else Reach(self._variables)
        if self._reach.size > SIZE_LIMIT:
            raise SnapshotTooLarge(
                f"the tensors and arrays in this notebook take {self._reach.size / 2**30:.1f} GiB, "
                f"and a snapshot is limited to {SIZE_LIMIT / 2**30:g} GiB"
            )
        with torch_api.C.DisableTorchFunction():
            tensors = [_remember_tensor(tensor) for tensor in self._reach.tensors]
            storages = [_remember_storage(storage) for storage in self._reach.storages]
            versions = [_remember_version(tensor) for tensor in self._reach.tensors]
        others = [_remember(value) for value in self._reach.others]
        self._steps = [*tensors, *storages, *versions, *others, *_remember_global_state()]

    @property
    def iterators(self) -> set[str]:
        """Names of variables and attributes that hold iterators, which cannot be rewound."""
        return self._reach.iterators

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._reach.seen

    def restore(self, *, keep_new_names: bool = False) -> None:
        with torch_api.C.DisableTorchFunction():
            for step in self._steps:
                step()
        if not keep_new_names:
            for name in user_variables(self._namespace).keys() - self._variables.keys():
                del self._namespace[name]
        self._namespace.update(self._variables)


def _remember_tensor(tensor: Tensor) -> Restore:
    if torch.nn.parameter.is_lazy(tensor):
        return lambda: None
    is_plain = torch_api.is_plain(tensor)
    is_base = torch_api.base_of(tensor) is tensor
    data = tensor.data if is_plain else tensor.detach().clone()
    node = tensor.grad_fn if is_base else None
    with torch.enable_grad():
        link = tensor.clone() if node else None  # a way back into the graph
    requires_grad = tensor.requires_grad
    gradient = tensor.grad if torch_api.is_leaf(tensor) else None
    hooks = {name: dict(table or {}) for name, table in torch_api.hook_tables(tensor).items()}

    def restore() -> None:
        if not tensor.is_inference():
            torch_api.set_data(tensor, data if is_plain else data.clone())
        if is_base and tensor.grad_fn is not node:
            tensor.detach_()
            if link is not None:
                with torch.enable_grad():
                    tensor.requires_grad_(False).copy_(link)
        if torch_api.is_leaf(tensor) and not tensor.is_inference():
            tensor.requires_grad = requires_grad
            tensor.grad = gradient
        for name, table in torch_api.hook_tables(tensor).items():
            if table is not None:
                _refill(table, hooks[name])

    return restore


def _remember_storage(storage: Any) -> Restore:
    contents = storage.clone()

    def restore() -> None:
        if storage.nbytes() < contents.nbytes():
            storage.resize_(contents.nbytes())
        storage[: contents.nbytes()].copy_(contents)

    return restore


def _remember_version(tensor: Tensor) -> Restore:
    version = torch_api.version_of(tensor)
    return lambda: torch_api.set_version(tensor, version) if version >= 0 else None


def _remember(value: Any) -> Restore:
    if is_a(value, dict):
        items = dict(dict.items(value))
        return lambda: _refill(value, items)
    if is_a(value, (list, deque, bytearray, set)):
        kind: Any = next(k for k in (list, deque, bytearray, set) if is_a(value, k))
        members = list(kind.__iter__(value))
        add = kind.update if kind is set else kind.extend
        return lambda: (kind.clear(value), add(value, members))
    if is_a(value, types.CellType):
        contents = value.cell_contents
        return lambda: setattr(value, "cell_contents", contents)
    if is_a(value, random.Random):
        state = value.getstate()
        return lambda: value.setstate(state)
    if is_numpy_random(value) and hasattr(value, "bit_generator"):
        bits = copy.deepcopy(value.bit_generator.state)
        return lambda: setattr(value.bit_generator, "state", bits)
    if is_a(value, torch.Generator) or is_numpy_random(value):
        seed = value.get_state()
        return lambda: value.set_state(seed)
    if hasattr(type(value), "__array_interface__"):
        elements = value.copy()
        return lambda: (
            value.flags.writeable and value.__setitem__(..., elements.reshape(value.shape))
        )
    return _remember_attributes(value)


def _remember_attributes(owner: Any) -> Restore:
    is_namespace = is_a(owner, (type, types.ModuleType))
    attributes = user_variables(vars(owner)) if is_namespace else slot_values(owner)

    def restore() -> None:
        current = vars(owner) if is_namespace else slot_values(owner)
        for name, value in attributes.items():
            if name not in current or current[name] is not value:
                (setattr if is_namespace else object.__setattr__)(owner, name, value)

    return restore


def _refill(table: Any, items: dict[Any, Any]) -> None:
    now = list(dict.items(table))
    if len(now) != len(items) or any(
        a is not c or b is not d for (a, b), (c, d) in zip(now, items.items(), strict=True)
    ):
        # Through the base class, since subclasses may refuse changes or count them.
        kind: Any = OrderedDict if is_a(table, OrderedDict) else dict
        kind.clear(table)
        for key, value in items.items():
            kind.__setitem__(table, key, value)


def _remember_global_state() -> Iterator[Restore]:
    python, cpu, is_grad_on = random.getstate(), torch.get_rng_state(), torch.is_grad_enabled()
    yield lambda: random.setstate(python)
    yield lambda: torch.set_rng_state(cpu)
    yield lambda: torch.set_grad_enabled(is_grad_on)
    if torch.cuda.is_initialized():
        devices = torch.cuda.get_rng_state_all()
        yield lambda: torch.cuda.set_rng_state_all(devices)
    if numpy := sys.modules.get("numpy"):
        state = numpy.random.get_state()
        yield lambda: numpy.random.set_state(state)
