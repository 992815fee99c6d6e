"""What an expression may stand for, and the ways from one such value to the next."""

from __future__ import annotations

import inspect
import types
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from inplace_magic.model.objects import (
    OPAQUE,
    Constant,
    Installed,
    Instance,
    Method,
    Object,
    TensorObject,
    UserFunction,
)


@dataclass(frozen=True, slots=True)
class Gradient:
    """A gradient is the `.grad` of one memory. With None, it may be that of any."""

    memory: int | None


Value = Object | Gradient
Values = frozenset[Value]

COMPUTED = Instance("Tensor", (Tensor,))  # what an operator or a torch function returns
FROM_LIBRARY = Instance("object", (object,))  # what any other installed function returns
UNKNOWN: Values = frozenset({OPAQUE})
CONTAINERS = (list, dict, set, deque)
PLAIN_DATA = (*CONTAINERS, str, tuple)
METADATA = frozenset({"shape", "dtype", "device", "ndim", "requires_grad", "is_leaf", "is_cuda"})


def only(value: Value) -> Values:
    return frozenset({value})


def union(groups: Iterable[Iterable[Value]]) -> Values:
    return frozenset().union(*groups)


def is_a(value: Value | None, *classes: type) -> bool:
    return isinstance(value, Instance) and value.is_a(*classes)


def is_tensor(value: Value) -> bool:
    return isinstance(value, TensorObject | Gradient) or is_a(value, Tensor)


class StandIn(Instance):
    """A stand-in takes the place of an object that an expression will make."""


def certain(found: Values) -> Object | None:
    """Return the object, if there is only one possibility."""
    match list(found):
        case [value] if not isinstance(value, Gradient):
            return value
    return None


def container(of_class: type, members: Iterable[Value]) -> Instance:
    """Make a container whose members are at unknown positions."""
    held = (member for member in members if not isinstance(member, Gradient))
    return StandIn(of_class.__name__, of_class.__mro__, items={object(): each for each in held})


def literal(of_class: type, members: dict[Hashable, Values]) -> Instance:
    """Make a container in which a member that is certain can be found by its key."""
    made = container(of_class, union(found for found in members.values() if len(found) > 1))
    made.items |= {key: held for key, found in members.items() if (held := certain(found))}
    made.complete = False
    return made


def attribute(owner: Value, name: str) -> Value:
    match owner:
        case TensorObject(info) if name == "grad":
            return Gradient(info.memory)
        case Installed(value):
            return _installed(inspect.getattr_static(value, name, OPAQUE))
        case Instance() if name in owner.attributes:
            return owner.attributes[name]
        case Instance() if name in owner.fields:
            return owner.items[owner.fields.index(name)]
        case Instance(user_class=Instance(attributes=members)) if name in members:
            member = members[name]
            return Method(member, owner) if isinstance(member, UserFunction) else member
    return _unrecorded_attribute(owner, name)


def _unrecorded_attribute(owner: Value, name: str) -> Value:
    if name == "grad":
        return Gradient(None)
    if is_tensor(owner):
        return COMPUTED if name in METADATA else owner
    if is_a(owner, Optimizer) or owner is FROM_LIBRARY:
        return owner  # `param_groups` leads to the parameters, as the optimizer does
    return OPAQUE


def elements(whole: Value) -> Values:
    """Return what iterating over `whole`, or indexing it, may give."""
    if is_tensor(whole):
        return only(whole)
    if isinstance(whole, Instance) and whole.items:
        return frozenset(whole.items.values())
    return only(FROM_LIBRARY) if isinstance(whole, Instance | Constant) else UNKNOWN


def item(whole: Value, keys: Values) -> Values:
    match whole, list(keys):
        case Instance(items=items), [Constant(key)] if not whole.is_a(Optimizer):
            if type(key) is int and key < 0 and whole.complete:
                key += len(items)
            if key in items:
                return only(items[key])
    return elements(whole)


def unpacked(wholes: Values, position: tuple[int, ...]) -> Values:
    """Return what unpacking any of `wholes` may put at `position`, such as (1, 0)."""
    for index in position:
        wholes = union(_member(whole, index) for whole in wholes)
    return wholes


def _member(whole: Value, index: int) -> Values:
    # The pairs of `named_children()` and the like are not modelled: a member stands for its pair.
    is_sequence = is_a(whole, *PLAIN_DATA, nn.Sequential, nn.ModuleList)
    if isinstance(whole, Instance | TensorObject) and not is_sequence:
        return only(whole)
    return item(whole, only(Constant(index)))


def reachable(starts: Iterable[Value]) -> Iterator[Value]:
    """Yield `starts` and everything inside them."""
    seen: set[Value] = set()
    waiting = list(starts)
    while waiting:
        value = waiting.pop()
        if value not in seen:
            seen.add(value)
            yield value
            if isinstance(value, Instance) and not value.is_class:
                waiting += value.members()
            elif isinstance(value, Method):
                waiting.append(value.owner)


def submodules(module: Instance) -> Iterator[Instance]:
    """Yield `module`, and then all modules that are registered beneath it."""
    found = {module: None}
    waiting = [module]
    while waiting:
        for member in waiting.pop().attributes.values():
            if isinstance(member, Instance) and member.is_a(nn.Module) and member not in found:
                found[member] = None
                waiting.append(member)
    return iter(found)


def own_tensors(owner: Value) -> list[TensorObject]:
    """Return the parameters and buffers of a module, or the parameters of an optimizer."""
    if not isinstance(owner, Instance):
        return []
    if not owner.is_a(nn.Module):
        return [value for value in reachable([owner]) if isinstance(value, TensorObject)]
    members = (member for module in submodules(owner) for member in module.attributes.values())
    return [member for member in members if isinstance(member, TensorObject)]


def parameters(owner: Value) -> frozenset[int]:
    """Return the memories of the leaves that a module or an optimizer holds."""
    return frozenset(t.info.memory for t in own_tensors(owner) if t.info.is_plain_leaf)


def hooks(
    module: Instance, tables: Iterable[str] = ("_forward_pre_hooks", "_forward_hooks")
) -> list[Value]:
    found = (module.attributes.get(table) for table in tables)
    return [hook for table in found if isinstance(table, Instance) for hook in table.items.values()]


def _installed(value: object) -> Value:
    if value is OPAQUE:
        return OPAQUE
    if isinstance(value, int | float | str | torch.dtype | None):
        return Constant(value)
    value = getattr(value, "__func__", value) if isinstance(value, staticmethod) else value
    is_code = isinstance(value, type | types.ModuleType) or inspect.isroutine(value)
    return Installed(value) if is_code else FROM_LIBRARY
