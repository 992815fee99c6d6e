"""Reads what running a past statement again would do, also through the user's functions."""

from __future__ import annotations

import ast
import builtins
import functools
import re
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from inplace_magic.source import code_objects
from inplace_magic.source.expressions import called_name, mentions_attribute, receiver, write_target
from inplace_magic.source.live_objects import (
    closure_of,
    is_a,
    is_user_class,
    items_of,
    own_attributes,
)
from inplace_magic.source.names import is_store, loads, own_nodes
from inplace_magic.source.registry import SOURCES
from inplace_magic.source.variables import MISSING, look_up

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

_SAVING = re.compile(
    r"save(?!_for_|_hyper|_on_cpu)\w*|dump|write(_\w+|lines|rows?)?|imwrite|imsave|tofile"
    r"|to_(csv|json|parquet|pickle)|push_to_hub"
)
_DELETING = frozenset({"unlink", "rmtree", "rmdir"})
_SHOWING = ("builtins", "IPython", "matplotlib", "pprint")
_MOST_ITEMS = 100  # A longer list holds data, and no functions or models.

_Scope = Mapping[str, Any]


class Consequences:
    """Follows a statement into each function of the user's that it may call, and reads them all.

    The functions are found through the live objects that the statement names. What installed code
    does is judged by the name of the call. Both err on the side of finding too much.
    """

    def __init__(self, statement: ast.stmt, variables: _Scope) -> None:
        self.functions: set[tuple[str, str]] = set()  # the name of each one's source, and its own
        self._statement = statement
        self._variables = variables
        self._trees: list[tuple[ast.AST, _Scope]] = []
        self._met: dict[int, Any] = {}
        self._attributes: set[str] = set()
        self._is_unreadable = False
        if not isinstance(statement, DEFINITIONS):
            self._read(statement, variables)
        while members := [each for each in self._members() if id(each) not in self._met]:
            for member in members:
                self._meet(member)

    @functools.cached_property
    def lasting_effect(self) -> str | None:
        """Say what it does that must not happen twice unasked, as in "it trains"."""
        effects = (_effect_of(call, scope) for call, scope in self._calls())
        if any(_updates_by_hand(tree) for tree, _ in self._trees):
            return "trains"
        unknown = "calls code that has changed since" if self._is_unreadable else None
        return min(filter(None, effects), key=lambda effect: effect != "trains", default=unknown)

    @property
    def runs_backward(self) -> bool:
        return any(called_name(call) in ("backward", "grad") for call, _ in self._calls())

    @functools.cached_property
    def writes_inside(self) -> bool:
        """Tell whether a function or a layer that it calls may write in place."""
        layers = (each for each in self._met.values() if is_a(each, nn.Module))
        if "forward" in self._attributes and any(vars(each).get("inplace") for each in layers):
            return True
        return any(write_target(node) for tree, _ in self._trees[1:] for node in ast.walk(tree))

    @functools.cached_property
    def discards_a_result(self) -> bool:
        """Tell whether it makes a call for its effect alone, other than to show something."""
        for node in own_nodes(self._statement):
            if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
                function = look_up(call.func, self._variables, vars(builtins))
                home = None if function is MISSING else getattr(function, "__module__", None)
                if function is setattr or not (home or "").startswith(_SHOWING):
                    return True
        return False

    def renews(self, name: str) -> bool:
        """Tell whether each run sets or adds to a variable or an attribute of this name.

        That makes it state. What is set only under an `if`, as a cache is, does not count.
        """
        parts = (part for tree, _ in self._trees for part in _unconditional(tree))
        return any(_name_changed(part) == name for part in parts)

    def _calls(self) -> Iterator[tuple[ast.Call, _Scope]]:
        for tree, scope in self._trees:
            yield from ((node, scope) for node in ast.walk(tree) if isinstance(node, ast.Call))

    def _read(self, tree: ast.AST, scope: _Scope) -> None:
        self._trees.append((tree, scope))
        nodes = list(ast.walk(tree))
        self._attributes.update(node.attr for node in nodes if isinstance(node, ast.Attribute))
        if self._may_call_a_model(tree, nodes):
            self._attributes.update(("forward", "__call__"))
        for name in loads(tree):
            self._meet(scope.get(name.id))

    def _may_call_a_model(self, tree: ast.AST, nodes: list[ast.AST]) -> bool:
        if tree is not self._statement:
            return getattr(tree, "name", "") != "__init__"
        callees = (node.func for node in nodes if isinstance(node, ast.Call))
        found = ((each, look_up(each, self._variables, vars(builtins))) for each in callees)
        return any(
            is_a(value, nn.Module) or (value is MISSING and not isinstance(each, ast.Attribute))
            for each, value in found
        )

    def _meet(self, value: Any) -> None:
        if id(value) in self._met:
            return
        self._met[id(value)] = value
        if is_a(value, FunctionType):
            self._enter(value)
        for part in _parts_of(value):
            self._meet(part)

    def _enter(self, function: FunctionType) -> None:
        document = SOURCES.document_of(function.__code__)
        if document is None:
            return
        self.functions.add((document.name, function.__name__))
        if node := code_objects.definition(document, function.__code__):
            self._read(node, {**function.__globals__, **closure_of(function)})
        else:
            self._is_unreadable = True

    def _members(self) -> Iterator[Any]:
        """Yield what the user's modules, classes and objects hold under the names that are read."""
        for value in list(self._met.values()):
            for holder in _holders(value):
                attributes = own_attributes(holder)
                yield from (attributes[name] for name in self._attributes if name in attributes)


