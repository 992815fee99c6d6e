"""An update that comes between a forward pass and its backward."""

from __future__ import annotations

from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.diagnose.places import loop_passes
from inplace_magic.model.objects import (
    leaves_below,
    nodes_below,
)
from inplace_magic.rewrite.backward_calls import (
    demand_of,
)
from inplace_magic.rewrite.blocks import Order, order_of, statement_in
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.situations import is_update


class Interruption:
    """The statements that update, and the backward that they spoil, in one block."""

    def __init__(self, case: Case) -> None:
        self.case = case
        if isinstance(case.fault, Overwrite):
            self.order = order_of(
                case, [w.visit for w in case.overwrite.writes], case.backward.visit
            )
            self.updated = frozenset(case.overwrite.memories)
        else:
            self.order, self.updated = self._after_first_backward()

    def _after_first_backward(self) -> tuple[Order, frozenset[int]]:
        """A freed graph has no stale tensors to point at the updates, so look at the code."""
        case = self.case
        order = order_of(case, [each.visit for _, each in case.failure.freed], case.backward.visit)
        found: dict[int, frozenset[int]] = {}
        for index in range(order.first, order.last):
            done = case.effects([order.block[index]], order.frame)
            later = order.block[index + 1 :]
            nodes = nodes_below(case.program.surroundings.roots)
            early = leaves_below(n for n in nodes if n.made and not statement_in(later, n.made))
            written = (
                leaf for leaf in early & case.failure.written if done.may_write("memory", [leaf])
            )
            found[index] = frozenset(written)
        updating = [index for index, leaves in found.items() if leaves]
        return Order(order.frame, order.block, updating, order.last), frozenset().union(
            *found.values()
        )

    @property
    def has_own_gradients(self) -> bool:
        """Whether another backward has run for the update, since the forward that it spoils."""
        case = self.case
        if not isinstance(case.fault, Overwrite):
            return True
        began = min((save.time for save in case.overwrite.saves), default=0)
        earlier = (
            b for b in case.trace.backwards if began < b.time < case.overwrite.writes[-1].time
        )
        # Only the first backward passes are listed; later ones are taken to be like them.
        is_listed = case.backward in case.trace.backwards
        others = (b for b in case.trace.backwards if b.visit.site is not case.backward.visit.site)
        return any(b.leaves & self.updated for b in (earlier if is_listed else others))


def hides_old_weights(case: Case) -> bool:
    """Whether a copy would only hide that a step is given a gradient for weights that are gone."""
    updated = {write.memory for write in case.overwrite.writes if is_update(case, write)}
    if not updated or not case.failure.backward or not case.backward.accumulates:
        return False
    return bool(updated & demand_of(case, case.backward).leaves) or is_in_vain(case)


def is_in_vain(case: Case) -> bool:
    """Whether a loop clears all that the failing backward computes before any step reads it."""
    backward = case.backward
    is_read = backward.leaves & demand_of(case, backward).leaves
    return bool(loop_passes(backward.visit)) and not (
        is_read or Interruption(case).has_own_gradients
    )
