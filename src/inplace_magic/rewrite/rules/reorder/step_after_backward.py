"""A step that comes between a forward pass and its only backward is simply too early."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator

from inplace_magic.analysis.effects import Effects, commute
from inplace_magic.analysis.frames import Frame
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import demand_of
from inplace_magic.rewrite.blocks import Order
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.reorder.moving import require_known, require_movable
from inplace_magic.rewrite.updates import Interruption, trains_nothing


@rule("move the step below its own backward")
def step_after_backward(case: Case) -> Iterator[Candidate]:
    """Move a step below the backward whose gradients it is meant to use.

    Before:
        for _ in range(3):
            loss = model(x).sum()
            opt.step()
            opt.zero_grad()
            loss.backward()

    After:
        for _ in range(3):
            loss = model(x).sum()
            opt.zero_grad()
            loss.backward()
            opt.step()
    """
    interruption = Interruption(case)
    order = interruption.order
    frame, step = order.frame, order.earlier[0]
    if interruption.has_own_gradients:
        raise Declined("this step already follows a backward of its own", at=step)
    if not (interruption.updated & demand_of(case, case.backward).leaves or trains_nothing(case)):
        raise Declined("this step does not seem to use the failing backward's gradients", at=step)

    # Clipping stays just ahead of the step, whichever side of the backward it is on.
    leading = _adjusting_gradients(case, frame, reversed(order.above(step)))
    trailing = _adjusting_gradients(case, frame, order.below(order.last))
    moved = _with_dependents(case, order, [*leading, *order.earlier])
    for statement in moved:
        effects = case.effects([statement], frame)
        require_known(statement, effects)
        if effects.forwards:
            reason = "this line would have to move below the backward, but it may call a model"
            raise Declined(reason, at=statement)
    yield Candidate(
        edits.move_after(frame.document, moved, trailing[-1] if trailing else order.last),
        "take the step after backward",
        Standing.READING,
        "This changes the computation: the step now uses the gradient of this loss.",
        "if the step should use the gradient of this loss",
    )


def _adjusting_gradients(
    case: Case, frame: Frame, statements: Iterable[ast.stmt]
) -> list[ast.stmt]:
    """Return the first few statements, for as long as they only clip, scale or read gradients."""

    def adjusts(statement: ast.stmt) -> bool:
        effects = case.effects([statement], frame)
        does_more = effects.clears or effects.steps or effects.runs_backward
        return effects.touches("gradient") and not does_more

    return list(itertools.takewhile(adjusts, statements))


def _with_dependents(case: Case, order: Order, stepping: list[ast.stmt]) -> list[ast.stmt]:
    """Return the stepping statements and those that need the new weights, in source order."""
    written = case.effects(stepping, order.frame).writes
    updating = Effects(writes=frozenset(each for each in written if each.kind != "gradient"))
    moved = set(stepping)
    for statement in order.between:
        if statement not in stepping:
            effects = case.effects([statement], order.frame)
            require_movable(statement, effects)
            if not commute(updating, effects):
                moved.add(statement)
    return [statement for statement in order.block if statement in moved]
