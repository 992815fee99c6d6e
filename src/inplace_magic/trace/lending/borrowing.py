"""Gives one backward pass the old values that were kept for it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from inplace_magic.model.events import BackwardFailure
from inplace_magic.model.lending import Obstacle
from inplace_magic.model.timeline import Backward, Keeper
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.torch_api import set_version, unobserved
from inplace_magic.trace.backward_calls import BackwardCall
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import NodeRecord, Slot
from inplace_magic.trace.lending.copies import overwrite
from inplace_magic.trace.lending.keep_going import KeepGoing
from inplace_magic.trace.lending.passed import Passed
from inplace_magic.trace.loans import BORROWERS, Loan
from inplace_magic.trace.waiting import Waiting

_KEEPERS: dict[Keeper, Obstacle] = {
    "checkpoint": "checkpoint",
    "checkpoint-input": "checkpoint",
    "ctx": "context",
    "hooks": "hooks",
}


class Borrowing:
    """A borrowing lasts for one backward pass, and knows afterwards which loans that took.

    A hooked loan hands itself over. Others belong to saved tensors that cannot be reached, such as
    those of a write through a view. For these, the old values and version are put back into the
    memory while their node runs.
    """

    def __init__(self, keep_going: KeepGoing, graph: Graph, event: Backward) -> None:
        self.known_faults = keep_going.faults
        self._keep_going = keep_going
        self._lending = keep_going.lending
        self._graph = graph
        self._event = event
        self._stands_back = keep_going.lender.stands_back_at(event.visit.site)
        self._is_keeping = False
        self._handles: dict[nodes.Node, list[Any]] = {}
        self._displaced: dict[nodes.Node, list[tuple[Slot, Tensor, Tensor, int]]] = {}
        self.loans: set[Loan] = set()

    def keep_graph_if_wanted(self, call: BackwardCall, waiting: Waiting) -> None:
        if self._stands_back:
            self._keep_going.graphs.drop_all()
            return
        is_wanted = self._keep_going.graphs.before_pass(self._graph, self._event)
        if is_wanted and not call.is_nested:
            self._is_keeping = True
            call.keep_graph()
            was_open = waiting.is_open
            waiting.catch_up()
            waiting.is_open = was_open  # the program itself has not needed any slots

    def open(self) -> None:
        """This is due after the detectors have hooked their nodes: they must see the new values."""
        if not self._stands_back:
            BORROWERS.append(self.loans)
            self.hook_nodes()

    def hook_nodes(self) -> None:
        if self._stands_back:
            return
        for node, record in self._graph.records.items():
            for slot in slots_of(record):
                if slot.before and slot.memory.is_shared_with_numpy:
                    self._keep_going.lender.lend_changed(slot)
                if slot.loan and not slot.loan.is_hooked:
                    self._hook(node)

    def close(self) -> None:
        BORROWERS[:] = [loans for loans in BORROWERS if loans is not self.loans]
        for node in list(self._displaced):  # it raised
            self._take_back(node)
        for handles in self._handles.values():
            for handle in handles:
                handle.remove()
        for loan in self.loans:
            loan.handed = None

    def passed(self, too_late: set[Slot], *, has_failed: bool) -> Passed:
        """Return what the pass got past. If its graph grows for ever, the next will not."""
        passed = Passed.find(self._graph, self.loans, too_late)
        if has_failed:  # it may not have come so far
            passed.freed = []
        keep_going = self._keep_going
        if (passed.stale or passed.freed) and keep_going.growth.is_endless(
            self._graph, self._event
        ):
            keep_going.lender.is_lending = False
        return passed

    def keep_slots(self) -> None:
        self._keep_going.graphs.after_pass(self._graph, self._event, has_kept=self._is_keeping)

    def has_lent(self, changed: Iterable[Slot]) -> bool:
        """Tell whether the pass was spared these silent changes, and else note why it was not."""
        missed = [slot for slot in changed if slot.loan not in self.loans]
        if missed:
            self._lending.wrong_by = self._lending.wrong_by or self._first_obstacle(missed)
        return not missed

    def note_stop(self, failure: BackwardFailure) -> None:
        """Note why the pass raised after all."""
        if not self._keep_going.lender.is_lending:
            self._lending.stopped_by = "growing"
        elif failure.raised == "freed":
            self._lending.stopped_by = self._keep_going.graphs.obstacle(failure)
        else:
            slots = (slot for record in self._graph.records.values() for slot in slots_of(record))
            self._lending.stopped_by = self._first_obstacle(s for s in slots if s.is_stale)

    def _first_obstacle(self, slots: Iterable[Slot]) -> Obstacle:
        return next(filter(None, map(self._obstacle, slots)), "unseen")

    def _obstacle(self, slot: Slot) -> Obstacle | None:
        if slot.loan is None:
            return "idle" if slot.is_idle else _KEEPERS.get(slot.keeper)
        if slot.loan.is_hooked:
            return None
        if (
            self._event.creates_graph
        ):  # the new graph would save the memory, and find the new values
            return "double backward"
        return "reshaped" if slot.memory.last_reshape > slot.time else None

    def _hook(self, node: nodes.Node) -> None:
        if node not in self._handles:
            self._handles[node] = [
                node.register_prehook(lambda _: self._put_back(node)),
                node.register_hook(lambda *_: self._take_back(node)),
            ]

    def _put_back(self, node: nodes.Node) -> None:
        with unobserved():
            slots = slots_of(self._graph.records[node])
            due = [(s, s.loan) for s in slots if s.loan and not s.loan.is_hooked and s.loan.is_due]
            # All are read before any is put back, as a journal starts from the present values.
            olds = [loan.old and not self._obstacle(slot) and loan.old() for slot, loan in due]
            for (slot, loan), old in zip(due, olds, strict=True):
                if isinstance(old, Tensor) and (place := slot.values()) is not None:
                    present = (slot, place, place.clone(), slot.counter._version)
                    self._displaced.setdefault(node, []).append(present)
                    overwrite(place, old)
                    set_version(slot.counter, slot.version)
                    self.loans.add(loan)

    def _take_back(self, node: nodes.Node) -> None:
        with unobserved():
            for slot, place, values, version in reversed(self._displaced.pop(node, [])):
                overwrite(place, values)
                set_version(slot.counter, version)


def slots_of(record: NodeRecord) -> Iterable[Slot]:
    """Return the slots of a node, also if it lives on only as a part of a kept graph."""
    return record.kept.slots if record.kept else record.slots
