"""Sorts the faults that a backward pass got past into new ones and repeats."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from inplace_magic.model.events import BackwardFailure
from inplace_magic.model.lending import GROWING_PASSES
from inplace_magic.model.timeline import Backward, Site
from inplace_magic.torch_compat import nodes
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import Slot
from inplace_magic.trace.loans import Loan

Overwriting = tuple[Site, Site]  # the saver and the writer


@dataclass
class Passed:
    """These are the places in one graph where PyTorch would have raised."""

    stale: dict[Slot, nodes.Node]
    freed: list[nodes.Node]

    @classmethod
    def find(cls, graph: Graph, loans: set[Loan], too_late: set[Slot]) -> Passed:
        """The slots that are `too_late` were written to only after the pass had used them."""
        records = graph.records.items()
        freed = [node for node, record in records if record.kept]
        slots = ((slot, node) for node, record in records for slot in record.slots) if loans else ()
        stale = {
            s: node for s, node in slots if s.loan in loans and s.is_stale and s not in too_late
        }
        passed = cls(stale, freed)
        if stale and freed:
            passed._count_a_step_once()
        return passed

    def _count_a_step_once(self) -> None:
        """An old graph is both freed and behind a step. That is one fault, as PyTorch names it."""
        computed = {slot: node for slot, node in self.stale.items() if not slot.memory.is_leaf}
        if _newest(self.freed) > _newest(self.stale.values()):
            self.stale = computed
        elif not computed:
            self.freed = []


class KnownFaults:
    """Remembers faults by their lines, so its size does not depend on how often they come."""

    def __init__(self) -> None:
        self._overwrites: dict[Overwriting, BackwardFailure] = {}
        self._builders: dict[Site, BackwardFailure] = {}

    def new_overwrites(self, slots: Iterable[Slot]) -> list[Slot]:
        """Count the repeats, and return the slots of each writer that did something new."""
        pairs = {slot: _overwritings(slot) for slot in slots}
        distinct = {pair for each in pairs.values() for pair in each}
        known = self._overwrites
        for failure, writer in {(known[pair], pair[1]) for pair in distinct if pair in known}:
            failure.repeats[writer] = failure.repeats.get(writer, 1) + 1
            failure.count = max(failure.count, failure.repeats[writer])
        new = {pair[1] for pair in distinct if pair not in known}
        return [slot for slot, each in pairs.items() if any(pair[1] in new for pair in each)]

    def add_overwrites(self, slots: Iterable[Slot], failure: BackwardFailure) -> None:
        for slot in slots:
            for pair in _overwritings(slot):
                self._overwrites.setdefault(pair, failure)
                failure.repeats[pair[1]] = 1

    def is_new_reuse(self, builders: set[Site]) -> bool:
        """Count the repeats, and tell whether any of these lines built a freed part anew."""
        for failure in {self._builders[site] for site in builders if site in self._builders}:
            failure.count += 1
        return not builders <= self._builders.keys()

    def add_reuse(self, builders: set[Site], failure: BackwardFailure) -> None:
        self._builders = dict.fromkeys(builders, failure) | self._builders


class Growth:
    """Notices a graph that reaches further into earlier iterations with each backward pass."""

    def __init__(self) -> None:
        self._times: dict[Site, int] = {}  # of each line's previous pass
        self._old_nodes: dict[Site, tuple[int, int]] = {}  # how many, and how often that has risen

    def is_endless(self, graph: Graph, event: Backward) -> bool:
        """Measure the graph of a pass that got past a fault."""
        site = event.visit.site
        previous, self._times[site] = self._times.get(site, 0), event.time
        now = sum(record.time < previous for record in graph.records.values())
        before, rises = self._old_nodes.get(site, (0, 0))
        rises = 0 if now < before else rises + (now > before)
        self._old_nodes[site] = (now, rises)
        return rises >= GROWING_PASSES


def _overwritings(slot: Slot) -> list[Overwriting]:
    return [(slot.visit.site, writer) for writer in slot.first_memory.writers_since(slot.time)]


def _newest(holders: Iterable[nodes.Node]) -> int:
    """The engine runs the newest node first."""
    return max(int(node._sequence_nr()) for node in holders)
