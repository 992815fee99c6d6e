"""Finds the lists of earlier results that grow from one iteration to the next."""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from inplace_magic.analysis.dispatch import LibraryCall
from inplace_magic.analysis.frames import Frame
from inplace_magic.model.objects import Instance, nodes_below
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import OldGraph
from inplace_magic.rewrite.rules.carried_graph.detaching import nodes_in
from inplace_magic.source.names import own_nodes

_ADDING = ("append", "appendleft", "extend", "insert")


@dataclass
class Store:
    """A store is a list or a deque, with the calls in the user's code that add to it."""

    held: Instance
    additions: list[tuple[ast.Call, Frame]]


def growing_lists(case: Case) -> list[Store]:
    found: dict[Instance, Store] = {}
    for frame in case.program.frames:
        for call, held in _additions_in(frame):
            found.setdefault(held, Store(held, [])).additions.append((call, frame))
    return list(found.values())


def stores_of(old: OldGraph) -> list[Store]:
    """Return the stores that hold a piece of the old graph."""
    pieces = nodes_below(old.entries)
    return [store for store in growing_lists(old.case) if nodes_in(store.held) & pieces]


def require_stores(old: OldGraph) -> list[Store]:
    if stores := stores_of(old):
        return stores
    raise Declined("no list was found that collects the results of earlier iterations")


def _additions_in(frame: Frame) -> Iterator[tuple[ast.Call, Instance]]:
    calls = (node for node in own_nodes(*frame.statements) if isinstance(node, ast.Call))
    for call in calls:
        for callee in frame.callees(call):
            match callee:
                case LibraryCall(name, Instance() as held) if name in _ADDING and call.args:
                    if held.is_a(list, deque):
                        yield call, held
