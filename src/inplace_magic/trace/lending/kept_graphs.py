"""Keeps the graph that a backward pass would free, in case a later pass goes through it again."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from inplace_magic.model.events import BackwardFailure
from inplace_magic.model.lending import KEPT_PASSES, Lending, Obstacle
from inplace_magic.model.timeline import Backward, Site
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.slot_handles import replace_saved
from inplace_magic.trace.fingerprint import MAX_COPIED
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import Kept, Memory, NodeRecord, Slot
from inplace_magic.trace.lending.lender import Lender
from inplace_magic.trace.loans import Loan

Generation = list[weakref.ref[Kept]]  # what one pass has kept


class KeptGraphs:
    """Learns from the first passes of each backward line whether its graph is needed again.

    To the rest of the tracer a kept graph is a freed one: its records say so, and its slots have
    left their memories' lists. It lives no longer than the user's variables hold it. If they hold
    on, as with `total += loss`, its saved tensors are dropped a few passes later.
    """

    def __init__(self, lending: Lending, lender: Lender) -> None:
        self._lending = lending
        self._lender = lender
        self._passes: Counter[Site] = Counter()
        self._needed: set[Site] = set()
        self._refused: set[Site] = set()
        self._generations: defaultdict[Site, deque[Generation]] = defaultdict(deque)

    def before_pass(self, graph: Graph, event: Backward) -> bool:
        """Note whose graphs the pass goes through, and tell whether to keep what it would free."""
        for record in [record for record in graph.records.values() if record.used_by]:
            if record.kept and record.saves:
                self._needed.add(record.kept.site)
                self._lending.keeping[record.kept.site] = None
            elif record.used_by and record.saves and not record.freed:
                self._needed.add(record.used_by.visit.site)
        site = event.visit.site
        self._passes[site] += 1
        if event.retains or not (self._lender.is_lending and self._is_wanted(site)):
            return False
        if _can_be_kept(graph):
            return True
        self._refused.add(site)
        return False

    def obstacle(self, failure: BackwardFailure) -> Obstacle:
        """Say why the graph that a pass found freed had not been kept."""
        passes = [*(freed_by for _, freed_by in failure.freed), failure.freed_unseen_by]
        sites = {each.visit.site for each in passes if each}
        return "freed" if sites and sites.isdisjoint(self._refused) else "not keepable"

    def after_pass(self, graph: Graph, event: Backward, *, has_kept: bool) -> None:
        """Take over the slots of a kept graph, before its records are marked as freed."""
        site, records = event.visit.site, graph.records.values()
        generations = self._generations[site]
        if has_kept:
            generations.append([weakref.ref(self._keep(r, site)) for r in records if r.saves])
        elif not event.retains:
            for record in records:
                record.kept = None
        elif not self._is_wanted(site):
            _spare_large_slots(records)
        while len(generations) > (KEPT_PASSES if self._is_wanted(site) else 0):
            _drop(generations.popleft())

    def note_export(self, memory: Memory) -> None:
        """NumPy can write unseen from now on."""
        for slot in list(memory.kept or ()):
            self._lender.lend_now(slot)

    def drop_all(self) -> None:
        for generations in self._generations.values():
            while generations:
                _drop(generations.popleft())

    def _is_wanted(self, site: Site) -> bool:
        return site in self._needed or self._passes[site] <= KEPT_PASSES

    def _keep(self, record: NodeRecord, site: Site) -> Kept:
        for slot in record.slots:
            memory = slot.memory
            if memory.is_shared_with_numpy and not slot.threatened:
                self._lender.lend_now(slot)
            elif not slot.threatened and _is_allocated(memory):
                memory.kept = memory.kept or weakref.WeakSet()
                memory.kept.add(slot)
            slot.release()
        record.kept = Kept(site, record.kept.slots if record.kept else record.slots)
        return record.kept


def _can_be_kept(graph: Graph) -> bool:
    """A second pass must find every write lent. And a compiled backward refuses to be retained."""
    return not any(map(nodes.saved_values, graph.unknown)) and all(
        type(node).__name__ != "CompiledFunctionBackward"
        and all(slot.keeper == "node" for slot in record.slots)
        for node, record in graph.records.items()
    )


def _is_allocated(memory: Memory) -> bool:
    """FSDP shrinks a weight's storage to nothing, and will refill it for the next pass."""
    storage = memory.storage()
    return storage is not None and storage.nbytes() > 0


def _spare_large_slots(records: Iterable[NodeRecord]) -> None:
    """A needless `retain_graph=True` should not make each step copy the model."""
    for record in records:
        for slot in record.slots:
            slot.is_idle = slot.layout.end - slot.layout.offset > MAX_COPIED


def _drop(generation: Generation) -> None:
    """Free the saved tensors that no later pass has kept anew."""
    for reference in generation:
        kept = reference()
        for slot in kept.slots if kept else ():
            _drop_slot(slot)


def _drop_slot(slot: Slot) -> None:
    if slot.memory.kept:
        slot.memory.kept.discard(slot)
    if slot.loan:
        slot.loan.drop()
    elif slot.handles and not slot.is_stale:
        empty = Loan(None, slot.counter, slot.version, covers_silent=False)
        replace_saved(slot.handles, slot.ordinal, lambda _: empty, Loan.hand_over)
