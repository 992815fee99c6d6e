"""Detaches results as they go into a list that later iterations read."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis import values
from inplace_magic.analysis.effects import Location
from inplace_magic.analysis.frames import Frame
from inplace_magic.diagnose.places import listed_code, loop_between
from inplace_magic.model.objects import (
    Instance,
    TensorObject,
    nodes_below,
)
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import (
    without_retain_graph,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import (
    OldGraph,
    old_graph,
)
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.detaching import cut_off, detached
from inplace_magic.rewrite.rules.carried_graph.stores import stores_of
from inplace_magic.source import expressions


@rule("detach results as they go into the list")
def detach_store(case: Case) -> Iterator[Candidate]:
    old = old_graph(case)
    stores = stores_of(old)
    held = {
        t.node
        for s in stores
        for t in values.reachable([s.held])
        if isinstance(t, TensorObject) and t.node
    }
    if not stores or not set(old.entries) <= nodes_below(held):
        raise Declined
    found = []
    names: dict[str, None] = {}
    for store in stores:
        for call, frame in store.additions:
            found += _detached_argument(call, frame, store.held)
            names[frame.document.brief(expressions.receiver(call) or call)] = None
    # Where this iteration's own results reach the loss through the list, they would be cut too.
    # So would those of a window of several iterations that share one backward.
    window = (n.made for n in held & nodes_below(case.program.surroundings.roots) if n.made)
    is_window = any(
        v.time > old.earlier.time and loop_between(v, case.backward.visit) for v in window
    )
    is_bank = not (old.is_only_summed or is_window) and all(
        _is_read_first(case, old, store.held) for store in stores
    )
    stopped = cut_off(case, old.entries) if is_bank else cut_off(case, list(held))
    yield Candidate(
        (*found, *without_retain_graph(case)),
        f"detach what goes into {listed_code(names)}",
        Standing.READING if is_bank else Standing.CHOICE,
        "This changes the computation: stored results count as constants.",
        f"if {listed_code(names)} is a record of the past",
        case.named(stopped),
    )


def _detached_argument(call: ast.Call, frame: Frame, store: Instance) -> list[Edit]:
    argument, last = call.args[-1], list(store.items.values())[-1]
    parts, members = [argument], [last]
    if isinstance(argument, ast.Tuple | ast.List) and isinstance(last, Instance):
        parts, members = argument.elts, list(last.items.values())
    if len(parts) != len(members) or expressions.called_name(call) == "extend":
        raise Declined
    found = []
    for part, member in zip(parts, members, strict=True):
        if isinstance(member, TensorObject):
            found += edits.append(frame.document, part, ".detach()") if member.node else []
        elif any(
            isinstance(each, TensorObject) and each.node for each in values.reachable([member])
        ):
            text = detached(edits.as_atom(frame.document, part), member)
            found.append(edits.replace(frame.document, part, text))
    return found


def _is_read_first(case: Case, old: OldGraph, store: Instance) -> bool:
    """Whether an iteration has done all its reading of the list before it adds to it."""
    place = Location("state", store)
    frame = case.frame(old.level.site)
    block = old.loop.body if old.loop else frame.statements
    for _ in range(8):  # into the function, where one statement does both
        found = [case.effects([statement], frame) for statement in block]
        writing = next((index for index, own in enumerate(found) if place in own.writes), None)
        if writing is None:
            return False
        last = max((i for i, own in enumerate(found) if own.runs_backward), default=len(found))
        if any(place in own.reads - own.writes for own in found[writing + 1 : last + 1]):
            return False
        if any(place in own.reads for own in found[:writing]):
            return True
        callees = (
            callee
            for call, _, callee in case.program.calls
            if call in set(ast.walk(block[writing]))
        )
        frame = next((c for c in callees if place in case.effects(c.statements, c).writes), frame)
        block = frame.statements
    return False
