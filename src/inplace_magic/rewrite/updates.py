"""Finds the updates of weights that come between a forward pass and its backward."""

from __future__ import annotations

import ast
from dataclasses import replace

from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.diagnose.places import loop_passes
from inplace_magic.model.objects import leaves_below, nodes_below
from inplace_magic.rewrite.backward_calls import own_demand
from inplace_magic.rewrite.blocks import Order, order_of, statement_in
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.situations import is_update


class Interruption:
    """An interruption holds the updates that come between a forward pass and the failing backward.

    In `order`, the earlier statements make the updates and the last one runs the backward.
    `updated` holds the memories of the weights. If the backward failed on a freed graph, there
    may be no update at all, and then both `order.earlier` and `updated` are empty.
    """

    def __init__(self, case: Case) -> None:
        self.case = case
        if isinstance(case.fault, Overwrite):
            writes = [write.visit for write in case.overwrite.writes]
            self.order = order_of(case, writes, case.backward.visit, "the step")
            self.updated = frozenset(case.overwrite.memories)
        else:
            # A freed graph has no stale tensors that point at the updates, so read the code.
            freeing = [backward.visit for _, backward in case.failure.freed]
            order = order_of(case, freeing, case.backward.visit, "the first backward")
            updates = {each: _updated_by(case, order, each) for each in order.between}
            self.order = replace(order, earlier=[each for each in updates if updates[each]])
            self.updated = frozenset().union(*updates.values())

    @property
    def has_own_gradients(self) -> bool:
        """True if another backward ran for the update, after the forward pass that it spoils."""
        case = self.case
        if not isinstance(case.fault, Overwrite):
            return True
        passes = case.trace.backwards
        if case.backward in passes:
            saved_at = min((save.time for save in case.overwrite.saves), default=0)
            updated_at = case.overwrite.writes[-1].time
            others = [each for each in passes if saved_at < each.time < updated_at]
        else:
            # The trace lists only the first backward passes. Later ones are taken to be like them.
            others = [each for each in passes if each.visit.site is not case.backward.visit.site]
        return any(other.leaves & self.updated for other in others)


def _updated_by(case: Case, order: Order, statement: ast.stmt) -> frozenset[int]:
    """Return the leaves that `statement` may update after the failing graph has used them."""
    effects, later = case.effects([statement], order.frame), order.below(statement)
    nodes = nodes_below(case.program.surroundings.roots)
    used = leaves_below(node for node in nodes if node.made and not statement_in(later, node.made))
    written = used & case.failure.written
    return frozenset(leaf for leaf in written if effects.may_write("memory", [leaf]))


def hides_old_weights(case: Case) -> bool:
    """Tell whether a copy would only hide that a step gets a gradient for weights that are gone."""
    updated = {write.memory for write in case.overwrite.writes if is_update(case, write)}
    if not updated or not case.failure.backward or not case.backward.accumulates:
        return False
    try:
        return bool(updated & own_demand(case, case.backward)) or trains_nothing(case)
    except Declined as unknown:
        reason = "a copy may only hide that this line computes gradients for outdated weights"
        raise Declined(reason, at=case.backward.visit.site) from unknown


def trains_nothing(case: Case) -> bool:
    """Tell whether a loop clears all that the failing backward computes before a step reads it."""
    backward = case.backward
    if not (backward.accumulates and loop_passes(backward.visit)):
        return False
    try:
        return not backward.leaves & own_demand(case, backward)
    except Declined:
        return False
