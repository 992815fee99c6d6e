"""Two losses that train the same weights share one step."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import (
    demand_of,
    keeping_freed_graphs,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.updates import Interruption


@rule("take one step on both losses")
def one_step(case: Case) -> Iterator[Candidate]:
    interruption = Interruption(case)
    order = interruption.order
    frame, block = order.frame, order.block
    if not (order.earlier and interruption.has_own_gradients):
        raise Declined
    if not interruption.updated <= demand_of(case, case.backward).leaves:
        raise Declined
    first = case.effects([block[index] for index in order.earlier], frame)
    if not first.steps or not first.steps <= case.effects(block[order.last + 1 :], frame).steps:
        raise Declined
    dropped = [block[index] for index in order.earlier]
    for statement in block[order.earlier[-1] + 1 : order.last]:
        dropped += (
            [statement] if case.effects([statement], frame).clears & interruption.updated else []
        )
    if any(hasattr(s, "body") or case.effects([s], frame).runs_backward for s in dropped):
        raise Declined
    yield Candidate(
        (*keeping_freed_graphs(case), *edits.delete(frame.document, dropped)),
        "take one step, on the sum of both losses",
        Standing.CHOICE,
        "This changes the computation: the two gradients add up before the step.",
        "if the two losses should be learnt together",
    )
