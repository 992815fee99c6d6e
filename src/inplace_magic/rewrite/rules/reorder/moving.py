"""Checks that statements may change places, and names the line that stands in the way."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping

from inplace_magic.analysis.effects import NONE, Effects, Location, commute, locations
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import in_words
from inplace_magic.rewrite.blocks import Order
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.updates import Interruption
from inplace_magic.source.names import names_bound
from inplace_magic.words import listed_code

NOT_PLAIN = "this line is not a plain `loss.backward()`"


def this(node: ast.AST) -> str:
    """Return what a reason calls `node`, of which the user is shown only the first line."""
    return "the block at this line" if hasattr(node, "body") else "this line"


def require_known(node: ast.AST, effects: Effects) -> None:
    if effects.is_unknown:
        raise Declined(f"{this(node)} makes a call whose effects are not known", at=node)


def require_no_jump(statement: ast.stmt, effects: Effects) -> None:
    if effects.may_leave:
        raise Declined(f"{this(statement)} may skip the lines below it", at=statement)


def require_no_backward(statement: ast.stmt, effects: Effects) -> None:
    if effects.runs_backward:
        raise Declined(f"{this(statement)} may run a backward too", at=statement)


def require_movable(statement: ast.stmt, effects: Effects) -> None:
    require_known(statement, effects)
    require_no_jump(statement, effects)
    require_no_backward(statement, effects)


def require_not_assigned(names: set[str], statements: Iterable[ast.stmt]) -> None:
    """Decline if a loss cannot be read before `statements`, because they assign its variables."""
    for statement in statements:
        if assigned := names & names_bound(statement):
            variables = listed_code(sorted(assigned))
            reason = f"{this(statement)} assigns to {variables}, which the loss needs"
            raise Declined(reason, at=statement)


def step_between_backwards(case: Case) -> Interruption:
    """Return the update that follows a backward of its own and precedes the failing one."""
    interruption = Interruption(case)
    if not interruption.order.earlier:
        raise Declined("no update of the shared weights was found between the two backward passes")
    if not interruption.has_own_gradients:
        reason = "no backward ran for this step after the forward pass"
        raise Declined(reason, at=interruption.order.earlier[0])
    return interruption


def require_other_weights(interruption: Interruption, trained: frozenset[int]) -> None:
    """Decline if the failing backward trains weights that the earlier step updates."""
    case = interruption.case
    if both := trained & interruption.updated:
        reason = f"this loss may also train {in_words(case, both)}, which the earlier step updates"
        raise Declined(reason, at=case.backward.visit.site)


def effects_until_backward(
    case: Case, order: Order, call: ast.AST, reached: Iterable[int | None]
) -> dict[ast.stmt, Effects]:
    """Return the effects of each statement from the first of `order` to the last.

    The backward `call` is meant to see the old values, so it is taken to read no tensor. It only
    writes the gradients of the `reached` leaves, where None stands for all.
    """
    backward = Effects(writes=locations("gradient", reached) | {Location("graph")})
    reader = case.program.reading_backwards({call: backward})
    return {each: reader.of([each], order.frame) for each in (*order.between, order.last)}


def move_below_backward(order: Order, effects: Mapping[ast.stmt, Effects], what: str) -> list[Edit]:
    """Move the earlier statements, and all that depends on them, below the last one.

    `what` names the earlier statements for the user, as in "the write".
    """
    moved, together = [], NONE
    for statement in order.between:
        if statement in order.earlier or not commute(together, effects[statement]):
            require_movable(statement, effects[statement])
            moved.append(statement)
            together |= effects[statement]
    require_known(order.last, effects[order.last])
    require_no_jump(order.last, effects[order.last])
    for statement in moved:
        if commute(effects[statement], effects[order.last]):
            continue
        if statement in order.earlier:
            reason = f"this line runs the backward, but may need the line with {what} to run first"
            raise Declined(reason, at=order.last)
        reason = f"{this(statement)} may have to run after {what}, and before the backward"
        raise Declined(reason, at=statement)
    return edits.move_after(order.frame.document, moved, order.last)
