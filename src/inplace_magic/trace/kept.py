"""Finds the tensors and NumPy arrays that a `ctx` or a hook holds, without running its code."""

from __future__ import annotations

import dis
import functools
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from inplace_magic.source.registry import is_installed
from inplace_magic.source.variables import is_a, is_user_class, own_attributes
from inplace_magic.torch_compat.torch_api import set_version, version_of

MOST_OBJECTS = 200
_PLAIN = (int, float, bool, str, type(None), torch.Size, torch.dtype, torch.device)


def kept_in(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each tensor and array that `variables` lead to, with its path."""
    array = getattr(sys.modules.get("numpy"), "ndarray", Tensor)
    waiting = deque(variables.items())
    seen: set[int] = set()
    while waiting and len(seen) < MOST_OBJECTS:
        path, value = waiting.popleft()
        if type(value) in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        if is_a(value, (Tensor, array)):
            yield path, value
        else:
            waiting += _members(path, value)


def _members(path: str, value: Any) -> list[tuple[str, Any]]:
    if is_a(value, (list, tuple)):
        items = (list if is_a(value, list) else tuple).__iter__(value)
        return [(f"{path}[{i}]", item) for i, item in zip(range(MOST_OBJECTS), items, strict=False)]
    if is_a(value, dict):
        pairs = zip(range(MOST_OBJECTS), dict.items(value), strict=False)
        return [(f"{path}[{k!r}]" if type(k) in _PLAIN else path, item) for _, (k, item) in pairs]
    if type(value) is functools.partial:
        return [(path, part) for part in (value.func, *value.args, *value.keywords.values())]
    if type(value) is MethodType:
        return [(path, value.__func__), ("self", value.__self__)]
    if type(value) is FunctionType:
        return [] if is_installed(value.__code__.co_filename) else _referred_to(value)
    if is_a(value, type) or not (type(value) is SimpleNamespace or is_user_class(type(value))):
        return []
    attributes = dict(own_attributes(value))
    if is_a(value, nn.Module):  # what a module keeps for itself, and not the whole model
        buffers = attributes.get("_buffers", {})
        attributes = {k: v for k, v in attributes.items() if not k.startswith("_")} | buffers
    return [(f"{path}.{name}", item) for name, item in attributes.items()]


def _referred_to(function: FunctionType) -> list[tuple[str, Any]]:
    code, outer = function.__code__, function.__globals__
    found = [(name, outer[name]) for name in _globals_read(code) if name in outer]
    defaults = reversed(function.__defaults__ or ())
    found += zip(reversed(code.co_varnames[: code.co_argcount]), defaults, strict=False)
    found += (function.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            found.append((name, cell.cell_contents))
    return found


@functools.lru_cache(maxsize=256)
def _globals_read(code: CodeType) -> list[str]:
    """`co_names` also has those of attributes, as in `ctx.mask`."""
    found = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    nested = (constant for constant in code.co_consts if type(constant) is CodeType)
    return found + [name for each in nested for name in _globals_read(each)]


def tensor_over(array: Any) -> Tensor | None:
    """A tensor on the array's elements: in the memory that exported it, if a tensor did."""
    if not (array.flags.writeable and array.size):
        return None
    try:
        own = torch.from_numpy(array)
    except (TypeError, ValueError):  # PyTorch has no such type, or no negative strides
        return None
    source = array
    while type(source) is type(array):
        source = source.base
    if not is_a(source, Tensor):
        return own
    storage = source.untyped_storage()
    offset = (own.data_ptr() - storage.data_ptr()) // own.element_size()
    alias = own.new_empty(0).set_(storage, offset, own.shape, own.stride())
    set_version(alias, max(version_of(source), 0))
    return alias
