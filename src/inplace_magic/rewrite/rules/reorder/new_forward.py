"""The spoiled part of a forward pass can run after the write, and see the new values.

A statement moves there. If a line on the way needs its result, it also stays, and so runs twice.
"""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Collection, Iterator

from inplace_magic.analysis.calls import written_by
from inplace_magic.analysis.effects import Effects, Location, locations
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.liveness import is_read
from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.diagnose.places import loop_between, place_in, place_words
from inplace_magic.model.objects import Instance, nodes_below
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import GRADIENTS_UNUSED, demand_of, own_demand
from inplace_magic.rewrite.blocks import Order, order_of, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import faulty_and_above
from inplace_magic.rewrite.retaining import without_needless_retaining
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.reorder.moving import (
    require_known,
    require_no_backward,
    require_no_jump,
    step_between_backwards,
    this,
)
from inplace_magic.rewrite.situations import is_update
from inplace_magic.rewrite.updates import Interruption, trains_nothing
from inplace_magic.source.names import names_bound, names_read, own_nodes
from inplace_magic.words import listed_code


@rule("run the forward pass after the write or the step")
def new_forward(case: Case) -> Iterator[Candidate]:
    """Compute what the write or the step has spoiled after it.

    Before:
        out = model(x)
        out.sum().backward(retain_graph=True)
        opt.step()
        opt.zero_grad()
        out.pow(2).sum().backward()
        opt.step()

    After:
        out = model(x)
        out.sum().backward(retain_graph=True)
        opt.step()
        out = model(x)
        opt.zero_grad()
        out.pow(2).sum().backward()
        opt.step()
    """
    is_step = _is_spoiled_by_step(case)
    what = "the step" if is_step else "the write"
    order = _forward_and_write(case, what)
    _require_backward_follows(case, order, what)
    staying = _still_needed(order)
    for statement in order.earlier:
        _require_repeatable(case, order, statement, stays=statement in staying)

    document = order.frame.document
    text = "".join(edits.lines_of(document, statement) for statement in order.earlier)
    found = [edits.insert_lines_after(document, order.last, text)]
    found += edits.delete(document, [each for each in order.earlier if each not in staying])
    if is_step:
        if trains_nothing(case):
            raise Declined(GRADIENTS_UNUSED, at=case.backward.visit.site)
        graph = nodes_below(case.surroundings.roots)
        remade = {node for node in graph if node.made and statement_in(order.earlier, node.made)}
        found += without_needless_retaining(case, graph - remade)
    candidate = _candidate(case, found, order.earlier[-1], is_step=is_step)
    yield dataclasses.replace(candidate, assumes=_assumptions(case, order, staying))


def _candidate(case: Case, found: list[Edit], computing: ast.stmt, *, is_step: bool) -> Candidate:
    names = listed_code(sorted(names_bound(computing))) or "that part"
    what, updated = ("the step", "weights") if is_step else ("the write", "values")
    return Candidate(
        found,
        f"compute {names} after {what}",
        Standing.READING if is_step and _trains_what_is_stale(case) else Standing.CHOICE,
        f"This changes the computation: it sees the updated {updated}.",
        f"if {names} should see the result of {what}",
        is_last_resort=not is_step,
    )


def _is_spoiled_by_step(case: Case) -> bool:
    if not isinstance(case.fault, Overwrite):
        return True
    return any(is_update(case, write) for write in case.overwrite.writes)


def _forward_and_write(case: Case, what: str) -> Order:
    """Return the statements to run again as the earlier ones, and the last write as the last."""
    if isinstance(case.fault, Overwrite):
        writes, saves = case.overwrite.writes, [save.visit for save in case.overwrite.saves]
        if not writes:
            raise Declined(f"{what} was not seen")
        order = order_of(case, saves, writes[-1].visit, "the forward pass")
        writing, spoiled_at = order.last, writes[0].time
    else:
        order = step_between_backwards(case).order
        writing, spoiled_at = order.earlier[-1], case.failure.freed[0][1].time
    above = order.above(writing)
    sources = _spoiled_statements(case, above, writing, spoiled_at, what)
    return Order(order.frame, order.block, _with_companions(above, sources, order.frame), writing)


def _spoiled_statements(
    case: Case, above: list[ast.stmt], writing: ast.stmt, spoiled_at: int, what: str
) -> set[ast.stmt]:
    """Return the statements that had made spoiled nodes of the graph by the time `spoiled_at`."""
    visits = [node.made for node in faulty_and_above(case) if node.made]
    found = set()
    for visit in sorted(visits, key=lambda visit: visit.time):
        if visit.time >= spoiled_at:
            break
        if statement := statement_in(above, visit):
            found.add(statement)
        elif statement_in([writing], visit):
            raise Declined(
                f"{this(writing)} holds both {what} and part of the forward pass", writing
            )
        else:
            reason = f"this line would have to run again, but is not above {what} in the same block"
            raise Declined(reason, at=visit.site)
    if not found:
        raise Declined("the forward pass was not seen")
    return found


def _with_companions(
    block: list[ast.stmt], sources: Collection[ast.stmt], frame: Frame
) -> list[ast.stmt]:
    """Return the sources, with the statements that belong to them but made no node in this run."""
    again: list[ast.stmt] = []
    for index, statement in enumerate(block):
        remade = names_bound(*again)
        if statement in sources or _is_companion(statement, remade, frame):
            if hasattr(statement, "body"):  # A loop that sums needs its `total = 0` too.
                again += _last_assignments(_updated_names(statement) - remade, block[:index])
            again.append(statement)
    return [statement for statement in block if statement in again]