def _name_changed(node: ast.AST) -> str:
    """Return the variable or attribute that this very node assigns, fills or appends to."""
    target = receiver(node) if called_name(node) == "append" else node if is_store(node) else None
    while isinstance(target, ast.Subscript):
        target = target.value
    return getattr(target, "id", "") or getattr(target, "attr", "")


def _unconditional(tree: ast.AST) -> Iterator[ast.AST]:
    if getattr(tree, "name", "") != "__init__" and not isinstance(tree, ast.If):
        yield tree
        for child in ast.iter_child_nodes(tree):
            yield from _unconditional(child)


def _parts_of(value: Any) -> list[Any]:
    """Return what calling the value, or one of its items, may call in turn."""
    if is_a(value, MethodType):
        return [value.__func__, value.__self__]
    if is_a(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if is_a(value, type):
        return [vars(base).get("__init__") for base in value.__mro__]
    if is_a(value, nn.Module):
        return list(own_attributes(value).get("_modules", {}).values())
    items = (item for _, item in items_of(value, _MOST_ITEMS) if callable(item))
    return [*items, own_attributes(value).get("__wrapped__")]


def _holders(value: Any) -> list[Any]:
    if is_a(value, ModuleType):
        filename = vars(value).get("__file__")
        return [value] if filename and SOURCES.document(filename) else []
    kind = value if is_a(value, type) else type(value)
    return [value, *filter(is_user_class, kind.__mro__)] if is_user_class(kind) else []


def _trains(call: ast.Call, name: str, owner: object) -> bool:
    if name in ("step", "update"):
        # With an argument, it is the step of an environment or of a scaler.
        return not (call.args or call.keywords)
    is_trainer = owner is not MISSING and not is_a(owner, (nn.Module, ModuleType))
    return name.startswith("fit") or (name in ("train", "learn") and is_trainer)


def _effect_of(call: ast.Call, scope: _Scope) -> str | None:
    name, owner = called_name(call) or "", receiver(call)
    value = look_up(owner, scope, {}) if owner else MISSING
    module = vars(value).get("__name__") if is_a(value, ModuleType) else None
    if _trains(call, name, value):
        return "trains"
    if name in _DELETING or (module == "os" and name in ("remove", "rename", "replace")):
        return "deletes a file"
    if _SAVING.fullmatch(name) or module == "shutil":
        return "saves a file"
    return "starts a program" if name == "system" or module == "subprocess" else None


def _updates_by_hand(tree: ast.AST) -> bool:
    """Tell whether it has a statement such as `w -= lr * w.grad`, or `opt.step(closure)`."""
    nodes = list(ast.walk(tree))
    if {"step", "backward"} <= set(map(called_name, nodes)):
        return True
    targets = filter(None, map(write_target, nodes))
    writes = any(not mentions_attribute(target, "grad") for target in targets)
    return (
        writes and mentions_attribute(tree, "grad") and mentions_attribute(tree, "no_grad", "data")
    )
