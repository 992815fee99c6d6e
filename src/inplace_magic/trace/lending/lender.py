"""Makes a loan for each saved tensor that a write is about to endanger."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from inplace_magic.model.lending import Lending, MustRaise
from inplace_magic.model.timeline import Layout, Site, Write
from inplace_magic.model.wrappers import is_ddp, is_refill
from inplace_magic.torch_compat.operators import OPERATORS
from inplace_magic.torch_compat.slot_handles import replace_saved
from inplace_magic.torch_compat.torch_api import is_plain, plain_dispatch, storage_of
from inplace_magic.trace.ledger import Ledger, Memory, Slot, is_counter_of, layout_of
from inplace_magic.trace.lending.copies import Copies
from inplace_magic.trace.loans import Loan, OldValues

_MAPPINGS = ("apply_", "map_", "map2_")


class Lender:
    """The lender hears of each write before it happens, while the old values are still there.

    It hooks the loan into the node at once, because a recorded write also gives the saved tensor
    another history, and a double backward has to follow the old one.
    """

    def __init__(
        self, lending: Lending, ledger: Ledger, must_raise: MustRaise | None, *, covers_silent: bool
    ) -> None:
        self.is_lending = True
        self._lending = lending
        self._ledger = ledger
        self._must_raise = must_raise
        self._copies = Copies(lending)
        self._covers_silent = covers_silent
        # What the latest operator both read and wrote to. Only its node tells if it saved that.
        self._own_operands: dict[tuple[Memory, Layout], Tensor] = {}
        self._own_time = 0

    def stands_back_at(self, site: Site) -> bool:
        """Tell whether a write or a backward pass at this site is to be left to PyTorch."""
        stands_back = self._must_raise is not None and self._must_raise(site)
        self._lending.has_stood_back |= stands_back
        return stands_back

    def before_write(
        self,
        target: Tensor,
        memory: Memory,
        write: Write,
        threatened: list[Slot],
        operands: Sequence[Tensor],
    ) -> None:
        """`operands` are those of an operator that autograd records."""
        if (threatened or memory.kept or memory.journal) and not is_refill(write):
            with plain_dispatch():
                self._make_loans(target, memory, write, threatened)
        if write.route == "assignment" or _reshapes(write.operation):
            memory.last_reshape = write.time
        if write.time != self._own_time:
            self._own_operands, self._own_time = {}, write.time
        for operand in operands[1:] if write.operation != "copy_" else ():
            if self._ledger.known_memory(operand) is memory and _is_ordinary(operand):
                with plain_dispatch():
                    self._own_operands[memory, layout_of(operand)] = operand.clone()

    def note_own_write(self, slot: Slot) -> None:
        """Lend what an operator saved and then overwrote itself, as in `x *= x`."""
        copy = self._own_operands.get((slot.memory, slot.layout))
        if copy is not None and self.is_lending:
            old = self._copies.taking(copy)
            slot.loan = Loan(old, slot.counter, slot.version, covers_silent=False)

    def lend_changed(self, slot: Slot) -> None:
        """Lend a slot's fingerprint, if that is a copy and NumPy has changed the values since."""
        before = slot.before
        if self._covers_silent and before and before.is_copy and _can_be_lent(slot):
            values = slot.values()
            if values is not None and not before.matches(values):
                self._lend(slot, self._copies.taking(before.values), covers_silent=True)

    def lend_now(self, slot: Slot) -> None:
        """Lend a slot whose next write will not be heard of."""
        if _can_be_lent(slot) and (old := self._copies.of_slot(slot)):
            self._lend(slot, old, covers_silent=True)

    def _make_loans(
        self, target: Tensor, memory: Memory, write: Write, threatened: list[Slot]
    ) -> None:
        kept, memory.kept = set(memory.kept or ()), None
        lends = self.is_lending and not self.stands_back_at(write.visit.site)
        slots = list(filter(_can_be_lent, [*threatened, *kept] if lends else kept))
        for slot, old in self._copies.before_write(
            memory, write.layout, target.dtype, slots
        ).items():
            # No detector watches a kept graph, so no write to one may go unlent.
            covers = slot in kept or (self._covers_silent and _is_silent(write, target, slot))
            if covers or write.route == "counted":
                self._lend(slot, old, covers_silent=covers)
            else:  # the node goes on reading the tensor itself, unless PyTorch would raise
                slot.loan = Loan(old, slot.counter, slot.version, covers_silent=False)

    def _lend(self, slot: Slot, old: OldValues, *, covers_silent: bool) -> None:
        loan = slot.loan = Loan(old, slot.counter, slot.version, covers_silent=covers_silent)

        def stand_in(saved: Tensor) -> Loan | None:
            is_same = _is_ordinary(saved) and storage_of(saved) is slot.memory.storage()
            if not is_same or layout_of(saved) != (slot.moved_to or slot.layout):
                return None
            return loan.stand_in_for(saved, is_private=slot.name == "tensors")

        if slot.handles:
            replace_saved(slot.handles, slot.ordinal, stand_in, Loan.hand_over)


def _can_be_lent(slot: Slot) -> bool:
    """A slot that is stale already was overwritten unseen, and its old values are lost."""
    return slot.keeper == "node" and not (slot.loan or slot.is_idle or slot.is_stale)


def _is_ordinary(tensor: Tensor) -> bool:
    """Tell whether a tensor's values are simply those that lie in its storage."""
    return is_plain(tensor) and not (tensor.is_conj() or tensor.is_neg())


def _is_silent(write: Write, target: Tensor, slot: Slot) -> bool:
    """Tell whether a write gets past the slot's version counter by accident.

    Sharded training refills a weight on purpose, with a collective or with the counter set back.
    What lay in its storage until then is not what was saved.
    """
    if write.route == "counted":
        return is_ddp(write.library) or not is_counter_of(slot.counter, target)
    return write.route != "uncounted" or write.operation in _MAPPINGS


@functools.cache
def _reshapes(operation: str) -> bool:
    return any(each.only_reshapes and each.name == operation for each in list(OPERATORS.values()))
