"""Two losses that train the same weights can share one step."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import demand_of, in_words, keeping_freed_graphs
from inplace_magic.rewrite.blocks import Order
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.reorder.moving import require_no_backward, step_between_backwards


@rule("take one step on both losses")
def one_step(case: Case) -> Iterator[Candidate]:
    """Drop the first of two steps, so that the second one uses the gradients of both losses.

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
        out.pow(2).sum().backward()
        opt.step()
    """
    interruption = step_between_backwards(case)
    order, updated = interruption.order, interruption.updated
    if untrained := updated - demand_of(case, case.backward).leaves:
        weights = in_words(case, untrained)
        reason = f"this loss does not seem to train {weights}, which the earlier step updates"
        raise Declined(reason, at=case.backward.visit.site)
    _require_same_step_later(case, order)

    dropped = [*order.earlier, *_clearing_after_step(case, order, updated)]
    for statement in dropped:
        if hasattr(statement, "body"):
            reason = "this whole block would have to be deleted, and it may do more"
            raise Declined(reason, at=statement)
        require_no_backward(statement, case.effects([statement], order.frame))
    yield Candidate(
        (*keeping_freed_graphs(case), *edits.delete(order.frame.document, dropped)),
        "take one step, on the sum of both losses",
        Standing.CHOICE,
        "This changes the computation: the two gradients add up before the step.",
        "if the two losses should be learnt together",
    )


def _require_same_step_later(case: Case, order: Order) -> None:
    stepped = case.effects(order.earlier, order.frame).steps
    if not stepped:
        reason = "this line does not seem to update the weights with an optimizer's `step()`"
        raise Declined(reason, at=order.earlier[0])
    if not stepped <= case.effects(order.below(order.last), order.frame).steps:
        reason = "no step below the failing backward updates all the weights that this one does"
        raise Declined(reason, at=order.earlier[0])


def _clearing_after_step(case: Case, order: Order, updated: frozenset[int]) -> list[ast.stmt]:
    """Return the statements that would clear the first loss's gradients before they are used."""
    after_step = (each for each in order.below(order.earlier[-1]) if each in order.between)
    return [each for each in after_step if case.effects([each], order.frame).clears & updated]
