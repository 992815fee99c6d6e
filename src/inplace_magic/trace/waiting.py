"""Saves that get no slots until something could endanger them.

Many training steps write to no saved tensor before their backward, and so never need any.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from inplace_magic.model.timeline import Library
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.torch_api import is_foreign, storage_address, storage_of, values_of
from inplace_magic.torch_compat.versions import READS_SLOTS
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import Ledger, NodeRecord

_version = operator.attrgetter("_version")
_is_cpu = operator.attrgetter("is_cpu")


class WaitingRecord(NodeRecord):
    """The record of a node whose saves wait.

    It holds only tensors that its node holds too, and lets go of them before the node does.
    """

    __slots__ = (
        "__weakref__",
        "first_ordinal",
        "has_scalar_tensors",
        "library",
        "names",
        "node_class",
        "values",
        "versions",
    )
    first_ordinal: int
    has_scalar_tensors: bool
    node_class: type
    library: Library | None
    names: Sequence[str]
    values: Sequence[Tensor]
    versions: Sequence[int]


class Waiting:
    """Keeps the records whose saves wait, until their nodes die or `catch_up` makes the slots."""

    def __init__(self, ledger: Ledger, make_slots: Callable[[WaitingRecord], None]) -> None:
        self._ledger = ledger
        self._make_slots = make_slots
        self.records: dict[weakref.ref[WaitingRecord], None] = {}  # an ordered set, oldest first
        self._forget = self.records.pop
        self._in_pass: dict[WaitingRecord, nodes.Node] = {}
        # The addresses of the saved storages, from the first write on. A reused one only ends
        # the waiting early.
        self._index: set[int | None] | None = None
        self._used: list[tuple[int, list[weakref.ref[Any]]]] = []  # storages, by each pass's time
        # What an older PyTorch unpacks from a slot refers to the node, which would then never die.
        self.is_open = READS_SLOTS

    def add(self, record: WaitingRecord) -> None:
        self.records[weakref.ref(record, self._forget)] = None
        if self._index is not None:
            self._index.update(map(storage_address, record.values))

    def may_lie_in(self, target: Tensor) -> bool:
        """Tell whether a waiting save may share the memory of this tensor."""
        if self._index is None:
            self._index = {storage_address(v) for record in self._alive() for v in record.values}
        if self._in_pass or None in self._index:
            return True
        address = storage_address(target)
        return address is None or address in self._index or is_foreign(storage_of(target))

    def catch_up(self) -> None:
        """Make the slots of all waiting saves now, and let no later save of this check wait.

        Code that needed the slots once will need them again.
        """
        if not self.records:
            return
        self._note_uses()
        in_pass = self._in_pass
        for record in self._close():
            if record in in_pass:  # none are left if the node has run
                record.values = [value for _, value, _ in nodes.saved_values(in_pass[record])]
            self._make_slots(record)
            record.values = ()

    def give_up(self) -> None:
        for record in self._close():
            record.values = ()

    def before_pass(self, graph: Graph, time: int) -> list[WaitingRecord]:
        """Let go of the tensors that the pass will free, and return their records.

        The engine frees saved tensors as it goes. Until it ends, the nodes are held instead.
        """
        if not self.records:
            return []
        used: dict[Any, Any] = {
            record: node for node, record in graph.records.items() if type(record) is WaitingRecord
        }
        values = _distinct_values(used)
        # Other devices have threads of their own, which may free a slot while we read it.
        is_on_one_thread = all(map(_is_cpu, (*graph.leaves, *values)))
        if not (is_on_one_thread and _are_intact(used)):
            self.catch_up()
            return []
        # Most of these memories die in the pass, and so need no entry in the ledger.
        storages = map(storage_of, map(values_of, values))
        self._used.append((time, [weakref.ref(each) for each in storages if each is not None]))
        self._in_pass |= used
        for record in used:
            record.values = ()
        return list(used)

    def after_pass(self, freed: list[WaitingRecord]) -> None:
        for record in freed:
            self._in_pass.pop(record, None)
            self._forget(weakref.ref(record), None)
        if not self.records:
            self._index = None
        self._note_uses()

    def _note_uses(self) -> None:
        used, self._used = self._used, []
        for time, storages in used:
            for reference in storages:
                if (storage := reference()) is not None:
                    self._ledger.memory_in(storage).last_use = time

    def _alive(self) -> list[WaitingRecord]:
        return [record for reference in list(self.records) if (record := reference())]

    def _close(self) -> list[WaitingRecord]:
        waiting = self._alive()
        self.records.clear()
        self._in_pass, self._index = {}, None
        self.is_open = False
        return waiting


def _distinct_values(records: Iterable[WaitingRecord]) -> list[Tensor]:
    return list({id(value): value for record in records for value in record.values}.values())


def _are_intact(records: Iterable[WaitingRecord]) -> bool:
    """Tell whether each saved tensor still has the version that it was saved with."""
    return not [each for each in records if versions_of(each.values) != each.versions]


def versions_of(values: Iterable[Tensor]) -> tuple[int, ...]:
    # What `tuple` builds from an iterator is not recycled, and so sets off the collector.
    return (*map(_version, values),)
