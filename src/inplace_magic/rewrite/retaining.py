"""Finds the graphs of earlier backward calls, and the `retain_graph=True` that none needs."""

from __future__ import annotations

import ast

from inplace_magic.analysis.program import body_of
from inplace_magic.diagnose.places import loop_between, loop_passes
from inplace_magic.model.objects import GraphNode, TensorObject, nodes_below
from inplace_magic.model.timeline import Backward, Visit
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import all_backward_calls
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.edits import Edit
from inplace_magic.source import expressions


def node_held_by(case: Case, visit: Visit, path: ast.expr) -> GraphNode | None:
    """Return the node of the tensor that `path` stood for in `visit`, if that is still held."""
    if info := visit.detail and visit.detail.values.get(path):
        alike = (each for each in case.program.tensors if each.info.memory == info.memory)
        return next((each.node for each in alike if each.info.base == info.base), None)
    now = case.frame(visit.site).current(path)
    node = now.node if isinstance(now, TensorObject) else None
    is_newer = node and node.made and node.made.time > visit.time
    return None if is_newer else node


def loss_node(case: Case, backward: Backward) -> GraphNode | None:
    """Return the root of a backward pass, if it was called on a variable that still holds it."""
    if backward is case.backward:
        return next(iter(case.surroundings.roots), None)
    call = backward.visit.site.node
    loss = expressions.receiver(call) if isinstance(call, ast.Call) else None
    node = node_held_by(case, backward.visit, loss) if loss else None
    return node if node and node.used_by else None


def without_needless_retaining(case: Case, running: set[GraphNode]) -> list[Edit]:
    """Remove `retain_graph=True` from two backward calls that no longer share a graph.

    `running` holds the nodes of the failing backward that it will still run after the rewrite.
    """
    failing = case.backward
    earlier = [each for each in case.trace.backwards if each.time < failing.time][-1:]
    pair = {each.visit.site.node: each for each in (*earlier, failing)}
    is_shared = any(node.saves and node.used_by not in (None, failing) for node in running)
    if is_shared or len(pair) != 2 or all_backward_calls(case) != pair.keys():
        return []
    found = []
    for call, backward in pair.items():
        flag = expressions.keyword(call, "retain_graph")
        if flag and isinstance(call, ast.Call) and _has_new_graph_each_time(case, backward):
            found.append(edits.remove_argument(backward.visit.site.document, call, flag))
    return found


def _has_new_graph_each_time(case: Case, backward: Backward) -> bool:
    root, loops = loss_node(case, backward), loop_passes(backward.visit)
    callers = (case.program.callers(body_of(level.site)) for level in backward.visit.chain())
    if root is None or not loops or any(len({c for c, _, _ in each}) > 1 for each in callers):
        return False
    return all(
        node.made
        and not loop_between(node.made, backward.visit)
        and any(loop is loops[-1][0] for loop, _, _ in loop_passes(node.made))
        for node in nodes_below([root])
        if node.saves
    )
