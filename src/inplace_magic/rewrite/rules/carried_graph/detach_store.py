"""A list that later iterations read, such as a memory bank, may be meant to hold only values."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.effects import Effects, Location
from inplace_magic.analysis.frames import Frame
from inplace_magic.diagnose.places import loop_between
from inplace_magic.model.objects import GraphNode, Instance, TensorObject, nodes_below
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import without_retain_graph
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import OldGraph, old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.detaching import (
    cut_off,
    detached,
    nodes_in,
    require_gradient_left,
)
from inplace_magic.rewrite.rules.carried_graph.stores import Store, require_stores
from inplace_magic.source import expressions
from inplace_magic.words import listed_code

_DEEPEST_CALL = 8


@rule("detach results as they go into the list")
def detach_store(case: Case) -> Iterator[Candidate]:
    """Detach results as they go into a list that later iterations read.

    Before:
        bank = []
        for i in range(3):
            q = model(x)
            (q @ torch.cat([q, *bank]).T).sum().backward()
            bank.append(q)
            opt.step()

    After:
        bank = []
        for i in range(3):
            q = model(x)
            (q @ torch.cat([q, *bank]).T).sum().backward()
            bank.append(q.detach())
            opt.step()
    """
    old = old_graph(case)
    stores = require_stores(old)
    names = listed_code(_names_of(stores))
    stored = nodes_in(*(store.held for store in stores))
    if not nodes_below(stored).issuperset(old.entries):
        raise Declined(f"the loss may also use earlier results that are not in {names}")
    detaching = [
        edit
        for store in stores
        for call, frame in store.additions
        for edit in _detach_argument(call, frame, store.held)
    ]
    is_record = _is_record_of_past(old, stores, stored)
    cut = old.entries if is_record else stored
    require_gradient_left(case, cut)
    yield Candidate(
        (*detaching, *without_retain_graph(case)),
        f"detach what goes into {names}",
        Standing.READING if is_record else Standing.CHOICE,
        "The stored results keep their values, but backward no longer goes into them.",
        f"if {names} is a record of the past",
        stops_gradients=case.named(cut_off(case, cut)),
    )


def _names_of(stores: list[Store]) -> list[str]:
    names = (
        frame.document.brief(expressions.receiver(call) or call)
        for store in stores
        for call, frame in store.additions
    )
    return list(dict.fromkeys(names))


def _detach_argument(call: ast.Call, frame: Frame, store: Instance) -> Iterator[Edit]:
    """Detach what `call` adds, which is taken to be built like the last item of `store`."""
    if expressions.called_name(call) == "extend":
        raise Declined("this line adds several results at once, with `extend`", at=call)
    argument, last = call.args[-1], list(store.items.values())[-1]
    parts, members = [argument], [last]
    if isinstance(argument, ast.Tuple | ast.List) and isinstance(last, Instance):
        parts, members = argument.elts, list(last.items.values())
    if len(parts) != len(members):
        raise Declined("what this line adds does not look like the list's last item", at=call)
    for part, member in zip(parts, members, strict=True):
        if not nodes_in(member):
            continue
        if isinstance(member, TensorObject):
            yield from edits.append(frame.document, part, ".detach()")
        else:
            text = detached(edits.as_atom(frame.document, part), member)
            yield edits.replace(frame.document, part, text)


def _is_record_of_past(old: OldGraph, stores: list[Store], stored: set[GraphNode]) -> bool:
    """Say whether the loss takes only old results from the stores, so that no new one is cut."""
    backward = old.case.backward.visit
    used = stored & nodes_below(old.case.surroundings.roots)
    visits = (node.made for node in used if node.made)
    # In a window of several iterations that share one backward, the earlier ones are new too.
    is_window = any(
        visit.time > old.earlier.time and loop_between(visit, backward) for visit in visits
    )
    if old.is_only_summed or is_window:
        return False
    return all(_is_read_first(old, store.held) for store in stores)


def _is_read_first(old: OldGraph, store: Instance) -> bool:
    """Say whether an iteration has done all its reading of `store` before it adds to it."""
    case, items = old.case, Location("state", store)
    frame = case.frame(old.level.site)
    block = old.loop.body if old.loop else frame.statements
    for _ in range(_DEEPEST_CALL):
        effects = [case.effects([statement], frame) for statement in block]
        adding = next((index for index, own in enumerate(effects) if items in own.writes), None)
        if adding is None or _is_read_on_way_to_backward(items, effects, adding):
            return False
        if any(items in own.reads for own in effects[:adding]):
            return True
        # One statement may both read and add, so look into the function that it calls.
        frame = _frame_that_writes(case, items, block[adding], frame)
        block = frame.statements
    return False


def _is_read_on_way_to_backward(items: Location, effects: list[Effects], adding: int) -> bool:
    backwards = (index for index, own in enumerate(effects) if own.runs_backward)
    last = max(backwards, default=len(effects))
    return any(items in own.reads - own.writes for own in effects[adding + 1 : last + 1])


def _frame_that_writes(case: Case, items: Location, statement: ast.stmt, frame: Frame) -> Frame:
    """Return the function that `statement` calls to write `items`, or else its own `frame`."""
    inside = set(ast.walk(statement))
    for call, _, callee in case.program.calls:
        if call in inside and items in case.effects(callee.statements, callee).writes:
            return callee
    return frame
