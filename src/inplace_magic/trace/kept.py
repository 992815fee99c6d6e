"""Finds the tensors and NumPy arrays that a `ctx` or a hook holds, without running its code."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from inplace_magic.source.live_objects import (
    Walk,
    closure_of,
    is_a,
    is_user_class,
    items_of,
    own_attributes,
    tables_of,
)
from inplace_magic.source.registry import is_installed
from inplace_magic.torch_compat.torch_api import set_version, version_of

MAX_OBJECTS = 200
_PLAIN = (int, float, bool, str, type(None), torch.Size, torch.dtype, torch.device)


def kept_in(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each tensor and array that `variables` lead to, with its path."""
    array = getattr(sys.modules.get("numpy"), "ndarray", Tensor)
    walk = Walk(MAX_OBJECTS, variables.items())
    for path, value in walk:
        if type(value) in _PLAIN or not walk.meets_first(value):
            continue
        if not walk.pay():
            break
        if is_a(value, (Tensor, array)):
            yield path, value
        else:
            walk.add(*_members(path, value))


def _members(path: str, value: Any) -> list[tuple[str, Any]]:
    if is_a(value, (list, tuple, dict)):
        items = items_of(value, MAX_OBJECTS)
        return [(f"{path}[{key!r}]" if type(key) in _PLAIN else path, item) for key, item in items]
    if type(value) is functools.partial:
        return [(path, part) for part in (value.func, *value.args, *value.keywords.values())]
    if type(value) is MethodType:
        return [(path, value.__func__), ("self", value.__self__)]
    if type(value) is FunctionType:
        return _referred_to(value)
    return [(f"{path}.{name}", member) for name, member in _attributes(value).items()]


def _attributes(value: Any) -> dict[str, Any]:
    """Return what one of the user's objects keeps for itself. A module's layers are left out."""
    if is_a(value, type) or not (type(value) is SimpleNamespace or is_user_class(type(value))):
        return {}
    attributes = dict(own_attributes(value))
    if not is_a(value, nn.Module):
        return attributes
    public = {name: member for name, member in attributes.items() if not name.startswith("_")}
    return public | tables_of(value)["_buffers"]


def _referred_to(function: FunctionType) -> list[tuple[str, Any]]:
    """Return the globals, the defaults and the closure of one of the user's functions."""
    code, outer = function.__code__, function.__globals__
    if is_installed(code.co_filename):
        return []
    found = [(name, outer[name]) for name in _globals_read(code) if name in outer]
    defaults = reversed(function.__defaults__ or ())
    found += zip(reversed(code.co_varnames[: code.co_argcount]), defaults, strict=False)
    found += (function.__kwdefaults__ or {}).items()
    found += closure_of(function).items()
    return found


@functools.lru_cache(maxsize=256)
def _globals_read(code: CodeType) -> list[str]:
    """Return the globals that `code` reads. `co_names` would add attributes, as in `ctx.mask`."""
    found = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    nested = (constant for constant in code.co_consts if type(constant) is CodeType)
    return found + [name for each in nested for name in _globals_read(each)]


def tensor_over(array: Any) -> Tensor | None:
    """Return a tensor on the array's elements. If a tensor exported them, it shares its storage."""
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
