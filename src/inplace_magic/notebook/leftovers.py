"""What a failed run has left in the kernel, that would spoil the next one."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from inplace_magic.report import Finding
from inplace_magic.source.registry import SOURCES
from inplace_magic.source.variables import Survey, is_a, is_user_class, own_attributes
from inplace_magic.trace.torch_api import leaf_behind

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclass(frozen=True)
class LeftHook:
    name: str
    module: str
    removal: str  # a line of code


def hooks_since(
    first_id: int, variables: Mapping[str, Any], remade: Collection[str]
) -> list[LeftHook]:
    """The user's hooks from that id on, and their twins from earlier runs of the same cell."""
    handles = {
        v.id: name for name, v in variables.items() if is_a(v, RemovableHandle) and name[0] != "_"
    }
    found: dict[int, LeftHook] = {}
    for path, root, module in Survey(variables).found:
        for table in _HOOK_TABLES if root not in remade and is_a(module, nn.Module) else ():
            hooks = own_attributes(module).get(table, {})
            own = {key: hook.__code__ for key, hook in hooks.items() if _is_own_function(hook)}
            new = {(code.co_name, code.co_code) for key, code in own.items() if key >= first_id}
            for key, code in own.items():
                if (code.co_name, code.co_code) in new:
                    removal = (
                        f"{handles[key]}.remove()"
                        if key in handles
                        else f"{_as_code(path)}.{table}.pop({key}, None)"
                    )
                    found.setdefault(key, LeftHook(code.co_name, path, removal))
    return list(found.values())


def _is_own_function(hook: object) -> bool:
    return (
        isinstance(hook, types.FunctionType)
        and SOURCES.document(hook.__code__.co_filename) is not None
    )


def _as_code(path: str) -> str:
    return re.sub(r"\.(\d+)", r"[\1]", path)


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
    for kind in dict.fromkeys(type(value) for _, value in objects):
        newer = own_attributes(sys.modules.get(kind.__module__)).get(kind.__name__)
        newer = variables.get(kind.__name__, newer)
        if not (isinstance(newer, type) and newer is not kind and is_user_class(kind)):
            continue
        if _behaviour(newer) != _behaviour(kind) and not lines.isdisjoint(_lines_of(kind)):
            found[next(name for name, value in objects if type(value) is kind)] = kind.__name__
    return found


def _methods(kind: type) -> Iterator[types.CodeType]:
    for member in vars(kind).values():
        member = (
            getattr(member, "__func__", member)
            if is_a(member, (staticmethod, classmethod))
            else member
        )
        if isinstance(member, types.FunctionType):
            yield vars(member).get("__wrapped__", member).__code__


def _behaviour(kind: type) -> list[object]:
    def constants(code: types.CodeType) -> list[object]:
        return [getattr(each, "co_code", each) for each in code.co_consts]

    return [(code.co_code, code.co_names, constants(code)) for code in _methods(kind)]


def _lines_of(kind: type) -> Iterator[tuple[str, int]]:
    for code in _methods(kind):
        if document := SOURCES.document_of(code):
            yield from ((document.name, document.typed_line(n)) for *_, n in code.co_lines() if n)
