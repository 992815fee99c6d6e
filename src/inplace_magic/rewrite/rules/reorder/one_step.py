"""Two losses that train the same weights can share one step."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.effects import locations
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import in_words, keeping_freed_graphs, own_demand
from inplace_magic.rewrite.blocks import Order
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.reorder.moving import require_no_backward, step_between_backwards
from inplace_magic.rewrite.updates import trains_nothing


@rule("take one step on both losses")
def one_step(case: Case) -> Iterator[Candidate]:
    """Drop the first of two steps, so that the second one uses the gradients of both losses.

    If there is no second step, the first one moves below the later backward.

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
    has_later_step = _has_same_step_later(case, order)
    trained = own_demand(case, case.backward) if has_later_step else case.backward.leaves
    if untrained := updated - trained:
        weights = in_words(case, untrained)
        reason = f"this loss does not seem to train {weights}, which the earlier step updates"
        raise Declined(reason, at=case.backward.visit.site)

    clearing = _clearing_after_step(case, order, updated)
    for statement in (*order.earlier, *clearing):
        if hasattr(statement, "body"):
            reason = "this whole block would have to be deleted, and it may do more"
            raise Declined(reason, at=statement)
        require_no_backward(statement, case.effects([statement], order.frame))
    document, effect = order.frame.document, "the two gradients add up before the step."
    if has_later_step:
        found = edits.delete(document, [*order.earlier, *clearing])
    else:
        found = edits.move_after(document, [*order.earlier, *clearing], order.last)
    if trains_nothing(case):
        effect += " As written, no step uses the second one."
    yield Candidate(
        (*keeping_freed_graphs(case), *found),
        "take one step, on the sum of both losses",
        Standing.CHOICE,
        f"This changes the computation: {effect}",
        "if the two losses should be learnt together",
    )


def _has_same_step_later(case: Case, order: Order) -> bool:
    """Tell whether the step comes again below the backward. Decline if another one does."""
    stepped = case.effects(order.earlier, order.frame).steps
    if not stepped:
        reason = "this line does not seem to update the weights with an optimizer's `step()`"
        raise Declined(reason, at=order.earlier[0])
    later = case.effects([order.last, *order.below(order.last)], order.frame).steps
    if not stepped <= later and later & locations("memory", case.backward.leaves):
        unshared = in_words(case, (each.key for each in stepped - later if type(each.key) is int))
        reason = f"this loss does not seem to train {unshared}, which the earlier step updates"
        raise Declined(reason, at=case.backward.visit.site)
    return stepped <= later


def _clearing_after_step(case: Case, order: Order, updated: frozenset[int]) -> list[ast.stmt]:
    """Return the statements that would clear the first loss's gradients before they are used."""
    after_step = (each for each in order.below(order.earlier[-1]) if each in order.between)
    return [each for each in after_step if case.effects([each], order.frame).clears & updated]
