"""Finds every tensor, container and generator that some variables lead to."""

from __future__ import annotations

import contextlib
import io
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from inplace_magic.source.registry import is_installed
from inplace_magic.source.variables import is_a, is_user_class, own_attributes, user_variables
from inplace_magic.trace import torch_api

_ATOMS = (int, float, complex, str, bytes, bool, type(None), range, types.CodeType, types.FrameType)
# Live machinery of the process, which is not the user's state.
_MACHINERY = frozenset().union(
    ("IPython", "ipykernel", "ipywidgets", "comm", "traitlets", "tornado", "zmq"),
    ("asyncio", "concurrent", "multiprocessing", "threading", "socket", "io", "_io"),
    ("logging", "weakref", "matplotlib", "rich", "_pytest", "inplace_magic"),
)


class Reach:
    def __init__(self, variables: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.storages: list[Any] = []
        self.others: list[Any] = []
        self.iterators: set[str] = set()
        self.size = 0
        self.seen: dict[int, Any] = {}
        module_hooks = vars(torch.nn.modules.module)
        waiting: list[tuple[object, Any]] = [
            *variables.items(),
            *((name, table) for name, table in module_hooks.items() if name.startswith("_global_")),
        ]
        with torch_api.C.DisableTorchFunction():
            while waiting:
                name, value = waiting.pop()
                if type(value) in _ATOMS:
                    continue
                if hasattr(type(value), "__next__") and not is_a(value, io.IOBase):
                    self.iterators.add(str(name))
                elif id(value) not in self.seen:
                    self.seen[id(value)] = value
                    waiting += self._enter(name, value)

    def _enter(self, name: object, value: Any) -> Iterator[tuple[object, Any]]:
        numpy = sys.modules.get("numpy")
        if is_a(value, Tensor):
            yield from self._enter_tensor(value)
        elif numpy and is_a(value, numpy.ndarray):
            if value.flags.writeable and not is_a(value, numpy.memmap):
                self.others.append(value)
                self.size += value.nbytes
        elif is_a(value, (torch.Generator, random.Random, bytearray)) or is_numpy_random(value):
            self.others.append(value)
        elif is_a(value, types.ModuleType):
            filename = vars(value).get("__file__")
            if filename and not is_installed(filename):
                self.others.append(value)
                yield from user_variables(vars(value)).items()
        elif is_a(value, type):
            if is_user_class(value):
                self.others.append(value)
                yield from user_variables(vars(value)).items()
        elif is_a(value, types.FunctionType):
            if not is_installed(value.__code__.co_filename):
                home = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
                parts = (*(value.__closure__ or ()), value.__defaults__, vars(value), home)
                yield from ((name, part) for part in parts)
        elif is_a(value, types.CellType):
            with contextlib.suppress(ValueError):  # an empty cell
                yield name, value.cell_contents
                self.others.append(value)
        elif is_a(value, types.MethodType):
            yield name, value.__self__
        elif type(value).__module__.partition(".")[0] not in _MACHINERY:
            yield from self._enter_object(name, value)

    def _enter_object(self, name: object, value: Any) -> Iterator[tuple[object, Any]]:
        if is_a(value, dict):
            if "__builtins__" in dict.keys(value):
                return  # a whole namespace
            self.others.append(value)
            yield from dict.items(value)
        elif is_a(value, (list, set, deque)):
            self.others.append(value)
            yield from ((name, item) for item in value)
        elif is_a(value, (tuple, frozenset)):
            yield from ((name, item) for item in value)
        if hasattr(type(value), "__dictoffset__") and type(value).__dictoffset__:
            yield name, own_attributes(value)
        if is_user_class(type(value)) and (slots := slot_values(value)):
            self.others.append(value)
            yield from slots.items()

    def _enter_tensor(self, tensor: Tensor) -> Iterator[tuple[object, Any]]:
        self.tensors.append(tensor)
        storage = torch_api.storage_of(tensor) if torch_api.is_plain(tensor) else None
        if storage is None:
            if not (tensor.is_meta or tensor.is_sparse):
                self.size += tensor.numel() * tensor.element_size()
        elif id(storage) not in self.seen:
            self.seen[id(storage)] = storage
            self.storages.append(storage)
            self.size += storage.nbytes()
        yield "", vars(tensor)
        yield "", torch_api.base_of(tensor)
        if torch_api.is_leaf(tensor):
            yield "grad", tensor.grad


def is_numpy_random(value: Any) -> bool:
    module = sys.modules.get("numpy.random")
    return module is not None and is_a(value, (module.Generator, module.RandomState))


def slot_values(value: Any) -> dict[str, Any]:
    members = (
        name
        for kind in type(value).__mro__
        for name, member in vars(kind).items()
        if is_a(member, types.MemberDescriptorType) and not name.startswith("__")
    )
    return {name: getattr(value, name) for name in members if hasattr(value, name)}
