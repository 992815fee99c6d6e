"""Starts and stops tracing on one thread, and leaves nothing switched on."""

from __future__ import annotations

import gc
import os
import sys
import threading
from contextlib import ExitStack
from types import FrameType
from typing import Any

from inplace_magic.model.events import BackwardFailure, Trace
from inplace_magic.model.lending import Lending, MustRaise
from inplace_magic.model.torch_errors import MODIFIED
from inplace_magic.torch_compat.torch_api import (
    message_of,
    push_mode,
    remove_mode,
    require_support,
    unobserved,
)
from inplace_magic.torch_compat.versions import READS_SLOTS
from inplace_magic.trace import intercept
from inplace_magic.trace.backward import LISTED
from inplace_magic.trace.earlier_graphs import abandon, note_unchecked_saves
from inplace_magic.trace.errors import failures
from inplace_magic.trace.errors.bad_writes import BadWriteReader
from inplace_magic.trace.ledger import SHARED_LEDGER, Ledger, Slot
from inplace_magic.trace.light.kernels import KERNELS
from inplace_magic.trace.light.logged_writes import LoggedWrites
from inplace_magic.trace.mode import TracingMode
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import RUNNING
from inplace_magic.trace.stack import FramePosition
from inplace_magic.trace.surroundings import copy_surroundings

_lock = threading.Lock()
_tracers: dict[TracingMode, Tracer] = {}  # those that are running, on any thread
_undo_patches = ExitStack()


