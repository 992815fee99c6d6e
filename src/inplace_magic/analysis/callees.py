"""What a call runs: one of the user's functions, a torch operation, a layer or installed code."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.values import (
    COMPUTED,
    FROM_LIBRARY,
    StandIn,
    Value,
    only,
    union,
)
from inplace_magic.model.objects import (
    OPAQUE,
    Constant,
    Installed,
    Instance,
    Method,
    UserFunction,
)
from inplace_magic.source.names import (
    defaults_of,
    parameters_of,
)

if TYPE_CHECKING:
    from inplace_magic.analysis.frames import Frame

MAX_DEPTH = 12


@dataclass(frozen=True)
class UserCall:
    frame: Frame
    arguments: tuple[tuple[str, ast.expr], ...]  # the parameter that each expression goes to


@dataclass(frozen=True)
class Operation:
    """A torch function or a tensor's method."""

    name: str
    operands: tuple[ast.expr, ...]  # the tensor of a method comes first


@dataclass(frozen=True)
class LayerCall:
    """The installed `forward` of a module."""

    module: Instance


@dataclass(frozen=True)
class LibraryCall:
    name: str
    owner: Value | None = None
    function: object = None


Callee = UserCall | Operation | LayerCall | LibraryCall | None  # None: it could not be resolved


def find_callees(frame: Frame, call: ast.Call) -> Iterator[Callee]:
    match call.func:
        case ast.Attribute(ast.Call(inner), name) if frame.refers_to(inner, super):
            for owner in frame.lookup(next(iter(parameters_of(frame.body)), "")):
                yield _inherited(frame, owner, name)
        case ast.Attribute(inner, name):
            for owner in frame.resolve(inner):
                yield from _methods(frame, call, inner, owner, name)
        case _:
            for function in frame.resolve(call.func):
                yield from calling(frame, function, call)


def _inherited(frame: Frame, owner: Value, name: str) -> Callee:
    """Only an installed base class is followed."""
    if not isinstance(owner, Instance) or not any(name in vars(b) for b in owner.bases):
        return None
    if name == "forward":
        return LayerCall(owner) if owner.bases[0] is not nn.Module else None
    return LibraryCall(name, owner)


def _methods(
    frame: Frame, call: ast.Call, inner: ast.expr, owner: Value, name: str
) -> Iterator[Callee]:
    if isinstance(owner, Constant) and owner.value is None:
        return
    is_vague = owner is OPAQUE or owner is FROM_LIBRARY or isinstance(owner, Constant)
    if (values.is_tensor(owner) or is_vague) and name in dir(Tensor):
        is_backward = name == "backward"
        yield (LibraryCall(name, COMPUTED) if is_backward else Operation(name, (inner, *call.args)))
    elif is_vague or values.is_tensor(owner):
        is_plain = any(hasattr(kind, name) for kind in values.PLAIN_DATA)
        is_followed = owner is not OPAQUE and name not in ("step", "zero_grad")
        yield LibraryCall(name, FROM_LIBRARY) if is_plain or is_followed else None
    elif isinstance(owner, Instance) and values.attribute(owner, name) <= {
        OPAQUE,
        owner,
    }:
        if owner.is_class and name == "apply" and "forward" in owner.attributes:
            yield _custom_function(frame, owner, call)
        else:
            is_forward = name == "forward" and owner.is_a(nn.Module)
            yield LayerCall(owner) if is_forward else LibraryCall(name, owner)
    else:
        for function in values.attribute(owner, name):
            yield from calling(frame, function, call)


def _custom_function(frame: Frame, function: Instance, call: ast.Call) -> Callee:
    forward = function.attributes["forward"]
    if not isinstance(forward, UserFunction):
        return None
    has_context = "setup_context" not in function.attributes
    context = Instance("ctx", (torch.autograd.function.FunctionCtx,))
    return _enter(frame, forward, call, context if has_context else None)


