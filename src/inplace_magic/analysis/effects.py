"""The model of what statements read, write and draw at random."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from inplace_magic.analysis import values
from inplace_magic.analysis.values import Gradient, Value
from inplace_magic.model.objects import Instance, TensorObject

# "state" is whatever else an object holds: its items, an optimizer's moments, a module's mode.
Aspect = Literal["variable", "attribute", "state", "memory", "gradient", "graph"]


class Location(NamedTuple):
    """A location is something that a statement can read or write."""

    kind: Aspect
    key: Hashable = None  # None stands for every location of that aspect


@dataclass(frozen=True)
class Effects:
    """Effects are all that some code may do, on any path. They decide whether it can be moved."""

    reads: frozenset[Location] = frozenset()
    writes: frozenset[Location] = frozenset()
    clears: frozenset[int] = frozenset()  # the gradients of these memories, without reading them
    steps: frozenset[Location] = frozenset()  # memories that an optimizer updates
    forwards: frozenset[int] = frozenset()  # memories that a called module computes with
    trusts: frozenset[ast.Call] = frozenset()  # calls that neither ran nor can be read
    accumulates: bool = False  # a backward pass that adds to `.grad`
    draws: bool = False  # random numbers
    may_leave: bool = False  # by `continue`, `break`, `return` or `raise`
    is_unknown: bool = False  # it may do anything

    def __or__(self, other: Effects) -> Effects:
        return total((self, other))

    @property
    def runs_backward(self) -> bool:
        return Location("graph") in self.writes

    def may_write(self, aspect: Aspect, keys: Iterable[Hashable]) -> bool:
        return self.is_unknown or _meet(self.writes, locations(aspect, keys))

    def touches(self, aspect: Aspect) -> bool:
        return any(location.kind == aspect for location in self.reads | self.writes)


NONE, UNKNOWN = Effects(), Effects(is_unknown=True)
_WHOLE_ASPECTS = frozenset(map(Location, get_args(Aspect)))


def locations(aspect: Aspect, keys: Iterable[Hashable]) -> frozenset[Location]:
    return frozenset(Location(aspect, key) for key in keys)


def total(parts: Iterable[Effects]) -> Effects:
    some = [part for part in parts if part is not NONE]
    if len(some) < 2:
        return some[0] if some else NONE
    fields = zip(*(vars(part).values() for part in some), strict=True)
    return Effects(*map(_joined, fields))


def _joined(field: tuple[Any, ...]) -> Any:
    return any(field) if isinstance(field[0], bool) else frozenset().union(*field)


def may_leave(node: ast.AST, *, in_loop: bool = False) -> bool:
    """Tell whether the code may jump past what follows it."""
    if isinstance(node, ast.Return | ast.Raise | ast.Yield | ast.YieldFrom | ast.Await):
        return True
    if isinstance(node, ast.Break | ast.Continue):
        return not in_loop
    if isinstance(node, ast.FunctionDef | ast.Lambda | ast.ClassDef):
        return False
    in_loop |= isinstance(node, ast.For | ast.While)
    return any(may_leave(child, in_loop=in_loop) for child in ast.iter_child_nodes(node))


def commute(first: Effects, second: Effects) -> bool:
    """Tell whether two pieces of code give the same results in either order."""
    if first.is_unknown or second.is_unknown or first.may_leave or second.may_leave:
        return False
    clash = _meet(first.writes, second.reads | second.writes) or _meet(second.writes, first.reads)
    return not (clash or (first.draws and second.draws))


def _meet(first: frozenset[Location], second: frozenset[Location]) -> bool:
    return not first.isdisjoint(second) or _covers_any(first, second) or _covers_any(second, first)


def _covers_any(wholes: frozenset[Location], others: frozenset[Location]) -> bool:
    return any(other.kind == whole.kind for whole in _WHOLE_ASPECTS & wholes for other in others)


def contents(found: Iterable[Value], *, of_any: bool = False) -> frozenset[Location]:
    """Return the locations that using these values reads: tensors, arrays and containers.

    With `of_any`, every object counts with its state, and containers are not opened.
    """
    places = set()
    for value in found:
        if isinstance(value, TensorObject):
            places.add(Location("memory", value.info.memory))
        elif isinstance(value, Gradient):
            places.add(Location("gradient", value.memory))
        elif isinstance(value, Instance) and value not in (values.COMPUTED, values.FROM_LIBRARY):
            if value.is_a(*values.CONTAINERS, tuple) and not of_any:
                places |= {Location("state", value), *contents(value.items.values(), of_any=True)}
            elif of_any or value.bases[0].__module__ == "numpy":
                places.add(Location("state", value))
    return frozenset(places)


def clearing(gradients: Iterable[Value]) -> Effects:
    memories = [each.memory for each in gradients if isinstance(each, Gradient)]
    cleared = frozenset(memory for memory in memories if memory is not None)
    return Effects(writes=locations("gradient", memories), clears=cleared)
