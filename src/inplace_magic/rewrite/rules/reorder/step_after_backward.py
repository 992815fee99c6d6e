"""A step that comes before its own backward goes after it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from inplace_magic.analysis.effects import Effects, commute
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import (
    demand_of,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.updates import Interruption, is_in_vain


@rule("move the step below its own backward")
def step_after_backward(case: Case) -> Iterator[Candidate]:
    interruption = Interruption(case)
    order = interruption.order
    is_its_step = interruption.updated & demand_of(case, case.backward).leaves or is_in_vain(case)
    if interruption.has_own_gradients or not is_its_step:
        raise Declined
    block, frame = order.block, order.frame

    def adjusts_gradients(index: int) -> bool:
        own = case.effects([block[index]], frame)
        return own.touches("gradient") and not (own.clears or own.steps or own.runs_backward)

    # Clipping stays just ahead of the step, whichever side of the backward it is on.
    leading = itertools.takewhile(adjusts_gradients, reversed(range(order.first)))
    trailing = list(itertools.takewhile(adjusts_gradients, range(order.last + 1, len(block))))
    moved = sorted([*leading, *order.earlier])
    stepping = case.effects([block[index] for index in moved], frame)
    weights = Effects(writes=frozenset(w for w in stepping.writes if w.kind != "gradient"))
    for index in (index for index in range(order.first, order.last) if index not in moved):
        own = case.effects([block[index]], frame)
        if own.is_unknown or own.may_leave or own.runs_backward:
            raise Declined
        if not commute(weights, own):
            moved.append(index)
    if any(case.effects([block[index]], frame).forwards for index in moved) or stepping.is_unknown:
        raise Declined
    yield Candidate(
        edits.move_after(
            frame.document, [block[i] for i in sorted(moved)], block[max([order.last, *trailing])]
        ),
        "take the step after backward",
        Standing.READING,
        "This changes the computation: the step now uses the gradient of this loss.",
        "if the step should use the gradient of this loss",
    )
