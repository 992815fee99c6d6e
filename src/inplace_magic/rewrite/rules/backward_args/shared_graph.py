"""Looks at what happens around a backward call that shares its graph with other calls."""

from __future__ import annotations

import ast

from inplace_magic.analysis.frames import Frame
from inplace_magic.model.objects import GraphNode, TensorObject, nodes_below
from inplace_magic.rewrite.backward_calls import in_words, is_backward_or_grad
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.updates import Interruption
from inplace_magic.source.names import names_bound, names_read, own_nodes


def require_no_update_between(case: Case) -> None:
    """Decline if weights of the shared graph may change between the two backward passes."""
    interruption = Interruption(case)
    if interruption.updated:
        weights = in_words(case, interruption.updated)
        reason = f"this line may update {weights} between the two backward passes"
        raise Declined(reason, at=interruption.order.earlier[0])


def leading_to(targets: set[GraphNode], graph: set[GraphNode]) -> set[GraphNode]:
    """Return the targets, and the nodes of `graph` from which a gradient flows to one."""
    parents: dict[GraphNode, list[GraphNode]] = {}
    for node in graph:
        for child in node.children:
            parents.setdefault(child, []).append(node)
    reached, waiting = set(targets), list(targets)
    while waiting:
        above = set(parents.get(waiting.pop(), ())) - reached
        reached |= above
        waiting += above
    return reached


def later_backwards(case: Case) -> list[ast.Call]:
    """Return the backward calls below the failing one that would meet the same fault."""
    site = case.backward.visit.site
    frame, failing = case.frame(site), statement_of(site)
    block = site.document.block_of(failing)
    spoiled = _spoiled_variables(case, frame)
    found = []
    for statement in block[block.index(failing) + 1 :]:
        calls = _backward_calls(statement, frame)
        found += [call for call in calls if names_read(call) & spoiled]
        if names_read(statement) & spoiled:
            spoiled |= names_bound(statement)
        else:
            spoiled -= names_bound(statement)
    return found


def _spoiled_variables(case: Case, frame: Frame) -> set[str]:
    """Return the variables whose graph holds a node that the failing backward could not run."""
    faulty = {node for node in nodes_below(case.program.surroundings.roots) if node.is_faulty}
    return {
        name
        for name, value in frame.seen.items()
        if isinstance(value, TensorObject) and value.node and faulty & nodes_below([value.node])
    }


def _backward_calls(statement: ast.stmt, frame: Frame) -> list[ast.Call]:
    calls = (node for node in own_nodes(statement) if isinstance(node, ast.Call))
    return [call for call in calls if all(map(is_backward_or_grad, frame.callees(call)))]
