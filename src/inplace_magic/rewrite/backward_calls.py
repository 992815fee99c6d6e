"""Edits to the arguments of a backward call: `inputs=` and `retain_graph=`."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from inplace_magic.analysis import values
from inplace_magic.analysis.bindings import own_nodes
from inplace_magic.analysis.calls import is_backward, is_grad
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.gradients import Reader, readers
from inplace_magic.analysis.paths import stable_paths
from inplace_magic.analysis.values import Value
from inplace_magic.model.events import Backward, Site
from inplace_magic.model.objects import OPAQUE, TensorObject, nodes_below
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.source import expressions

SAME_UPDATES = "Each update uses the same gradients as written."
_MOST_PARTS = 4


@dataclass(frozen=True)
class Demand:
    """The leaves whose gradient from one backward call is read before it is cleared."""

    call: ast.Call
    frame: Frame
    leaves: frozenset[int]
    may_change: bool  # as the code freezes and thaws parameters
    optimizer: ast.expr | None = None  # if it is another one each time


def demand_of(case: Case, backward: Backward) -> Demand:
    site = backward.visit.site
    if not isinstance(site.node, ast.Call):
        raise Declined
    return demand_at(case, site.node, case.frame(site), backward.leaves)


def demand_at(case: Case, call: ast.Call, frame: Frame, reached: frozenset[int]) -> Demand:
    if not all(map(is_backward, frame.callees(call))):
        raise Declined
    program = case.program
    if any("Checkpoint" in node.name for node in nodes_below(program.surroundings.roots)):
        raise Declined  # a reentrant checkpoint refuses `inputs=` and `autograd.grad`
    # A branch that has not run yet may lead to more of what a step updates.
    reachable = reached | program.used_by_other_branches
    found = [r for r in readers(program, call, program.leaves | reached) if r.memories & reachable]
    if optimizer := _own_optimizer(call, frame, found):
        leaves = values.parameters(frame.current(optimizer) or OPAQUE)
    else:
        leaves = frozenset().union(*(reader.memories for reader in found))
    return Demand(call, frame, leaves, program.freezes, optimizer)


def _own_optimizer(call: ast.Call, frame: Frame, found: list[Reader]) -> ast.expr | None:
    """`opts[i]` in `opts[i].zero_grad(); loss.backward(); opts[i].step()`."""
    statement = frame.document.statement_of(call)
    block = frame.document.block_of(statement)
    index = block.index(statement)
    before, after = set(own_nodes(*block[:index])), set(own_nodes(*block[index + 1 :]))
    match list({reader.node for reader in found}):
        case [ast.Call(ast.Attribute(optimizer, "step")) as step] if step in after:
            pass
        case _:
            return None
    options = frame.resolve(optimizer)
    if len(options) < 2 or not all(values.is_a(each, Optimizer) for each in options):
        return None
    is_cleared = any(
        expressions.called_name(node) == "zero_grad"
        and ast.dump(expressions.receiver(node) or node) == ast.dump(optimizer)
        for node in before
    )
    is_rebound = expressions.names_read(optimizer) & expressions.names_bound(*block)
    return optimizer if is_cleared and not is_rebound else None


def restriction(demand: Demand) -> Edit:
    """Makes the call compute the demanded gradients and no others."""
    call = demand.call
    if len(call.args) > 1 or expressions.keyword(call, "inputs"):
        raise Declined
    return edits.set_argument(demand.frame.document, call, "inputs", as_list(demand))


def never_stepped(case: Case, dropped: frozenset[int]) -> tuple[str, ...]:
    """Those that an optimizer holds, but whose step is not in the code that was checked."""
    stepped = {location.key for location in case.program.everything.steps} | case.trace.stepped
    return case.named(dropped & case.program.held - stepped)


def as_list(demand: Demand) -> str:
    if not demand.leaves:
        raise Declined
    frame = demand.frame
    if demand.optimizer:
        text, options = frame.document.brief(demand.optimizer), frame.resolve(demand.optimizer)
        return _of_optimizer(demand, text, options)
    return (not demand.may_change and _by_owners(demand)) or _by_optimizers(demand)


def _by_owners(demand: Demand) -> str | None:
    paths = list(stable_paths(demand.frame))
    parts, left = [], set(demand.leaves)
    for text, value in sorted(paths, key=lambda path: -len(values.parameters(path[1]))):
        held = values.parameters(value)
        is_module = values.is_a(value, nn.Module) and not _has_frozen(value)
        if is_module and held and held <= left:
            parts.append(f"*{text}.parameters()")
            left -= held
    for text, value in paths:
        if (
            isinstance(value, TensorObject)
            and value.info.is_plain_leaf
            and value.info.memory in left
        ):
            parts.append(text)
            left.remove(value.info.memory)
    if left or len(parts) > _MOST_PARTS:
        return None
    is_one_module = len(parts) == 1 and parts[0].startswith("*")
    return f"list({parts[0][1:]})" if is_one_module else f"[{', '.join(parts)}]"


def _by_optimizers(demand: Demand) -> str:
    parts, left = [], set(demand.leaves)
    for text, value in stable_paths(demand.frame):
        held = values.parameters(value) if values.is_a(value, Optimizer) else frozenset()
        if left & held and held <= demand.leaves:
            parts.append(_of_optimizer(demand, text, values.only(value)))
            left -= held
    if left:
        raise Declined
    return " + ".join(parts)


def _of_optimizer(demand: Demand, text: str, options: values.Values) -> str:
    trained = " if p.requires_grad" * (demand.may_change or any(map(_has_frozen, options)))
    return f'[p for g in {text}.param_groups for p in g["params"]{trained}]'


def _has_frozen(owner: Value) -> bool:
    return any(t.info.is_parameter and not t.info.requires_grad for t in values.own_tensors(owner))


def keeping_graph(call: ast.AST | None, frame: Frame) -> Edit:
    if not isinstance(call, ast.Call):
        raise Declined
    callees = frame.callees(call)
    has_room = len(call.args) < 2 or (all(map(is_grad, callees)) and len(call.args) < 4)
    if not (has_room and all(is_backward(callee) or is_grad(callee) for callee in callees)):
        raise Declined
    return edits.set_argument(frame.document, call, "retain_graph", "True")


def keeping_freed_graphs(case: Case) -> list[Edit]:
    sites = dict.fromkeys(freeing.visit.site for _, freeing in case.failure.freed)
    return [keeping_graph(site.node, case.frame(site)) for site in sites]


def later_backwards(case: Case, site: Site) -> list[ast.Call]:
    """Those after `site` in its block, whose loss comes from something computed before it."""
    frame, statement = case.frame(site), statement_of(site)
    block = site.document.block_of(statement)
    roots = set(case.program.surroundings.roots)
    ours = {node for node in nodes_below(roots) if node.is_faulty}
    found = []
    stale = {
        name
        for name, value in frame.seen.items()
        if isinstance(value, TensorObject)
        and value.node
        and not ours.isdisjoint(nodes_below([value.node]))
    }
    for later in block[block.index(statement) + 1 :]:
        for call in (node for node in own_nodes(later) if isinstance(node, ast.Call)):
            is_pass = all(is_backward(c) or is_grad(c) for c in frame.callees(call))
            found += [call] * (is_pass and bool(expressions.names_read(call) & stale))
        bound = expressions.names_bound(later)
        stale = stale | bound if expressions.names_read(later) & stale else stale - bound
    return found


def without_retain_graph(case: Case) -> list[Edit]:
    """Where the flag was only there to get past the error: on the program's one backward call."""
    site = case.backward.visit.site
    calls = {
        node
        for frame in case.program.frames
        for node in own_nodes(*frame.statements)
        if isinstance(node, ast.Call)
        and any(is_backward(c) or is_grad(c) for c in frame.callees(node))
    }
    flag = expressions.keyword(site.node, "retain_graph")
    if flag is None or calls != {site.node}:
        return []
    return [edits.remove_argument(site.document, calls.pop(), flag)]
