"""Reads the user's variables from live frames without running any of the user's code."""

from __future__ import annotations

import ast
import inspect
import operator
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim import Optimizer
from torch.utils.data import Dataset

from inplace_magic.source.live_objects import (
    MODULE_TABLES,
    Walk,
    is_a,
    is_user_class,
    items_of,
    own_attributes,
    tables_of,
)

MISSING: Any = object()
MAX_OBJECTS = 20_000
MAX_DEPTH = 4
_MODULE_FIELDS = frozenset(vars(nn.Module()))
_SEQUENCE_MODULES = (nn.Sequential, nn.ModuleList)
_SHELL_NAMES = re.compile(r"_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|get_ipython|__\w+__|@.*|\..*")
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_USING_LOCALS = frozenset({"locals", "vars", "exec", "eval", "f_locals"})
_HOLDERS = (types.SimpleNamespace, Distribution, Dataset)
_SCALARS = (int, float, complex, str, bytes, bool, type(None), type, types.ModuleType)
_SCALAR_TYPES = frozenset(_SCALARS)

_Entry = tuple[str, str, Any, int]  # a path, the variable it starts from, its value and its depth
_Members = Iterable[tuple[str, Any]]  # each with what it adds to its owner's path, such as "[0]"


def local_variables(frame: types.FrameType) -> Mapping[str, Any]:
    """Return a frame's variables, and leave no copy of them behind in the frame."""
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
    """Return the value of a name, an attribute or an item, or MISSING if code would have to run."""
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


def _attribute(owner: Any, name: str) -> Any:
    attributes = own_attributes(owner)
    if name in attributes:
        return attributes[name]
    if is_a(owner, nn.Module):
        for table in MODULE_TABLES:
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


def user_variables(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the variables without those that IPython and pytest add to a namespace."""
    return {
        name: value
        for name, value in list(variables.items())
        if isinstance(name, str) and not _SHELL_NAMES.fullmatch(name)
    }


class Survey:
    """A survey finds the tensors and modules that some variables lead to, shortest path first.

    It enters modules to any depth, and containers and the user's objects to `MAX_DEPTH`. A tensor
    is listed once for each path to it, so that the best name can be chosen later.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.found: list[tuple[str, str, Any]] = []  # path, the variable it starts from, value
        self.optimizers: list[tuple[str, Optimizer]] = []
        starts = [(name, name, value, 0) for name, value in user_variables(variables).items()]
        walk = Walk(MAX_OBJECTS, starts)
        for path, root, value, depth in walk:
            kind = type(value)
            if issubclass(kind, Tensor):
                self.found.append((path, root, value))
                continue
            # A layer in a loop variable or a list is entered again from the model that owns it.
            is_attribute = path != root and "[" not in path
            if issubclass(kind, _SCALARS) or not walk.meets_first(value, is_attribute):
                continue
            if issubclass(kind, Optimizer):
                self.optimizers.append((path, value))
            if issubclass(kind, nn.Module):
                self.found.append((path, root, value))
                _enter(walk, path, root, _module_members(value), depth)
            elif depth < MAX_DEPTH and walk.budget:
                _enter(walk, path, root, _members(value), depth + 1)
        self.size = MAX_OBJECTS - walk.budget  # the objects looked at, besides the variables


def _enter(walk: Walk[_Entry], path: str, root: str, members: _Members, depth: int) -> None:
    """Add as many members to the walk as its budget covers."""
    covered = list(islice(members, walk.budget))
    if covered:
        walk.pay(len(covered))
        walk.add(*[(path + suffix, root, member, depth) for suffix, member in covered])


def _module_members(module: nn.Module) -> _Members:
    for table in tables_of(module).values():
        for name, member in table.items():
            yield f".{name}", member
    for name, member in list(own_attributes(module).items()):
        is_plain = name in _MODULE_FIELDS or type(member) in _SCALAR_TYPES
        if not is_plain and _is_worth_entering(name, member):
            yield f".{name}", member


def _is_worth_entering(attribute: str, value: Any) -> bool:
    """Tell whether a module's attribute is neither a size nor a private object."""
    is_size = type(value) is tuple and value and type(value[0]) is int
    return not is_size and (attribute[0] != "_" or is_a(value, Tensor))


def _members(value: Any) -> _Members:
    if is_a(value, (list, tuple, deque)):
        return _sequence_members(value)
    if is_a(value, dict):
        return _dict_members(value)
    if is_a(value, _HOLDERS) or is_user_class(type(value)):
        return [(f".{name}", member) for name, member in list(own_attributes(value).items())]
    return ()


def _sequence_members(sequence: Any) -> _Members:
    """Yield the items, unless the first is a number or a text: the rest are taken to be alike."""
    if not any(is_a(first, (int, float, str)) for _, first in items_of(sequence, 1)):
        for index, item in items_of(sequence, MAX_OBJECTS):
            yield f"[{index}]", item


def _dict_members(table: Any) -> _Members:
    """Yield the values that may lead on. A dict that begins with many scalars is taken for data."""
    if not _SCALAR_TYPES.issuperset(map(type, islice(dict.values(table), MAX_OBJECTS))):
        for key, item in items_of(table, 2 * MAX_OBJECTS):
            if not is_a(item, _SCALARS):
                yield (f"[{key!r}]" if type(key) in (int, str) else "[…]"), item
