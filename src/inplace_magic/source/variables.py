"""Reads the user's variables from live frames without running any of the user's code."""

from __future__ import annotations

import ast
import functools
import gc
import inspect
import itertools
import operator
import re
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils.data import Dataset

from inplace_magic.source.registry import is_installed

MISSING: Any = object()
MAX_OBJECTS = 20_000
MAX_DEPTH = 4
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MODULE_FIELDS = frozenset(vars(nn.Module()))
_SEQUENCE_MODULES = (nn.Sequential, nn.ModuleList)
_SHELL_NAMES = re.compile(r"_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|get_ipython|__\w+__|@.*|\..*")
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_USING_LOCALS = frozenset({"locals", "vars", "exec", "eval", "f_locals"})
_HOLDERS = (types.SimpleNamespace, Distribution, Dataset)
_SCALARS = (int, float, complex, str, bytes, bool, type(None), type, types.ModuleType)
_SCALAR_TYPES = frozenset(_SCALARS)


def local_variables(frame: types.FrameType) -> Mapping[str, Any]:
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return frame.f_locals
    held = frame.f_locals
    variables = dict(held)
    # Before 3.13, f_locals is a cached copy that would keep deleted tensors alive.
    # But when a trace function returns, Python writes that copy back into the frame.
    if sys.version_info < (3, 13) and _USING_LOCALS.isdisjoint(code.co_names):
        if frame.f_trace is None or getattr(frame.f_trace, "is_idle", False):
            held.clear()
    return variables


def look_up(node: ast.expr, local: Mapping[str, Any], outer: Mapping[str, Any]) -> Any:
    """The value of a name, attribute or container item; MISSING where code would have to run."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return local[name] if name in local else outer.get(name, MISSING)
        case ast.Attribute(value=owner, attr=name):
            return _attribute(look_up(owner, local, outer), name)
        case ast.Subscript(value=container, slice=index):
            return _item(look_up(container, local, outer), look_up(index, local, outer))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            number = look_up(operand, local, outer)
            return -number if type(number) is int else MISSING
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            a, b = look_up(left, local, outer), look_up(right, local, outer)
            return _ARITHMETIC[type(op)](a, b) if type(a) is type(b) is int else MISSING
    return MISSING


def is_a(value: object, kind: type | tuple[type, ...]) -> bool:
    """Unlike `isinstance`, never reads `__class__`, which lazy proxies compute."""
    return issubclass(type(value), kind)


def live_instances(kind: type) -> list[Any]:
    everything = gc.get_objects()
    # As `is_a`, but without a Python call for each of a million objects.
    fits = map(functools.partial(type.__subclasscheck__, kind), map(type, everything))
    found = list(itertools.compress(everything, fits))
    # Torch 2.6 empties a tensor that only C++ held, unless it is told that Python holds it too.
    native: Any = kind
    if kind is Tensor and hasattr(native, "_fix_weakref"):
        found = list(filter(native._use_count, found))  # some are empty already
        for tensor in found:
            native._fix_weakref(tensor)
    return found


def own_attributes(owner: object) -> Mapping[str, Any]:
    try:
        attributes = object.__getattribute__(owner, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if is_a(attributes, (dict, types.MappingProxyType)) else {}


def _attribute(owner: Any, name: str) -> Any:
    attributes = own_attributes(owner)
    if name in attributes:
        return attributes[name]
    if is_a(owner, nn.Module):
        for table in _MODULE_TABLES:
            if name in attributes.get(table, ()):
                return attributes[table][name]
    if is_a(owner, tuple) and name in getattr(type(owner), "_fields", ()):
        return getattr(owner, name)
    return MISSING


def _item(container: Any, key: Any) -> Any:
    if type(key) not in (int, str):
        return MISSING
    if is_a(container, _SEQUENCE_MODULES) and type(key) is int:
        container = list(container._modules.values())
    elif is_a(container, (nn.ModuleDict, nn.ParameterDict, nn.ParameterList)):
        return _attribute(container, str(key))
    if is_a(container, dict):
        return dict.get(container, key, MISSING)
    if type(container) in (list, tuple, deque) and type(key) is int:
        return container[key] if -len(container) <= key < len(container) else MISSING
    return MISSING


def is_user_class(kind: type) -> bool:
    filename = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if filename is None:
        return kind.__module__.partition(".")[0] not in sys.stdlib_module_names
    return not is_installed(filename)


def user_variables(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Without what IPython and pytest add to a namespace."""
    return {
        name: value
        for name, value in list(variables.items())
        if isinstance(name, str) and not _SHELL_NAMES.fullmatch(name)
    }


class Survey:
    """Every tensor and module that some variables lead to, shortest path first."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.found: list[tuple[str, str, Any]] = []  # path, the variable it starts from, value
        seen: set[tuple[int, bool]] = set()
        queue = deque((name, name, value, 0) for name, value in user_variables(variables).items())
        budget = MAX_OBJECTS
        while queue:
            path, root, value, depth = queue.popleft()
            kind = type(value)
            if issubclass(kind, Tensor):
                self.found.append((path, root, value))
                continue
            # A layer in a loop variable or a list is entered again from the model that owns it.
            key = (id(value), path != root and "[" not in path)
            if key in seen or issubclass(kind, _SCALARS):
                continue
            seen.add(key)
            if issubclass(kind, nn.Module):
                self.found.append((path, root, value))
                members = _module_members(value)[:budget]
            elif depth < MAX_DEPTH:
                members, depth = list(islice(_members(value), budget)), depth + 1
            else:
                continue
            budget -= len(members)
            queue += [(path + step, root, member, depth) for step, member in members]
        self.size = MAX_OBJECTS - budget  # the objects looked at, besides the variables


def _module_members(module: nn.Module) -> list[tuple[str, Any]]:
    attributes = own_attributes(module)
    members = [
        (f".{name}", item)
        for table in _MODULE_TABLES
        for name, item in attributes.get(table, {}).items()
    ]
    for name, item in attributes.items():
        if name in _MODULE_FIELDS or type(item) in _SCALAR_TYPES:
            continue
        is_size = type(item) is tuple and item and type(item[0]) is int
        if not is_size and (name[0] != "_" or is_a(item, Tensor)):
            members.append((f".{name}", item))
    return members


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    if is_a(value, (list, tuple, deque)):
        kind = next(kind for kind in (list, tuple, deque) if is_a(value, kind))
        if kind.__len__(value) and not is_a(next(kind.__iter__(value)), (int, float, str)):
            yield from ((f"[{index}]", item) for index, item in enumerate(kind.__iter__(value)))
    elif is_a(value, dict):
        # Like a list, a dictionary of any size that begins with numbers is taken to hold no more.
        if _SCALAR_TYPES.issuperset(map(type, islice(dict.values(value), MAX_OBJECTS))):
            return
        for key, item in list(islice(dict.items(value), 2 * MAX_OBJECTS)):
            if not is_a(item, _SCALARS):
                yield (f"[{key!r}]" if type(key) in (int, str) else "[…]"), item
    elif is_a(value, _HOLDERS) or is_user_class(type(value)):
        yield from ((f".{name}", item) for name, item in list(own_attributes(value).items()))