def _is_companion(statement: ast.stmt, remade: set[str], frame: Frame) -> bool:
    """Tell whether `statement` is an alias of a remade variable, or a block that may change one."""
    match statement:
        case ast.Assign(value=ast.Name() | ast.Subscript()):
            return bool(names_read(statement) & remade)
        case _ if hasattr(statement, "body"):
            written = filter(None, (written_by(node, frame) for node in own_nodes(statement)))
            changed = names_bound(statement) | names_read(*written)
            return bool(changed & remade)
    return False


def _last_assignments(names: set[str], block: list[ast.stmt]) -> list[ast.stmt]:
    last = {name: each for each in block for name in names_bound(each)}
    return [last[name] for name in names if name in last]


def _updated_names(statement: ast.stmt) -> set[str]:
    """Return the variables that `statement` reads and then gives another value."""
    alone = ast.Module([statement], [])
    bound = names_bound(statement)
    return {name for name in bound if is_read(name, alone, statement, inclusive=True)}


def _require_backward_follows(case: Case, order: Order, what: str) -> None:
    """Decline if the writing statement also runs the failing backward, before the new lines."""
    writing, failing = order.last, case.backward.visit
    if not (isinstance(case.fault, Overwrite) and statement_in([writing], failing)):
        return
    if between := loop_between(case.overwrite.writes[-1].visit, failing):
        loop, _, _, level = between
        is_repeated = loop in order.frame.document.loops_around(writing)
        if is_repeated or not statement_in([writing], level):
            return  # The backward fails only when the statement next runs.
    raise Declined(f"both {what} and the failing backward happen in {this(writing)}", at=writing)


def _still_needed(order: Order) -> set[ast.stmt]:
    """Return the forward statements whose results are read before the write is over."""
    staying, read_below = set(), set[str]()
    for statement in reversed([*order.between, order.last]):
        if statement not in order.earlier:
            read_below |= names_read(statement)
        elif names_bound(statement) & read_below:
            read_below |= names_read(statement)
            staying.add(statement)
    return staying


def _require_repeatable(case: Case, order: Order, statement: ast.stmt, *, stays: bool) -> None:
    """Decline unless `statement` does the same after the write, apart from the written values."""
    effects = case.effects([statement], order.frame)
    require_known(statement, effects)
    require_no_jump(statement, effects)
    if effects.accumulates:  # an `autograd.grad` in a loss is part of the forward pass
        require_no_backward(statement, effects)
    if effects.touches("gradient"):
        reason = f"{this(statement)} would run again, and may use or change gradients"
        raise Declined(reason, at=statement)
    if stays:
        _require_harmless_twice(order, statement, effects)
    for other in _crossed_by(statement, order):
        crossed = case.effects([other], order.frame)
        changed = {location.kind for location in crossed.writes & effects.reads} - {"memory"}
        if changed:
            change = "assign a variable" if "variable" in changed else "change an object"
            raise Declined(f"{this(other)} may {change} that the forward pass uses", at=other)
        if not stays and _in_objects(effects.writes & crossed.reads):
            raise Declined(f"{this(other)} may need what the forward pass stores", at=other)


def _crossed_by(statement: ast.stmt, order: Order) -> list[ast.stmt]:
    below = order.below(statement)
    return [each for each in below[: below.index(order.last) + 1] if each not in order.earlier]


def _require_harmless_twice(order: Order, statement: ast.stmt, effects: Effects) -> None:
    twice = f"{this(statement)} would run twice"
    if _in_objects(effects.writes - _arrays_in(effects.writes)):
        raise Declined(f"{twice}, and may change an object each time", at=statement)
    calls = (node for node in own_nodes(statement) if isinstance(node, ast.Call))
    if any(order.frame.refers_to(call.func, next) for call in calls):
        raise Declined(f"{twice}, and `next` would take another item", at=statement)
    remade = names_bound(*order.earlier[: order.earlier.index(statement)])
    if updated := _updated_names(statement) - remade:
        raise Declined(f"{twice}, and update {listed_code(sorted(updated))} twice", at=statement)


def _arrays_in(found: frozenset[Location]) -> frozenset[Location]:
    """A call that cannot be read may change any array that it gets, even `np.asarray`."""
    return frozenset(
        each
        for each in found
        if isinstance(each.key, Instance) and each.key.class_name == "ndarray"
    )


def _assumptions(case: Case, order: Order, staying: set[ast.stmt]) -> tuple[str, ...]:
    document = order.frame.document
    doubtful = (each for each in staying if _arrays_in(case.effects([each], order.frame).writes))
    lines = sorted(document.typed_line(each.lineno) for each in doubtful)
    places = (place_words(place_in(document, line), case.diagnosis.home) for line in lines)
    return tuple(
        f"It runs {place} twice, and assumes that this changes no array." for place in places
    )


def _in_objects(found: frozenset[Location]) -> bool:
    return any(location.kind in ("state", "attribute") for location in found)


def _trains_what_is_stale(case: Case) -> bool:
    """Tell whether a step below the failing backward updates the weights that went stale."""
    if not case.backward.accumulates:
        return False
    is_overwrite = isinstance(case.fault, Overwrite)
    stale = case.overwrite.memories if is_overwrite else Interruption(case).updated
    demand = demand_of(case, case.backward)
    statement = demand.frame.document.statement_of(demand.call)
    block = demand.frame.document.block_of(statement)
    later = case.effects(block[block.index(statement) + 1 :], demand.frame)
    return not later.steps.isdisjoint(locations("memory", stale & own_demand(case, case.backward)))
