"""Finds what a failed run has left in the kernel that would spoil the next one."""

from __future__ import annotations

import functools
import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from inplace_magic.report import Finding
from inplace_magic.source.live_objects import is_a, is_user_class, own_attributes
from inplace_magic.source.registry import SOURCES
from inplace_magic.source.variables import Survey
from inplace_magic.torch_compat.holders import hook_tables
from inplace_magic.torch_compat.torch_api import is_leaf, leaf_behind


@dataclass(frozen=True)
class LeftHook:
    name: str
    owner: str
    removal: str  # a line of code


def hooks_since(
    first_id: int, variables: Mapping[str, Any], remade: Collection[str]
) -> list[LeftHook]:
    """Return the user's hooks from that id on, and their twins from earlier runs of the cell.

    The objects of the variables in `remade` are left out, since the next run makes them anew.
    """
    handles = _handle_names(variables)
    found: dict[int, LeftHook] = {}
    for path, root, owner in Survey(variables).found:
        if root in remade:
            continue
        for table, hooks in hook_tables(owner):
            for key, code in _new_hooks_and_twins(hooks, first_id).items():
                if key in handles:
                    removal = f"{handles[key]}.remove()"
                else:
                    removal = f"{as_code(path)}.{table}.pop({key}, None)"
                name = code.co_qualname.rpartition("<locals>.")[2].strip("<>")
                found.setdefault(key, LeftHook(name, path, removal))
    return list(found.values())


def _handle_names(variables: Mapping[str, Any]) -> dict[int, str]:
    """Map the id of each hook to the variable that holds its handle."""
    return {
        value.id: name
        for name, value in variables.items()
        if is_a(value, RemovableHandle) and not name.startswith("_")
    }


def _new_hooks_and_twins(hooks: Mapping[int, Any], first_id: int) -> dict[int, types.CodeType]:
    own = {key: code for key, hook in hooks.items() if (code := _own_code(hook))}
    new = {(code.co_name, code.co_code) for key, code in own.items() if key >= first_id}
    return {key: code for key, code in own.items() if (code.co_name, code.co_code) in new}


def _own_code(hook: Any) -> types.CodeType | None:
    """Return the user's code behind a hook, which may be a method, a partial or an object."""
    if is_a(hook, functools.partial):
        return _own_code(hook.func)
    if is_a(hook, types.MethodType):
        return _own_code(hook.__func__)
    function = hook if is_a(hook, types.FunctionType) else type(hook).__call__
    code = getattr(function, "__code__", None)
    return code if code and SOURCES.document(code.co_filename) else None


def as_code(path: str) -> str:
    return re.sub(r"\.(\d+)", r"[\1]", path)


def has_gradients(variables: Mapping[str, Any]) -> bool:
    tensors = (value for _, _, value in Survey(variables).found if is_a(value, Tensor))
    return any(is_leaf(tensor) and tensor.grad is not None for tensor in tensors)


def is_weight(tensor: Tensor) -> bool:
    return is_a(tensor, nn.Parameter) or (tensor.requires_grad and is_leaf(tensor))


def graph_holders(names: Collection[str], variables: Mapping[str, Any]) -> dict[str, str]:
    """Map each path from these variables to a tensor with a graph to its variable."""
    survey = Survey({name: variables[name] for name in names if name in variables})
    return {
        as_code(path): root
        for path, root, value in survey.found
        if is_a(value, Tensor) and value.requires_grad and leaf_behind(value) is None
    }


def old_instances(findings: list[Finding], variables: Mapping[str, Any]) -> dict[str, type]:
    """Map each variable that leads to an object of a faulty, since redefined class to the class."""
    marked = {(mark.file, mark.line) for finding in findings for mark in finding.marks}
    objects = _objects(variables)
    found: dict[str, type] = {}
    for cls in dict.fromkeys(base for _, value in objects for base in type(value).__mro__):
        if _is_redefined(cls) and not marked.isdisjoint(_lines_of(cls)):
            variable = next(name for name, value in objects if is_a(value, cls))
            found[variable] = cls
    return found


def _objects(variables: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return the user's objects, each after the variable that leads to it."""
    nested = [(root, value) for _, root, value in Survey(variables).found]
    return nested + [(name, value) for name, value in variables.items() if not name.startswith("_")]


def newer_class(cls: type) -> Any:
    """Return what the name of this class now stands for, in the module that defined it."""
    return own_attributes(sys.modules.get(cls.__module__)).get(cls.__name__)


def _is_redefined(cls: type) -> bool:
    """Tell whether the name of this class of the user's now stands for one that acts otherwise."""
    newer = newer_class(cls)
    if not isinstance(newer, type) or newer is cls or not is_user_class(cls):
        return False
    return list(_behaviour(*methods_of(newer))) != list(_behaviour(*methods_of(cls)))


def is_built_alike(cls: type) -> bool:
    """Tell whether the newer class of this name has the same `__init__`."""
    old, new = (
        list(_behaviour(*(each for each in methods_of(version) if each.__name__ == "__init__")))
        for version in (cls, newer_class(cls))
    )
    return old == new


def methods_of(cls: type) -> Iterator[types.FunctionType]:
    for member in vars(cls).values():
        member = member.__func__ if is_a(member, (staticmethod, classmethod)) else member
        if isinstance(member, types.FunctionType):
            yield vars(member).get("__wrapped__", member)


def _behaviour(*methods: types.FunctionType) -> Iterator[object]:
    """Yield what the methods do, apart from the lines that they stand on."""
    for method in methods:
        code = method.__code__
        defaults = (*(method.__defaults__ or ()), *(method.__kwdefaults__ or {}).values())
        yield (
            code.co_code,
            code.co_names,
            [getattr(each, "co_code", each) for each in code.co_consts],
        )
        yield [each if is_a(each, (int, float, str)) else type(each).__name__ for each in defaults]


def _lines_of(cls: type) -> Iterator[tuple[str, int]]:
    for code in (method.__code__ for method in methods_of(cls)):
        if document := SOURCES.document_of(code):
            yield from ((document.name, document.typed_line(n)) for *_, n in code.co_lines() if n)
