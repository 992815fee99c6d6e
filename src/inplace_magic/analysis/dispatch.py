"""What calling a value runs: a user's function, a torch operation, a layer or installed code.

The value is given. Finding the values behind an expression is the job of `frames`.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass

from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.values import COMPUTED, FROM_LIBRARY, StandIn, Value
from inplace_magic.model.objects import OPAQUE, Constant, Installed, Instance, Method, UserFunction


@dataclass(frozen=True)
class Entry:
    """A call enters one of the user's functions."""

    function: UserFunction
    owner: Value | None = None  # what it gets as `self` or `ctx`


@dataclass(frozen=True)
class Operation:
    """A call runs a torch function or a tensor's method."""

    name: str
    operands: tuple[ast.expr, ...]  # the tensor of a method comes first


@dataclass(frozen=True)
class LayerCall:
    """A call runs the installed `forward` of a module."""

    module: Instance


@dataclass(frozen=True)
class LibraryCall:
    """A call runs any other installed code: a method of `owner`, or `function`."""

    name: str
    owner: Value | None = None
    function: object = None

    @property
    def owner_classes(self) -> list[str]:
        bases = self.owner.bases if isinstance(self.owner, Instance) else ()
        return [base.__name__ for base in bases]


Target = Entry | Operation | LayerCall | LibraryCall | None  # None stands for unknown code


def of_value(function: Value, call: ast.Call | None) -> list[Target]:
    """Return what calling `function` runs. There is no `call` if installed code is the caller."""
    match function:
        case UserFunction():
            return [Entry(function)]
        case Method(UserFunction() as inner, owner):
            return [Entry(inner, None if _is_static(inner) else owner)]
        case Method(Installed(inner), owner):
            return [LibraryCall(getattr(inner, "__name__", ""), owner)]
        case Installed(inner):
            return [_of_installed(inner, call)]
        case Instance(is_class=True):
            return [_of_class(function)]
        case Instance():
            return _of_instance(function, call)
        case Constant(None):  # the program does not call it while it is None
            return []
    return [None]


def _of_installed(function: object, call: ast.Call | None) -> Target:
    if function in torch_facts.UNFOLLOWED:
        return None
    if name := torch_facts.operator_name(function):
        return Operation(name, tuple(call.args) if call else ())
    return LibraryCall(getattr(function, "__name__", ""), function=function)


def _of_class(user_class: Instance) -> Target:
    made = StandIn(user_class.class_name, user_class.bases, user_class, complete=False)
    initializer = user_class.attributes.get("__init__")
    if isinstance(initializer, UserFunction):
        return Entry(initializer, made)
    return LibraryCall("", function=made.bases[0])


def _of_instance(instance: Instance, call: ast.Call | None) -> list[Target]:
    if instance is FROM_LIBRARY or values.is_tensor(instance):
        return [None]
    is_module = instance.is_a(nn.Module)
    method = values.attribute(instance, "forward" if is_module else "__call__")
    if isinstance(method, UserFunction | Method):
        return of_value(method, call)
    return [LayerCall(instance) if is_module else LibraryCall("__call__", instance)]


def of_method(owner: Value, method: ast.Attribute, call: ast.Call) -> list[Target]:
    """Return what `call` runs if `owner` is the object before the dot of `method`."""
    if isinstance(owner, Constant) and owner.value is None:
        return []
    is_vague = owner is OPAQUE or owner is FROM_LIBRARY or isinstance(owner, Constant)
    if is_vague or values.is_tensor(owner):
        return [_by_method_name(owner, method, call)]
    function = values.attribute(owner, method.attr)
    if isinstance(owner, Instance) and function in (OPAQUE, owner):
        return [_of_installed_method(owner, method.attr)]
    return of_value(function, call)


def _by_method_name(owner: Value, method: ast.Attribute, call: ast.Call) -> Target:
    """Judge a method by its name, since the owner is a tensor or its class is not known."""
    name = method.attr
    if name == "backward":
        return LibraryCall(name, COMPUTED)
    if name in dir(Tensor):
        return Operation(name, (method.value, *call.args))
    is_plain = any(hasattr(plain, name) for plain in values.PLAIN_DATA)
    is_followed = owner is not OPAQUE and name not in ("step", "zero_grad")
    return LibraryCall(name, FROM_LIBRARY) if is_plain or is_followed else None


def _of_installed_method(owner: Instance, name: str) -> Target:
    if owner.is_class and name == "apply" and "forward" in owner.attributes:
        return _of_custom_function(owner)
    if name == "forward" and owner.is_a(nn.Module):
        return LayerCall(owner)
    return LibraryCall(name, owner)


def _of_custom_function(function: Instance) -> Target:
    forward = function.attributes["forward"]
    if not isinstance(forward, UserFunction):
        return None
    if "setup_context" in function.attributes:
        return Entry(forward)
    return Entry(forward, Instance("ctx", (FunctionCtx,)))


def of_super(owner: Value, name: str) -> Target:
    """Return what `super().name()` runs. Only an installed base class is followed."""
    if not isinstance(owner, Instance) or not any(name in vars(base) for base in owner.bases):
        return None
    if name == "forward":
        return LayerCall(owner) if owner.bases[0] is not nn.Module else None
    return LibraryCall(name, owner)


def _is_static(function: UserFunction) -> bool:
    decorators = getattr(function.node, "decorator_list", ())
    return any(isinstance(each, ast.Name) and each.id == "staticmethod" for each in decorators)


def match_arguments(
    call: ast.Call, signature: ast.arguments, parameters: list[str]
) -> list[tuple[str, ast.expr]]:
    """Pair each argument with every one of the still open `parameters` that may receive it."""
    positional = [each.arg for each in (*signature.posonlyargs, *signature.args)]
    positional = [name for name in positional if name in parameters]
    rest = [signature.vararg.arg] if signature.vararg else []
    pairs: list[tuple[str, ast.expr]] = []
    is_exact = True  # after `*args`, an argument may land in any later position
    for index, argument in enumerate(call.args):
        is_exact &= not isinstance(argument, ast.Starred)
        takers = positional[index : index + 1] if is_exact else positional[index:]
        pairs += [(name, argument) for name in takers or rest]
    return pairs + _match_keywords(call, parameters)


def _match_keywords(call: ast.Call, parameters: list[str]) -> list[tuple[str, ast.expr]]:
    pairs: list[tuple[str, ast.expr]] = []
    for keyword in call.keywords:
        if keyword.arg is None:
            takers = parameters
        elif keyword.arg in parameters:
            takers = [keyword.arg]
        else:
            takers = parameters[-1:]  # `**kwargs`
        pairs += [(name, keyword.value) for name in takers]
    return pairs
