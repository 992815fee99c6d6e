"""What a failed run has left in the kernel, that would spoil the next one."""

from __future__ import annotations

import functools
import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from inplace_magic.report import Finding
from inplace_magic.source.registry import SOURCES
from inplace_magic.source.variables import Survey, is_a, is_user_class, own_attributes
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
    """The user's hooks from that id on, and their twins from earlier runs of the same cell."""
    handles = {
        v.id: name for name, v in variables.items() if is_a(v, RemovableHandle) and name[0] != "_"
    }
    found: dict[int, LeftHook] = {}
    for path, root, owner in Survey(variables).found:
        for table, hooks in hook_tables(owner) if root not in remade else ():
            own = {key: code for key, hook in hooks.items() if (code := _own_code(hook))}
            new = {(code.co_name, code.co_code) for key, code in own.items() if key >= first_id}
            for key, code in own.items():
                if (code.co_name, code.co_code) in new:
                    removal = (
                        f"{handles[key]}.remove()"
                        if key in handles
                        else f"{_as_code(path)}.{table}.pop({key}, None)"
                    )
                    name = code.co_qualname.rpartition("<locals>.")[2].strip("<>")
                    found.setdefault(key, LeftHook(name, path, removal))
    return list(found.values())


def _own_code(hook: Any) -> types.CodeType | None:
    """That of the user's function behind a hook, which may be a method, a partial or an object."""
    if is_a(hook, functools.partial):
        return _own_code(hook.func)
    if is_a(hook, types.MethodType):
        return _own_code(hook.__func__)
    function = hook if is_a(hook, types.FunctionType) else type(hook).__call__
    code = getattr(function, "__code__", None)
    return code if code and SOURCES.document(code.co_filename) else None


def _as_code(path: str) -> str:
    return re.sub(r"\.(\d+)", r"[\1]", path)


def has_gradients(variables: Mapping[str, Any]) -> bool:
    tensors = (value for _, _, value in Survey(variables).found if is_a(value, Tensor))
    return any(is_leaf(tensor) and tensor.grad is not None for tensor in tensors)


def graph_holders(names: Collection[str], variables: Mapping[str, Any]) -> dict[str, str]:
    """The paths from these variables to tensors that have a graph, each with its variable."""
    survey = Survey({name: variables[name] for name in names if name in variables})
    return {
        _as_code(path): root
        for path, root, value in survey.found
        if is_a(value, Tensor) and value.requires_grad and leaf_behind(value) is None
    }


def old_instances(findings: list[Finding], variables: Mapping[str, Any]) -> dict[str, str]:
    """Variables that lead to an object whose class, at fault here, has been changed since."""
    lines = {(mark.file, mark.line) for finding in findings for mark in finding.marks}
    objects = [(root, value) for _, root, value in Survey(variables).found]
    objects += [(name, value) for name, value in variables.items() if name[:1] != "_"]
    found: dict[str, str] = {}
    for kind in dict.fromkeys(base for _, value in objects for base in type(value).__mro__):
        newer = own_attributes(sys.modules.get(kind.__module__)).get(kind.__name__)
        newer = variables.get(kind.__name__, newer)
        if not (isinstance(newer, type) and newer is not kind and is_user_class(kind)):
            continue
        if [*_behaviour(newer)] != [*_behaviour(kind)] and not lines.isdisjoint(_lines_of(kind)):
            found[next(name for name, value in objects if is_a(value, kind))] = kind.__name__
    return found


def _methods(kind: type) -> Iterator[types.FunctionType]:
    for member in vars(kind).values():
        member = member.__func__ if is_a(member, (staticmethod, classmethod)) else member
        if isinstance(member, types.FunctionType):
            yield vars(member).get("__wrapped__", member)


def _behaviour(kind: type) -> Iterator[object]:
    for method in _methods(kind):
        code = method.__code__
        defaults = (*(method.__defaults__ or ()), *(method.__kwdefaults__ or {}).values())
        yield (
            code.co_code,
            code.co_names,
            [getattr(each, "co_code", each) for each in code.co_consts],
        )
        yield [each if is_a(each, (int, float, str)) else type(each).__name__ for each in defaults]


def _lines_of(kind: type) -> Iterator[tuple[str, int]]:
    for code in (method.__code__ for method in _methods(kind)):
        if document := SOURCES.document_of(code):
            yield from ((document.name, document.typed_line(n)) for *_, n in code.co_lines() if n)
