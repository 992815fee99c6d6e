"""Runs the spoiled part of the forward pass after the write."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator

from inplace_magic.analysis.bindings import own_nodes
from inplace_magic.analysis.calls import written_by
from inplace_magic.analysis.effects import locations
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.liveness import is_read
from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.diagnose.places import listed_code, loop_between
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import (
    demand_of,
)
from inplace_magic.rewrite.blocks import Order, order_of, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import (
    faulty_and_above,
)
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.situations import is_update
from inplace_magic.rewrite.updates import Interruption
from inplace_magic.source import expressions


@rule("run the forward pass again after the write")
def new_forward(case: Case) -> Iterator[Candidate]:
    spoiled = faulty_and_above(case)
    order, written_at = _order(case)
    frame, block = order.frame, order.block
    before = block[: order.last + 1]
    made = {node.made for node in spoiled if node.made and node.made.time < written_at}
    sources = {statement_in(block[: order.last], visit) for visit in made}
    if None in sources or not sources:
        raise Declined
    _require_before_backward(case, frame, block[order.last])

    again = _with_companions(block[: order.last], sources, frame)
    staying = [statement for statement in before if statement not in again]
    for statement in reversed(again):
        if expressions.names_bound(statement) & expressions.names_read(
            *(s for s in staying if block.index(s) > block.index(statement))
        ):
            staying.append(statement)
    for statement in again:
        _require_repeatable(case, frame, statement, before, again, stays=statement in staying)

    document = frame.document
    text = "".join(edits.lines_of(document, statement) for statement in again)
    found = [edits.insert_lines_after(document, block[order.last], text)]
    found += edits.delete(document, [each for each in again if each not in staying])
    is_step = not isinstance(case.fault, Overwrite) or any(
        is_update(case, w) for w in case.overwrite.writes
    )
    what = "the step" if is_step else "the write"
    names = listed_code(sorted(expressions.names_bound(again[-1]))) or "that part"
    yield Candidate(
        found,
        f"compute {names} after {what}",
        Standing.READING if is_step and _trains_what_is_stale(case) else Standing.CHOICE,
        f"This changes the computation: it sees the updated {'weights' if is_step else 'values'}.",
        f"if {names} should see the result of {what}",
        is_last_resort=not is_step,
    )


def _require_before_backward(case: Case, frame: Frame, writing: ast.stmt) -> None:
    """What follows `writing` comes too late if it also holds the failing backward."""
    failing = case.backward.visit
    if not (isinstance(case.fault, Overwrite) and statement_in([writing], failing)):
        return
    between = loop_between(case.overwrite.writes[-1].visit, failing)
    if between is None:
        raise Declined
    loop, _, _, level = between
    if statement_in([writing], level) and loop not in frame.document.loops_around(writing):
        raise Declined


def _with_companions(
    block: list[ast.stmt], sources: Collection[ast.stmt | None], frame: Frame
) -> list[ast.stmt]:
    """Adds what makes no node in this run: aliases, other branches, the start of a loop's sum."""
    again: list[ast.stmt] = []
    for index, statement in enumerate(block):
        made = expressions.names_bound(*again)
        is_alias = isinstance(statement, ast.Assign) and isinstance(
            statement.value, ast.Name | ast.Subscript
        )
        written = filter(None, (written_by(node, frame) for node in own_nodes(statement)))
        changed = expressions.names_bound(statement) | expressions.names_read(*written)
        is_branch = hasattr(statement, "body") and bool(changed & made)
        if (
            statement in sources
            or is_branch
            or (is_alias and expressions.names_read(statement) & made)
        ):
            for name in _own_inputs(statement) - made if hasattr(statement, "body") else ():
                binders = [s for s in block[:index] if name in expressions.names_bound(s)]
                again += binders[-1:]
            again.append(statement)
    return [statement for statement in block if statement in again]


def _own_inputs(statement: ast.stmt) -> set[str]:
    """The variables that it reads and then gives another value."""
    alone = ast.Module([statement], [])
    return {
        name
        for name in expressions.names_bound(statement)
        if is_read(name, alone, statement, inclusive=True)
    }


def _order(case: Case) -> tuple[Order, int]:
    """Ends with the last statement that spoils the graph. Also, when the spoiling began."""
    if isinstance(case.fault, Overwrite):
        writes, saves = case.overwrite.writes, case.overwrite.saves
        if not (writes and saves):
            raise Declined
        return order_of(case, [save.visit for save in saves], writes[-1].visit), writes[0].time
    order = Interruption(case).order
    if not order.earlier:
        raise Declined
    return Order(order.frame, order.block, [], order.earlier[-1]), case.failure.freed[0][1].time


def _require_repeatable(
    case: Case,
    frame: Frame,
    statement: ast.stmt,
    before: list[ast.stmt],
    again: list[ast.stmt],
    *,
    stays: bool,
) -> None:
    own = case.effects([statement], frame)
    if own.is_unknown or own.may_leave or own.runs_backward or own.touches("gradient"):
        raise Declined
    if stays and any(location.kind in ("state", "attribute") for location in own.writes):
        raise Declined  # it would append, or count, twice
    calls = (node for node in own_nodes(statement) if isinstance(node, ast.Call))
    if stays and any(frame.refers_to(call.func, next) for call in calls):
        raise Declined  # it would take another batch
    # Its inputs have to hold what they held the first time, apart from the weights.
    start = before.index(statement) + (not stays)
    crossed = case.effects([s for s in before[start:] if s not in again], frame)
    remade = expressions.names_bound(*again[: again.index(statement)])
    changed = (each for each in crossed.writes & own.reads if each.kind != "memory")
    is_missed = not stays and any(
        each.kind in ("state", "attribute") for each in own.writes & crossed.reads
    )
    if any(changed) or is_missed or (stays and _own_inputs(statement) - remade):
        raise Declined


def _trains_what_is_stale(case: Case) -> bool:
    """Whether a step that follows the failing backward updates the weights that went stale."""
    if not case.backward.accumulates:
        return False
    is_fault = isinstance(case.fault, Overwrite)
    stale = case.overwrite.memories if is_fault else Interruption(case).updated
    demand = demand_of(case, case.backward)
    statement = demand.frame.document.statement_of(demand.call)
    block = demand.frame.document.block_of(statement)
    later = case.effects(block[block.index(statement) + 1 :], demand.frame)
    return not later.steps.isdisjoint(locations("memory", stale & demand.leaves))
