"""Observes one backward pass from outside: the mode is off while the engine runs."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf
from typing import Any, Literal

from torch import Tensor

from inplace_magic.model.events import BackwardFailure, BadWrite, Trace
from inplace_magic.model.timeline import NOT_SEEN, Backward, Site, Write
from inplace_magic.model.torch_errors import (
    FREED,
    LEAF_MOVED,
    MODIFIED,
    SHARED_GRADIENT,
    Restriction,
    broken_restriction,
)
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.operators import tensors_in
from inplace_magic.torch_compat.torch_api import (
    C,
    has_history,
    is_leaf,
    message_of,
    plain_dispatch,
    storage_of,
    version_of,
)
from inplace_magic.torch_compat.versions import READS_SLOTS
from inplace_magic.trace.backward_calls import BackwardCall
from inplace_magic.trace.detectors.shared_gradients import ForkSearch, Handovers, received
from inplace_magic.trace.detectors.silent import SilentWatch
from inplace_magic.trace.detectors.stale_casts import stale_casts
from inplace_magic.trace.errors import failures
from inplace_magic.trace.fingerprint import Fingerprint
from inplace_magic.trace.ledger import Memory, NodeRecord, Slot
from inplace_magic.trace.lending.borrowing import Borrowing
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.saves import Call
from inplace_magic.trace.stack import FramePosition
from inplace_magic.trace.surroundings import copy_surroundings
from inplace_magic.trace.writes import note

LISTED = 64  # backward passes, and failures, that a trace keeps


class BackwardPass:
    """A backward pass is made just before the engine runs, and `finish` is called just after.

    Beforehand it walks the graph and lets the detectors look at it. Meanwhile it hears of the
    writes that hooks and custom Functions make. Afterwards it records what was used and freed,
    and explains an error or a silent use of changed values. Saves go on waiting through an
    ordinary pass, so it settles the recorder itself, where it needs slots.
    """

    def __init__(self, recorder: Recorder, parts: Parts, call: BackwardCall) -> None:
        self._recorder = recorder
        self._trace = parts.trace
        self._ledger = parts.ledger
        self._scopes = parts.scopes
        self._details = parts.details
        self._saves = parts.saves
        self._waiting = parts.waiting
        self._writes = writes = parts.writes
        self._listeners = listeners = parts.listeners
        clones = parts.clones

        recorder.read_pending()
        recorder.pause()
        caller, self._positions = recorder.call_at(call.frame)
        self._graph = graph = call.graph()
        self._event = call.event(caller.visit, caller.time)
        if call.retains or clones.needs_slots():
            recorder.settle()
        self._borrowing: Borrowing | None = None
        if parts.keep_going:
            self._borrowing = Borrowing(parts.keep_going, graph, self._event)
            self._borrowing.keep_graph_if_wanted(call, self._waiting)
        self._waiting_records = self._waiting.before_pass(graph, caller.time)
        self._gradients = [_gradient_state(leaf) for leaf in graph.leaves]
        self._stale_before = {s for s in self._slots() if s.counter._version != s.version}
        self._unread = list(filter(nodes.saved_values, graph.unknown))
        self._note_blind_spots(parts.began)

        clones.before_backward(self._event, graph.leaves, tensors_in(call.inputs))
        for bad_write in stale_casts(graph, writes.under_autocast, self._ledger, self._details):
            self._keep_bad_write(bad_write)
        listeners.tell(Listener.before_pass, graph)
        self._watch = SilentWatch(recorder, self._ledger, graph)
        if self._borrowing:
            self._borrowing.open()
        self._handovers = Handovers(graph)
        self._shared: tuple[Tensor, Fingerprint, BadWrite] | None = None

        self._outer = (recorder.outer_positions, writes.in_backward)
        self._is_nested = writes.in_backward is not None
        recorder.outer_positions, writes.in_backward = self._positions, self

    def before_write(
        self, target: Tensor, write: Write, threatened: list[Slot], positions: list[FramePosition]
    ) -> None:
        """Watch the threatened slots, and see if the target is a gradient that others wait for."""
        self._watch.add(threatened)
        if self._borrowing and any(slot.loan and not slot.loan.is_hooked for slot in threatened):
            self._borrowing.hook_nodes()
        running, site = C._current_autograd_node(), write.visit.site
        depth = len(self._positions)
        if running not in self._graph.nodes or len(positions) <= depth:
            return
        if _is_known(self._trace, SHARED_GRADIENT, site):
            return
        # The engine called the first of the user's frames below the backward call.
        entry_frame, entry_visit = positions[depth][0], list(write.visit.chain())[-1 - depth]
        for gradient in received(entry_frame, entry_visit.site):
            if storage_of(gradient) is storage_of(target):
                note(site, "in backward", write.time)
                search = ForkSearch(self._handovers, running, self._has_accumulated)
                with plain_dispatch():
                    if (fork := search.fork(gradient)) is not None:
                        bad_write = BadWrite.by(write, SHARED_GRADIENT)
                        bad_write.origin = self._details.maker_of(fork)
                        self._shared = (target, Fingerprint(target), bad_write)

    def after_write(self) -> None:
        """A write to a shared gradient is a fault only if it changed the values."""
        shared, self._shared = self._shared, None
        if shared:
            gradient, before, bad_write = shared
            with plain_dispatch():
                if not before.matches(gradient):
                    self._keep_bad_write(bad_write)

    def unhook(self) -> None:
        """Take our hooks off the nodes. This is due after an internal error too."""
        self._watch.close()
        if self._borrowing:
            self._borrowing.close()

    def finish(self, result: Any, error: BaseException | None) -> None:
        recorder, event = self._recorder, self._event
        recorder.outer_positions, self._writes.in_backward = self._outer
        if error is None:
            self._waiting.after_pass(self._waiting_records)
        recorder.settle()
        self._ledger.last_backward_time = self._trace.last_backward_time = event.time
        self._note_leaves()
        if not self._is_nested:
            self._count()
        if self._borrowing:
            self._note_passed_faults(self._borrowing, has_failed=error is not None)
        if error is not None:
            self._note_failure(error)
        if self._watch.used:
            self._note_silent_use()
        if self._borrowing and error is None:
            self._borrowing.keep_slots()
        self._mark_used(failed=error is not None)
        if event.creates_graph and error is None:
            self._adopt_new_graph(result)
        self._look_at_variables()
        recorder.resume(self._positions)

    def _slots(self) -> list[Slot]:
        return [slot for record in self._graph.records.values() for slot in record.slots]

    def _count(self) -> None:
        trace = self._trace
        trace.backward_passes += 1
        self._event.number = trace.backward_passes
        if len(trace.backwards) < LISTED:
            trace.backwards.append(self._event)

    def _adopt_new_graph(self, result: Any) -> None:
        """Read the nodes that `create_graph=True` made while the mode was off."""
        graph, event = self._graph, self._event
        gradients = [leaf.grad for leaf in graph.leaves] if event.accumulates else result
        call = Call(event.visit, event.time + 2)
        self._saves.adopt(tensors_in(gradients), call, lambda node: node not in graph.nodes)

    def _look_at_variables(self) -> None:
        """A fault that spans iterations starts in the first, so only that one is looked at."""
        trace, event = self._trace, self._event
        passes_here = [each.visit.site for each in trace.backwards].count(event.visit.site)
        is_early = passes_here <= 1 and trace.backward_passes <= LISTED
        if is_early and not self._is_nested:
            event.scope = self._scopes.everything(self._positions, has_history)
        self._saves.labels_nodes = is_early

    def _note_blind_spots(self, began: int) -> None:
        trace = self._trace
        if self._unread:
            trace.unseen |= {"graph"} if READS_SLOTS else {"graph", "old torch"}
        times = [record.time for record in self._graph.records.values()]
        if "graph" in trace.unseen or (times and min(times) <= began):
            trace.uses_earlier_graph = True

    def _keep_bad_write(self, bad_write: BadWrite) -> None:
        is_known = _is_known(self._trace, bad_write.restriction, bad_write.visit.site)
        if bad_write.visit is not NOT_SEEN and not is_known:
            bad_write.noticed = self._event.visit
            self._trace.bad_writes.append(bad_write)

    def _has_accumulated(self, leaf: Tensor | None) -> bool:
        states = zip(self._graph.leaves, self._gradients, strict=True)
        return any(other is leaf and _gradient_state(other) != was for other, was in states)

    def _note_leaves(self) -> None:
        reached = set()
        for leaf, before in zip(self._graph.leaves, self._gradients, strict=True):
            if memory := self._ledger.memory(leaf):
                memory.is_leaf = True
                reached.add(memory.serial)
                if _gradient_state(leaf) != before:
                    self._writes.accumulated.add(memory)
                    if before and leaf.grad is not None and leaf.grad._cdata == before[0]:
                        self._blame_pass(self._ledger.known_memory(leaf.grad), "accumulate")
        self._event.leaves = frozenset(reached)

    def _blame_pass(self, memory: Memory | None, operation: str) -> None:
        """A bump that happened while the mode was off belongs to the line of the backward call."""
        visit, time = self._event.visit, self._event.time
        slot = memory.newest_slot() if memory else None
        if not (memory and slot) or (memory.last_write and memory.last_write.time > time):
            return
        version = slot.counter._version - 1
        write = Write(visit, time + 1, operation, memory.serial, slot.layout, 0, version, "counted")
        write.outcome, write.hit = "saved", slot.visit.site
        self._writes.commit(memory, write)

    def _note_failure(self, error: BaseException) -> None:
        message = message_of(error)
        if broken_restriction(message) is LEAF_MOVED:
            self._suspect_moved_leaf()
        if not (MODIFIED in message or FREED in message) or self._is_explained(message):
            return
        failure = self._new_failure("modified" if MODIFIED in message else "freed")
        failure.message = message
        faulty = self._add_freed_nodes(failure)
        if failure.raised == "modified":
            faulty = self._add_stale_nodes(failure)
        if self._borrowing:
            self._borrowing.note_stop(failure)
        self._keep(failure, faulty)

    def _add_freed_nodes(self, failure: BackwardFailure) -> list[nodes.Node]:
        records = self._graph.records.items()
        freed = [node for node, record in records if record.freed and record.saves]
        failures.add_freed_nodes(failure, self._graph, freed)
        return freed

    def _note_passed_faults(self, borrowing: Borrowing, *, has_failed: bool) -> None:
        """Record each new fault that the pass got past, as if PyTorch had raised for it."""
        passed = borrowing.passed(self._watch.ran_before_write, has_failed=has_failed)
        known = borrowing.known_faults
        if slots := known.new_overwrites(passed.stale):
            failure = self._new_failure("modified", is_passed=True)
            self._add_freed_nodes(failure)
            for slot in slots:
                failures.add_slot(failure, slot)
            known.add_overwrites(slots, failure)
            self._keep(failure, list(dict.fromkeys(passed.stale[slot] for slot in slots)))
        builders = {self._graph.records[node].visit.site for node in passed.freed}
        if known.is_new_reuse(builders):
            failure = self._new_failure("freed", is_passed=True)
            known.add_reuse(builders, failure)
            self._keep(failure, self._add_freed_nodes(failure))

    def _suspect_moved_leaf(self) -> None:
        moved = (self._ledger.memory(leaf) for leaf in self._graph.leaves if not is_leaf(leaf))
        write = next((memory.last_write for memory in moved if memory), None)
        self._writes.suspects[LEAF_MOVED] = BadWrite.by(write, LEAF_MOVED)

    def _is_explained(self, message: str) -> bool:
        """Tell whether a reentrant pass inside this one raised the error, or the list is full."""
        known = self._trace.failures
        if sum(not failure.is_passed for failure in known) >= LISTED:
            return True
        return bool(known) and known[-1].message == message and known[-1].began > self._event.time

    def _add_stale_nodes(self, failure: BackwardFailure) -> list[nodes.Node]:
        for slot in self._slots():
            if slot.is_stale and slot not in self._stale_before:
                self._blame_pass(slot.memory, "hook")
        failure.spoiled_unchecked = self._watch.changed_and_unused()
        passed = self._watch.ran_before_write
        return failures.add_stale_nodes(failure, self._graph, passed, self._ledger, self._details)

    def _note_silent_use(self) -> None:
        used = self._watch.used
        is_passed = self._borrowing is not None and self._borrowing.has_lent(used)
        if known := _silent_failure_of(self._trace, {slot.visit.site for slot in used}):
            known.count += 1
            known.is_passed &= is_passed
        elif self._borrowing or len(self._trace.failures) < LISTED:
            failure = self._new_failure(None, is_passed=is_passed)
            for slot in used:
                failures.add_slot(failure, slot)
            records = self._graph.records.items()
            faulty = [node for node, record in records if not used.keys().isdisjoint(record.slots)]
            self._keep(failure, faulty)

    def _new_failure(
        self, raised: Literal["modified", "freed"] | None, *, is_passed: bool = False
    ) -> BackwardFailure:
        failure = BackwardFailure(self._event, raised, self._scopes.everything(self._positions))
        failure.is_passed = is_passed
        failure.written = frozenset(memory.serial for memory in self._writes.stepped)
        return failure

    def _keep(self, failure: BackwardFailure, faulty: list[nodes.Node]) -> None:
        ledger, graph = self._ledger, self._graph
        failures.add_shape(failure, graph, faulty, ledger)
        failure.is_behind_update = self._is_behind_update(faulty)
        failure.surroundings = copy_surroundings(self._positions, ledger, graph.roots, faulty)
        self._trace.failures.append(failure)
        if failure.is_passed:
            self._listeners.tell(Listener.note_passed_fault, failure)

    def _is_behind_update(self, faulty: list[nodes.Node]) -> bool:
        records = self._graph.records
        built = min((records[node].time for node in faulty if node in records), default=inf)
        memories = map(self._ledger.known_memory, self._graph.leaves_below(faulty))
        return any(each.last_write.time > built for each in memories if each and each.last_write)

    def _mark_used(self, *, failed: bool) -> None:
        records = self._graph.records
        if failed:  # the pass stopped before it came to the others
            ran = [record for node, record in records.items() if failures.has_run(node, record)]
            _mark_records(ran, self._event)
            return
        _mark_records(records.values(), self._event)
        if not self._event.retains:
            for node in self._unread:
                node.metadata[failures.FREED_KEY] = self._event


def _mark_records(records: Iterable[NodeRecord], event: Backward) -> None:
    """Note that a pass has used these records, and free their slots unless it retains them."""
    for record in records:
        if not record.freed:
            record.used_by = event
        for slot in record.slots:
            slot.memory.last_use = event.time
            if slot.keeper != "node" and not event.retains:
                slot.release()  # others may hold it too
        if not event.retains:
            record.freed, record.slots = True, ()


def _silent_failure_of(trace: Trace, savers: set[Site]) -> BackwardFailure | None:
    """Find an earlier silent use of what exactly these sites had saved."""
    for failure in trace.failures:
        sites = {stale.save.visit.site for stale in failure.stale if stale.save}
        if failure.raised is None and sites == savers:
            return failure
    return None


def _is_known(trace: Trace, restriction: Restriction, site: Site) -> bool:
    return any(
        known.restriction is restriction and known.visit.site is site for known in trace.bad_writes
    )


def _gradient_state(leaf: Tensor) -> tuple[int, int] | None:
    gradient = leaf.grad
    return None if gradient is None else (gradient._cdata, version_of(gradient))