def calling(frame: Frame, function: Value, call: ast.Call | None) -> Iterator[Callee]:
    """Without `call`, the caller is installed code and the arguments are unknown."""
    match function:
        case UserFunction():
            yield _enter(frame, function, call, None)
        case Method(UserFunction() as inner, owner):
            yield _enter(frame, inner, call, None if _is_static(inner) else owner)
        case Method(Installed(inner), owner):
            yield LibraryCall(getattr(inner, "__name__", ""), owner)
        case Installed(inner) if inner not in torch_facts.UNFOLLOWED:
            if name := torch_facts.operator_name(inner):
                yield Operation(name, tuple(call.args) if call else ())
            else:
                yield LibraryCall(getattr(inner, "__name__", ""), None, inner)
        case Instance(is_class=True):
            made = StandIn(function.class_name, function.bases, function, complete=False)
            start = function.attributes.get("__init__")
            if isinstance(start, UserFunction):
                yield _enter(frame, start, call, made)
            else:
                yield LibraryCall("", None, made.bases[0])
        case Instance() if function is not FROM_LIBRARY and not values.is_tensor(function):
            is_module = function.is_a(nn.Module)
            (entry,) = values.attribute(function, "forward" if is_module else "__call__")
            if isinstance(entry, UserFunction | Method):
                yield from calling(frame, entry, call)
            else:
                yield LayerCall(function) if is_module else LibraryCall("__call__", function)
        case Constant(None):
            pass
        case _:
            yield None


def _enter(
    frame: Frame, function: UserFunction, call: ast.Call | None, owner: Value | None
) -> Callee:
    if frame.depth >= MAX_DEPTH:
        return None
    names = parameters_of(function.node)
    given = {names.pop(0): only(owner)} if owner is not None and names else {}
    signature = function.node.args
    rest = signature.vararg.arg if signature.vararg else None
    slots = [a.arg for a in (*signature.posonlyargs, *signature.args) if a.arg in names]
    arguments: list[tuple[str, ast.expr]] = []
    is_exact = call is not None
    for index, argument in enumerate(call.args if call else ()):
        is_exact &= not isinstance(argument, ast.Starred)
        taking = slots[index : index + 1 if is_exact else None] or filter(None, [rest])
        arguments += [(name, argument) for name in taking]
    for keyword in call.keywords if call else ():
        is_exact &= keyword.arg is not None
        taking = [keyword.arg] if keyword.arg in names else names[-1:] if keyword.arg else names
        arguments += [(name, keyword.value) for name in taking]
    for name, argument in arguments:
        found = frame.resolve(argument)
        if isinstance(argument, ast.Starred):
            found = union(map(values.elements, found))
        given[name] = given.get(name, frozenset()) | found
    for name, default in defaults_of(function.node).items():
        if is_exact and name not in given and isinstance(default, ast.Constant):
            given[name] = only(Constant(default.value))
    return UserCall(frame.frames.get(function, given, frame.depth + 1), tuple(arguments))


def indirect_callees(frame: Frame, call: ast.Call) -> list[Callee]:
    """What the installed code behind `call` may run in turn: hooks, submodules, callbacks."""
    behind: list[Value] = []
    for value in frame.resolve(call.func):
        if isinstance(value, Instance) and value.is_a(nn.Module):
            is_installed = LayerCall(value) in frame.callees(call)
            for module in values.submodules(value) if is_installed else [value]:
                behind += values.hooks(module, "_forward_pre_hooks", "_forward_hooks")
                behind += [module] * (module is not value and module.user_class is not None)
        elif isinstance(value, Instance) and value.is_a(functools.partial):
            behind.append(value.attributes.get("func", OPAQUE))
    for callee in frame.callees(call):
        if isinstance(callee, LibraryCall) and not torch_facts.only_reads(callee.function):
            given = union(map(frame.resolve, [*call.args, *(k.value for k in call.keywords)]))
            behind += [v for v in given if isinstance(v, UserFunction | Method)]
    return [callee for value in behind for callee in calling(frame, value, None)]


def _is_static(function: UserFunction) -> bool:
    decorators = getattr(function.node, "decorator_list", ())
    return any(isinstance(each, ast.Name) and each.id == "staticmethod" for each in decorators)