class Tracer:
    """A tracer watches one thread between `start` and `stop`, and gives a `Trace` of plain events.

    It puts together the recorder, its parts and its listeners, and pushes the dispatch mode. The
    first running tracer applies the patches of `intercept/`, and the last removes them. A tracer
    that starts inside another takes its place, and hands it what it saw when it stops. No internal
    error escapes from a tracer: it is noted in the trace.
    """

    def __init__(
        self,
        root: FrameType | None = None,
        ledger: Ledger = SHARED_LEDGER,
        *,
        keep_going: bool = False,
    ) -> None:
        """Frames above `root` are not looked at."""
        require_support()
        parts = Parts(ledger, root)
        self.trace = parts.trace
        self._parts = parts
        self._ledger = ledger
        self._began = parts.began
        self._scopes = parts.scopes
        self._writes = parts.writes
        self._bad_writes = BadWriteReader(parts)
        self._recorder = Recorder(parts)
        listeners = (*intercept.LISTENERS, LoggedWrites)
        parts.listeners.add_own(make(self._recorder, parts) for make in listeners)
        if keep_going:
            self.keep_going()
        self._mode = TracingMode(self._recorder)
        self._outer: TracingMode | None = None
        self._undo = ExitStack()

    def start(self) -> None:
        self._outer = RUNNING.mode
        self._recorder.set_guests(RUNNING.guests)
        try:
            self._switch_on()
        except Exception as internal_error:
            self._recorder.fail(internal_error)
            self._switch_off()
        except BaseException:
            self._switch_off()
            raise

    def keep_going(self, *, lends_silent: bool = True, must_raise: MustRaise | None = None) -> None:
        """Lend each backward pass the old values of what is overwritten. Call it before `start`.

        Without `lends_silent`, the run is the user's own up to where PyTorch would raise.
        """
        if READS_SLOTS:
            self._parts.start_lending(must_raise, covers_silent=lends_silent)
        else:
            self.trace.lending = Lending(is_supported=False)

    def note_error(self, error: BaseException) -> None:
        """Find the write behind an error. This is tried even after the recording has ended."""
        try:
            with unobserved():
                self._recorder.settle()
                if bad_write := self._bad_writes.read(error):
                    self.trace.bad_writes.append(bad_write)
        except Exception as internal_error:
            self._recorder.fail(internal_error)

    def stop(self, error: BaseException | None, where: FrameType | dict[str, Any]) -> Trace:
        """`where` is the frame or namespace whose variables name what is left."""
        try:
            try:
                self._switch_off()
            except BaseException:
                self._switch_off()
                raise
        except Exception as internal_error:
            self._recorder.fail(internal_error)
        self._recorder.observe(self._conclude, error, where)
        if keep_going := self._parts.keep_going:
            self._recorder.peek(keep_going.graphs.drop_all)
        self._recorder.is_working = False
        self._recorder.set_guests(())
        if self._outer and (enclosing := _tracers.get(self._outer)):
            self._outer.recorder.peek(enclosing._take_in, self)
        return self.trace

    def _switch_on(self) -> None:
        with _lock:
            _tracers[self._mode] = self
            if len(_tracers) == 1:
                _undo_patches.enter_context(KERNELS.paused())
                for patch in intercept.patches():
                    _undo_patches.enter_context(patch)
        if self._outer:  # one mode records for both checks
            outer = self._outer.recorder
            outer.observe(outer.pause)
            remove_mode(self._outer)
        RUNNING.mode = self._mode
        for patch in intercept.thread_patches():
            self._undo.enter_context(patch)
        push_mode(self._mode)

    def _switch_off(self) -> None:
        """Undo `_switch_on`. It is safe to call this again after an interrupt."""
        remove_mode(self._mode)
        self._undo.close()
        self._recorder.pause()
        if RUNNING.mode is self._mode:
            RUNNING.mode = self._outer
            if self._outer:
                push_mode(self._outer)
        with _lock:
            _tracers.pop(self._mode, None)
            if not _tracers:
                _undo_patches.close()

    def _conclude(self, error: BaseException | None, where: FrameType | dict[str, Any]) -> None:
        trace, writes = self.trace, self._writes
        positions = [(where if isinstance(where, FrameType) else _frame_in(where), 0)]
        if error is not None:
            trace.is_cut_short = not isinstance(error, SystemExit)
            self.note_error(error)
        if trace.operations:
            trace.scope = self._scopes.everything(positions)
        trace.accumulated = {memory.serial for memory in writes.accumulated}
        trace.stepped = {memory.serial for memory in writes.stepped}
        trace.error = message_of(error)
        self._note_unseen_failure(trace.error)
        self._note_doomed_slots(positions)
        if writes.latest is not None and not trace.backward_passes:
            tensors = self._scopes.tensors(positions)
            note_unchecked_saves(tensors, trace, self._ledger, self._began)
        if isinstance(error, Exception):
            abandon(self._ledger, self._began)

    def _note_unseen_failure(self, message: str) -> None:
        """Record an error that came from a backward pass which we did not see."""
        trace = self.trace
        is_explained = any(
            each.raised == "modified" and not each.is_passed for each in trace.failures
        )
        is_explained |= any(bad_write.message == message for bad_write in trace.bad_writes)
        if MODIFIED in message and not is_explained:
            trace.failures.append(BackwardFailure(None, "modified", trace.scope, message=message))

    def _note_doomed_slots(self, positions: list[FramePosition]) -> None:
        """Record the failure that a later backward pass would meet, unless one has raised."""
        trace = self.trace
        has_raised = any(failure.raised and not failure.is_passed for failure in trace.failures)
        if has_raised or not self._doomed_slots():
            return
        gc.collect()  # a graph that only a reference cycle holds is not one to warn about
        if doomed := self._doomed_slots():
            failure = BackwardFailure(None, None, trace.scope)
            failure.surroundings = copy_surroundings(positions, self._ledger)
            for slot in doomed:
                failures.add_slot(failure, slot)
            trace.failures.append(failure)

    def _doomed_slots(self) -> list[Slot]:
        """Return the slots that this check made stale, and that no backward has run after."""
        ledger = self._ledger
        return [
            slot
            for memory in list(ledger.memories.values())
            if memory.slots and memory.last_write and memory.last_write.time > self._began
            for slot in memory.live_slots()
            if slot.is_stale and slot.time > ledger.last_backward_time and not slot.is_abandoned
        ]

    def _take_in(self, nested: Tracer) -> None:
        """Add what a tracer saw that ran inside this one."""
        self._writes.accumulated |= nested._writes.accumulated
        self._writes.stepped |= nested._writes.stepped
        inner, outer = nested.trace, self.trace
        outer.sites += inner.sites
        outer.backwards += inner.backwards[: LISTED - len(outer.backwards)]
        outer.failures += [failure for failure in inner.failures if failure.backward]
        outer.operations += inner.operations
        outer.backward_passes += inner.backward_passes
        outer.bad_writes += [bad_write for bad_write in inner.bad_writes if not bad_write.message]
        outer.changed_under_hooks |= inner.changed_under_hooks
        outer.last_backward_time = max(outer.last_backward_time, inner.last_backward_time)
        outer.has_unread_saves |= inner.has_unread_saves
        outer.unseen |= inner.unseen
        outer.lending = outer.lending or inner.lending
        outer.internal_error = outer.internal_error or inner.internal_error


def _frame_in(namespace: dict[str, Any]) -> FrameType:
    frame: FrameType = eval("here()", namespace, {"here": sys._getframe})
    return frame


def _forget_in_child() -> None:
    """A forked DataLoader worker would keep the mode for as long as it lives."""
    global _lock
    _lock = threading.Lock()
    if RUNNING.mode:
        RUNNING.mode.recorder.pause()
        remove_mode(RUNNING.mode)
        RUNNING.mode = None
    RUNNING.guests = ()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
