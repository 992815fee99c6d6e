"""Lists of earlier results that grow from one iteration to the next."""

from __future__ import annotations

import ast
from collections import deque
from dataclasses import dataclass

from inplace_magic.analysis import values
from inplace_magic.analysis.bindings import own_nodes
from inplace_magic.analysis.callees import LibraryCall
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.program import Program
from inplace_magic.model.objects import (
    Instance,
    TensorObject,
    nodes_below,
)
from inplace_magic.rewrite.old_graph import (
    OldGraph,
)

_ADDING = ("append", "appendleft", "extend", "insert")


@dataclass
class Store:
    held: Instance
    additions: list[tuple[ast.Call, Frame]]


def additions(program: Program) -> dict[Instance, Store]:
    found: dict[Instance, Store] = {}
    for frame in program.frames:
        for call in (node for node in own_nodes(*frame.statements) if isinstance(node, ast.Call)):
            for callee in frame.callees(call):
                match callee:
                    case LibraryCall(name, Instance() as held) if name in _ADDING and call.args:
                        if held.is_a(list, deque):
                            found.setdefault(held, Store(held, [])).additions.append((call, frame))
    return found


def stores_of(old: OldGraph) -> list[Store]:
    """Those that hold a piece of the old graph."""
    pieces = nodes_below(old.entries)

    def holds(store: Store) -> bool:
        tensors = (v for v in values.reachable([store.held]) if isinstance(v, TensorObject))
        return any(tensor.node in pieces for tensor in tensors)

    return list(filter(holds, additions(old.case.program).values()))
