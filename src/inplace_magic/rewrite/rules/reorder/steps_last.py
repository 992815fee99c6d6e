"""Moves an update behind the backward that still needs the old weights."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.analysis.effects import Effects, Location, locations
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import (
    SAME_UPDATES,
    demand_of,
    keeping_freed_graphs,
    never_stepped,
    restriction,
)
from inplace_magic.rewrite.blocks import deferred
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.updates import Interruption


@rule("move the step below the last backward")
def steps_last(case: Case) -> Iterator[Candidate]:
    interruption, backward = Interruption(case), case.backward
    order = interruption.order
    if not (order.earlier and interruption.has_own_gradients):
        raise Declined
    call = backward.visit.site.node
    assert call is not None
    reached, found = frozenset[int](), keeping_freed_graphs(case)
    is_restricted = False
    if backward.accumulates:
        demand = demand_of(case, backward)
        is_restricted = not backward.restricted
        reached = demand.leaves if is_restricted else backward.leaves
        if reached & interruption.updated:
            raise Declined
        found += [restriction(demand)] if is_restricted else []
    # The backward is to see the old weights, so it does not depend on the update.
    own = Effects(writes=locations("gradient", reached) | {Location("graph")})
    reader = case.program.reading_backwards({call: own})
    statements = order.block[order.first : order.last + 1]
    moved = deferred(order, [reader.of([statement], order.frame) for statement in statements])
    found += edits.move_after(order.frame.document, moved, statements[-1])
    summary = "take the step after both backward passes"
    if not is_restricted:
        yield Candidate(found, summary, Standing.SAME_VALUES)
        return
    yield Candidate(
        found,
        f"{summary}, and keep each loss to its own parameters",
        Standing.READING,
        f"{SAME_UPDATES} Both losses see the weights from before the step.",
        "if both losses should see the weights from before the step",
        never_stepped(case, backward.leaves - reached),
        only_drops_unread_gradients=True,
    )
