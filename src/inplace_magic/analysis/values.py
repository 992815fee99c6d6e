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
    """The `.grad` of one memory, or of any."""

    memory: int | None


Value = Object | Gradient
Values = frozenset[Value]

COMPUTED = Instance("Tensor", (Tensor,))  # what an operator or a torch function returns
FROM_LIBRARY = Instance("object", (object,))  # what any other installed function returns
UNKNOWN: Values = frozenset({OPAQUE})
PLAIN_DATA = (list, dict, set, deque, str, tuple)
METADATA = frozenset({"shape", "dtype", "device", "ndim", "requires_grad", "is_leaf", "is_cuda"})


def only(value: Value) -> Values:
    return frozenset({value})


def union(groups: Iterable[Iterable[Value]]) -> Values:
    return frozenset().union(*groups)


def is_a(value: Value, *kinds: type) -> bool:
    return isinstance(value, Instance) and value.is_a(*kinds)


def is_tensor(value: Value) -> bool:
    return isinstance(value, TensorObject | Gradient) or is_a(value, Tensor)


class StandIn(Instance):
    """For an object that an expression will make."""


def container(kind: type, members: Iterable[Value]) -> Instance:
    """A new container, with members at unknown positions."""
    held = (member for member in members if not isinstance(member, Gradient))
    return StandIn(kind.__name__, kind.__mro__, items={object(): member for member in held})


def literal(kind: type, members: dict[Hashable, Values]) -> Instance:
    """As `container`, but a member that is certain can be found by its key."""
    made = container(kind, union(found for found in members.values() if len(found) > 1))
    certain = {key: next(iter(found)) for key, found in members.items() if len(found) == 1}
    made.items |= {key: held for key, held in certain.items() if not isinstance(held, Gradient)}
    made.complete = False
    return made


def attribute(owner: Value, name: str) -> Values:
    match owner:
        case TensorObject(info) if name == "grad":
            return only(Gradient(info.memory))
        case Installed(value):
            return only(_installed(inspect.getattr_static(value, name, OPAQUE)))
        case Instance() if name in owner.attributes:
            return only(owner.attributes[name])
        case Instance() if name in owner.fields:
            return only(owner.items[owner.fields.index(name)])
        case Instance(user_class=Instance(attributes=members)) if name in members:
            member = members[name]
            return only(Method(member, owner) if isinstance(member, UserFunction) else member)
    if name == "grad":
        return only(Gradient(None))
    if is_tensor(owner):
        return only(COMPUTED if name in METADATA else owner)
    if is_a(owner, Optimizer) or owner is FROM_LIBRARY:
        return only(owner)  # `param_groups` leads to the parameters, as the optimizer does
    return UNKNOWN


def elements(whole: Value) -> Values:
    """What iterating over `whole`, or indexing it, may give."""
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


def reachable(starts: Iterable[Value]) -> Iterator[Value]:
    """`starts` and everything inside them."""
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
    """`module` and those that are registered beneath it."""
    found = {module: None}
    waiting = [module]
    while waiting:
        for member in waiting.pop().attributes.values():
            if isinstance(member, Instance) and member.is_a(nn.Module) and member not in found:
                found[member] = None
                waiting.append(member)
    return iter(found)


def own_tensors(owner: Value) -> list[TensorObject]:
    """The parameters and buffers of a module, or the parameters of an optimizer."""
    if not isinstance(owner, Instance):
        return []
    if not owner.is_a(nn.Module):
        return [value for value in reachable([owner]) if isinstance(value, TensorObject)]
    members = (member for module in submodules(owner) for member in module.attributes.values())
    return [member for member in members if isinstance(member, TensorObject)]


def parameters(owner: Value) -> frozenset[int]:
    return frozenset(t.info.memory for t in own_tensors(owner) if t.info.is_plain_leaf)


def hooks(module: Instance, *tables: str) -> list[Value]:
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
