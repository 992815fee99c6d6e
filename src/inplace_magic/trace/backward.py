"""Observes one backward pass from outside: the mode is off while the engine runs."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import Any

from torch import Tensor

from inplace_magic.model.events import (
    NOT_SEEN,
    Backward,
    BackwardFailure,
    BadWrite,
    Site,
    Trace,
    Write,
)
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
from inplace_magic.trace.detectors.shared_gradients import GradientFlow, Sharing, received
from inplace_magic.trace.detectors.silent import SilentWatch
from inplace_magic.trace.detectors.stale_casts import stale_casts
from inplace_magic.trace.errors import failures
from inplace_magic.trace.fingerprint import Fingerprint
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import Memory, Slot
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.saves import Call
from inplace_magic.trace.stack import FramePosition
from inplace_magic.trace.surroundings import copy_surroundings
from inplace_magic.trace.writes import note

LISTED = 64


class BackwardPass:
    def __init__(
        self,
        recorder: Recorder,
        frame: FrameType | None,
        outputs: Sequence[Any],
        inputs: Sequence[Any],
        *,
        retains: bool,
        creates_graph: bool,
        accumulates: bool,
    ) -> None:
        self._recorder = recorder
        recorder.read_pending()
        recorder.pause()
        self._call, self.steps = recorder.call_at(frame)
        self._graph = Graph(outputs, inputs, accumulates)
        self._event = Backward(
            self._call.visit, self._call.time, retains, bool(inputs), accumulates, creates_graph
        )
        if retains or recorder.clones.needs_slots():
            recorder.settle()
        self._waiting = recorder.saves.waiting.before_pass(self._graph, self._call.time)
        self._gradients = [_gradient_state(leaf) for leaf in self._graph.leaves]
        slots = (slot for record in self._graph.records.values() for slot in record.slots)
        self._stale_before = {s for s in slots if s.counter._version != s.version}
        self._note_blind_spots()
        recorder.clones.before_backward(self._event, self._graph.leaves, tensors_in(inputs))
        for bad_write in stale_casts(recorder, self._graph):
            self._keep_bad_write(bad_write)
        recorder.before_backward(self._graph)
        self._outer = (recorder.outer_steps, recorder.writes.in_backward)
        self._is_nested = recorder.writes.in_backward is not None
        self._watch = SilentWatch(recorder, self._graph)
        self._flow = GradientFlow(self._graph)
        self._shared: tuple[Tensor, Fingerprint, BadWrite] | None = None
        recorder.outer_steps, recorder.writes.in_backward = self.steps, self

    def before_write(
        self, target: Tensor, write: Write, threatened: list[Slot], steps: list[FramePosition]
    ) -> None:
        self._watch.add(threatened)
        running, site = C._current_autograd_node(), write.visit.site
        if running not in self._graph.nodes or len(steps) <= len(self.steps):
            return
        if _is_known(self._recorder.trace, SHARED_GRADIENT, site):
            return
        entry = list(write.visit.chain())[-1 - len(self.steps)].site
        for gradient in received(steps[len(self.steps)][0], entry):
            if storage_of(gradient) is storage_of(target):
                note(site, "in backward", write.time)
                with plain_dispatch():
                    fork = Sharing(self._flow, running, self._has_accumulated).fork(gradient)
                    if fork is not None:
                        bad_write = BadWrite.by(write, SHARED_GRADIENT)
                        bad_write.origin = self._recorder.maker_of(fork)
                        self._shared = (target, Fingerprint(target), bad_write)

    def after_write(self) -> None:
        shared, self._shared = self._shared, None
        with plain_dispatch():
            if shared and not shared[1].matches(shared[0]):
                self._keep_bad_write(shared[2])

    def unhook(self) -> None:
        """Also after an internal error."""
        self._watch.close()

    def finish(self, result: Any, error: BaseException | None) -> None:
        recorder, graph, event = self._recorder, self._graph, self._event
        trace, ledger = recorder.trace, recorder.ledger
        recorder.outer_steps, recorder.writes.in_backward = self._outer
        if error is None:
            recorder.saves.waiting.after_pass(self._waiting)
        recorder.settle()
        ledger.last_backward_time = trace.last_backward_time = event.time
        self._note_leaves()
        if not self._is_nested:
            trace.backward_passes = event.number = trace.backward_passes + 1
            if len(trace.backwards) < LISTED:
                trace.backwards.append(event)

        if error is not None:
            self._note_failure(error)
        if self._watch.used:
            self._note_silent_use()
        self._mark_used(failed=error is not None)
        if event.creates_graph and error is None:
            made = [leaf.grad for leaf in graph.leaves] if event.accumulates else result
            call = Call(event.visit, event.time + 2)
            recorder.saves.adopt(tensors_in(made), call, lambda node: node not in graph.nodes)
        # Faults that span iterations start in the first, so look at the variables only then.
        is_early = sum(b.visit.site is event.visit.site for b in trace.backwards) <= 1
        is_early &= trace.backward_passes <= LISTED
        if is_early and not self._is_nested:
            event.scope = recorder.scopes.everything(self.steps, has_history)
        recorder.saves.labels_nodes = is_early
        recorder.resume(self.steps)

    def _note_blind_spots(self) -> None:
        trace = self._recorder.trace
        self._unread = list(filter(nodes.saved_values, self._graph.unknown))
        if self._unread:
            trace.unseen |= {"graph"} if READS_SLOTS else {"graph", "old torch"}
        began = self._recorder.began
        if "graph" in trace.unseen or any(r.time <= began for r in self._graph.records.values()):
            trace.uses_earlier_graph = True

    def _keep_bad_write(self, bad_write: BadWrite) -> None:
        trace = self._recorder.trace
        if bad_write.visit is not NOT_SEEN and not _is_known(
            trace, bad_write.restriction, bad_write.visit.site
        ):
            bad_write.noticed = self._event.visit
            trace.bad_writes.append(bad_write)

    def _has_accumulated(self, leaf: Tensor | None) -> bool:
        states = zip(self._graph.leaves, self._gradients, strict=True)
        return any(other is leaf and _gradient_state(other) != was for other, was in states)

    def _note_leaves(self) -> None:
        reached = set()
        for leaf, before in zip(self._graph.leaves, self._gradients, strict=True):
            if memory := self._recorder.ledger.memory(leaf):
                memory.is_leaf = True
                reached.add(memory.serial)
                if _gradient_state(leaf) != before:
                    self._recorder.accumulated.add(memory)
                    if before and leaf.grad is not None and leaf.grad._cdata == before[0]:
                        self._blame_pass(
                            self._recorder.ledger.known_memory(leaf.grad), "accumulate"
                        )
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
        self._recorder.writes.commit(memory, write)

    def _note_failure(self, error: BaseException) -> None:
        message = message_of(error)
        if broken_restriction(message) is LEAF_MOVED:
            moved = (self._recorder.ledger.memory(t) for t in self._graph.leaves if not is_leaf(t))
            write = next((memory.last_write for memory in moved if memory), None)
            self._recorder.writes.suspects[LEAF_MOVED] = BadWrite.by(write, LEAF_MOVED)
        is_modified = MODIFIED in message
        if not (is_modified or FREED in message):
            return
        known = self._recorder.trace.failures
        if len(known) >= LISTED:
            return
        if known and known[-1].message == message and known[-1].began > self._event.time:
            return  # a reentrant pass inside this one raised it, and has explained it
        graph, recorder = self._graph, self._recorder
        failure = self._failure("modified" if is_modified else "freed")
        failure.message = message
        faulty = [node for node, record in graph.records.items() if record.freed and record.saves]
        failures.add_freed_nodes(failure, graph, faulty)
        if is_modified:
            for slot in (slot for record in graph.records.values() for slot in record.slots):
                if slot.is_stale and slot not in self._stale_before:
                    self._blame_pass(slot.memory, "hook")
            failure.spoiled_unchecked = self._watch.changed_and_unused()
            faulty = failures.add_stale_nodes(
                failure, graph, recorder, self._watch.ran_before_write
            )
        self._keep(failure, faulty)

    def _note_silent_use(self) -> None:
        used = self._watch.used
        sites = {slot.visit.site for slot in used}
        for known in self._recorder.trace.failures:
            if known.raised is None and sites == {s.save.visit.site for s in known.stale if s.save}:
                known.count += 1
                return
        if len(self._recorder.trace.failures) >= LISTED:
            return
        failure = self._failure(None)
        for slot, count in used.items():
            failures.add_slot(failure, slot, count)
        records = self._graph.records.items()
        faulty = [node for node, record in records if not used.keys().isdisjoint(record.slots)]
        self._keep(failure, faulty)

    def _failure(self, raised: Any) -> BackwardFailure:
        scope = self._recorder.scopes.everything(self.steps)
        failure = BackwardFailure(self._event, raised, scope)
        failure.written = frozenset(memory.serial for memory in self._recorder.writes.stepped)
        return failure

    def _keep(self, failure: BackwardFailure, faulty: list[nodes.Node]) -> None:
        trace, ledger, graph = self._recorder.trace, self._recorder.ledger, self._graph
        failures.add_shape(failure, graph, faulty, ledger)
        failure.surroundings = copy_surroundings(self.steps, ledger, graph.roots, faulty)
        trace.failures.append(failure)

    def _mark_used(self, *, failed: bool) -> None:
        event = self._event
        for node in () if event.retains or failed else self._unread:
            node.metadata[failures.FREED_KEY] = event
        for node, record in self._graph.records.items():
            if failed and not failures.has_run(node, record):
                continue  # the pass stopped before it came here
            if not record.freed:
                record.used_by = event
            for slot in record.slots:
                slot.memory.last_use = event.time
                if slot.keeper != "node" and not event.retains:
                    slot.release()  # others may hold it too
            if not event.retains:
                record.freed, record.slots = True, ()


def _is_known(trace: Trace, rule: Restriction, site: Site) -> bool:
    return any(b.restriction is rule and b.visit.site is site for b in trace.bad_writes)


def _gradient_state(leaf: Tensor) -> tuple[int, int] | None:
    gradient = leaf.grad
    return None if gradient is None else (gradient._cdata, version_of(gradient))
