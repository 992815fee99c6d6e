"""A write can wait for the backward if nothing that the backward needs depends on it."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.analysis.effects import Effects, locations
from inplace_magic.rewrite.backward_calls import backward_call_at
from inplace_magic.rewrite.blocks import order_of
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.reorder.moving import effects_until_backward, move_below_backward


@rule("make the write after backward")
def write_after_backward(case: Case) -> Iterator[Candidate]:
    """Move the write below the backward that needs the old values.

    Before:
        scale = torch.ones(6)
        loss = (w * scale).sum()
        scale += 1
        loss.backward()

    After:
        scale = torch.ones(6)
        loss = (w * scale).sum()
        loss.backward()
        scale += 1
    """
    overwrite, backward = case.overwrite, case.backward
    order = order_of(case, [write.visit for write in overwrite.writes], backward.visit, "the write")
    if not all(pair.writes for pair in overwrite.pairs):
        raise Declined("one of the writes was not seen")
    call = backward_call_at(case, backward.visit.site)
    effects = effects_until_backward(case, order, call, [None] if backward.accumulates else [])
    for statement in order.earlier:
        effects[statement] |= Effects(writes=locations("memory", overwrite.memories))
    found = move_below_backward(order, effects, "the write")
    yield Candidate(found, "make the write after backward", Standing.SAME_VALUES)
