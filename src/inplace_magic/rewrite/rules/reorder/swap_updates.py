"""Of two updates, the one whose loss needs the other's weights can simply go first."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from inplace_magic.analysis.effects import NONE, Effects, locations
from inplace_magic.analysis.gradients import is_cleared_first
from inplace_magic.model.objects import nodes_below
from inplace_magic.model.timeline import Backward
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import SAME_UPDATES, demand_of, in_words
from inplace_magic.rewrite.blocks import Order, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.reorder.moving import (
    move_below_backward,
    require_other_weights,
    step_between_backwards,
)
from inplace_magic.rewrite.updates import Interruption


@rule("swap the two updates")
def swap_updates(case: Case) -> Iterator[Candidate]:
    """Move a whole update, with its `zero_grad` and its backward, below the one that it spoils.

    Before:
        def descend(optimizer, loss):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        dis_loss, gen_loss = dis(x).sum(), dis(gen(x)).sum()
        descend(dis_opt, dis_loss)
        descend(gen_opt, gen_loss)

    After:
        def descend(optimizer, loss):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        dis_loss, gen_loss = dis(x).sum(), dis(gen(x)).sum()
        descend(gen_opt, gen_loss)
        descend(dis_opt, dis_loss)
    """
    interruption, failing = step_between_backwards(case), case.backward
    order = interruption.order
    trained = demand_of(case, failing, order.frame.body).leaves
    require_other_weights(interruption, trained)
    firsts = _backwards_of_updates(interruption)
    for first in firsts:
        _require_independent(case, first, trained)
    update = _first_update(interruption, firsts[0])
    whole = Order(order.frame, order.block, update, _last_step(case, order, trained))

    calls = [each.visit.site.node for each in (*firsts, failing) if each.visit.site.node]
    reader = case.program.reading_backwards(dict.fromkeys(calls, NONE))
    effects = {each: reader.of([each], order.frame) for each in (*whole.between, whole.last)}
    effects[order.last] |= Effects(writes=locations("gradient", trained))
    reached = frozenset[int]().union(*(first.leaves for first in firsts))
    effects[update[0]] |= Effects(locations("memory", reached), locations("gradient", reached))
    _require_no_write_meanwhile(whole, effects)
    found = move_below_backward(whole, effects, "the first update")
    if any(edit.start == edits.line_range(order.frame.document, order.last)[0] for edit in found):
        raise Declined("this line may need the first update to run before it", at=order.last)
    yield Candidate(
        found,
        "swap the two updates",
        Standing.READING,
        f"{SAME_UPDATES} Both losses see the weights from before the step.",
        "if both losses should see the weights from before the step",
        only_drops_unread_gradients=True,
        reorders_updates=True,
    )


def _backwards_of_updates(interruption: Interruption) -> list[Backward]:
    """Return the backward of the first step in the way, and those from there to the failing one."""
    case, order = interruption.case, interruption.order
    earlier = [each for each in case.trace.backwards if each.time < case.backward.time]
    above = order.above(order.last)
    below_step = above[above.index(order.earlier[0]) + 1 :]
    later = itertools.takewhile(lambda each: statement_in(below_step, each.visit), earlier[::-1])
    return earlier[-len(list(later)) - 1 :]


def _require_independent(case: Case, first: Backward, trained: frozenset[int]) -> None:
    if both := first.leaves & trained:
        reason = f"this loss also needs {in_words(case, both)}, which the later step updates"
        raise Declined(reason, at=first.visit.site)
    if any(node.used_by is first for node in nodes_below(case.surroundings.roots)):
        raise Declined("both losses use one graph", at=first.visit.site)


def _first_update(interruption: Interruption, first: Backward) -> list[ast.stmt]:
    """Return the statements that clear the gradients, run the first backward, and step."""
    case, order = interruption.case, interruption.order
    above = order.above(order.last)
    running = statement_in(above, first.visit)
    if running is None:
        raise Declined("this line is not in the same block as the later backward", first.visit.site)
    start, end = above.index(running), above.index(order.earlier[-1]) + 1
    for begin in range(start, -1, -1):
        if is_cleared_first(case.program, above[begin:end], order.frame, interruption.updated):
            # What computes the loss stays where it is, between the `zero_grad` and the backward.
            return list(dict.fromkeys([above[begin], *above[start:end]]))
    raise Declined("no `zero_grad` above this line would clear the other loss's gradient", running)


def _last_step(case: Case, order: Order, trained: frozenset[int]) -> ast.stmt:
    for statement in reversed([order.last, *order.below(order.last)]):
        if case.effects([statement], order.frame).steps & locations("memory", trained):
            return statement
    raise Declined("no step for this loss was found in the same block", at=order.last)


def _require_no_write_meanwhile(whole: Order, effects: dict[ast.stmt, Effects]) -> None:
    """Decline if a line that would come first may write to what the first loss has saved."""
    for statement in (*whole.between, whole.last):
        done = effects[statement]
        written = {each for each in done.writes - done.steps if each.kind == "memory"}
        if written and statement not in whole.earlier:
            raise Declined("this line may change a tensor that the first loss needs", statement)
