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
from inplace_magic.model.torch_errors import MODIFIED
from inplace_magic.torch_compat.torch_api import (
    message_of,
    push_mode,
    remove_mode,
    require_support,
    unobserved,
)
from inplace_magic.trace import intercept
from inplace_magic.trace.backward import LISTED
from inplace_magic.trace.earlier_graphs import abandon, note_unchecked_saves
from inplace_magic.trace.errors import failures
from inplace_magic.trace.errors.bad_writes import read_bad_write
from inplace_magic.trace.ledger import SHARED_LEDGER, Ledger, Slot
from inplace_magic.trace.mode import TracingMode
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import RUNNING, observe
from inplace_magic.trace.stack import FramePosition
from inplace_magic.trace.surroundings import copy_surroundings

_lock = threading.Lock()
_tracers: set[Tracer] = set()
_undo_patches = ExitStack()


class Tracer:
    def __init__(
        self,
        root: FrameType | None = None,
        ledger: Ledger = SHARED_LEDGER,
    ) -> None:
        """Frames above `root` are not looked at."""
        require_support()
        self._recorder = Recorder(ledger, root, intercept.PARTS)
        self._mode = TracingMode(self._recorder)
        self._outer: TracingMode | None = None
        self._undo = ExitStack()

    @property
    def trace(self) -> Trace:
        """What has been seen so far."""
        return self._recorder.trace

    def start(self) -> None:
        self._outer = RUNNING.mode
        self._mode.witnesses = RUNNING.witnesses
        try:
            with _lock:
                _tracers.add(self)
                if len(_tracers) == 1:
                    for patch in intercept.patches():
                        _undo_patches.enter_context(patch)
            if self._outer:  # one mode records for both checks
                observe(self._outer, self._outer.recorder.settle)
                self._outer.recorder.pause()
                remove_mode(self._outer)
            RUNNING.mode = self._mode
            for patch in intercept.thread_patches():
                self._undo.enter_context(patch)
            push_mode(self._mode)
        except Exception as internal_error:
            self._recorder.fail(internal_error)
            self._switch_off()
        except BaseException:
            self._switch_off()
            raise

    def note_error(self, error: BaseException) -> None:
        recorder = self._recorder
        try:
            with unobserved():
                recorder.settle()
                if bad_write := read_bad_write(recorder, error):
                    recorder.trace.bad_writes.append(bad_write)
        except Exception as internal_error:
            recorder.fail(internal_error)

    def stop(self, error: BaseException | None, where: FrameType | dict[str, Any]) -> Trace:
        """`where` is the frame or namespace whose variables name what is left."""
        recorder = self._recorder
        try:
            try:
                self._switch_off()
            except BaseException:
                self._switch_off()
                raise
            with unobserved():
                self._conclude(
                    error, [(where if isinstance(where, FrameType) else _frame_in(where), 0)]
                )
        except Exception as internal_error:
            recorder.fail(internal_error)
        recorder.is_working = False
        self._mode.witnesses = ()
        if self._outer:
            observe(self._outer, _share, recorder, self._outer.recorder)
        return recorder.trace

    def _switch_off(self) -> None:
        """Safe to call again after an interrupt."""
        remove_mode(self._mode)
        self._undo.close()
        self._recorder.pause()
        if RUNNING.mode is self._mode:
            RUNNING.mode = self._outer
            if self._outer:
                push_mode(self._outer)
        with _lock:
            _tracers.discard(self)
            if not _tracers:
                _undo_patches.close()

    def _conclude(self, error: BaseException | None, steps: list[FramePosition]) -> None:
        recorder = self._recorder
        trace = recorder.trace
        if not recorder.is_working:
            return
        recorder.settle()
        if error is not None:
            trace.is_cut_short = not isinstance(error, SystemExit)
            self.note_error(error)
        if trace.operations:
            trace.scope = recorder.scopes.everything(steps)
        trace.accumulated = {memory.serial for memory in recorder.accumulated}
        trace.stepped = {memory.serial for memory in recorder.writes.stepped}
        message = trace.error = message_of(error)
        is_explained = any(failure.raised == "modified" for failure in trace.failures)
        is_explained |= any(bad_write.message == message for bad_write in trace.bad_writes)
        if MODIFIED in message and not is_explained:  # by a pass that we did not see
            trace.failures.append(BackwardFailure(None, "modified", trace.scope, message=message))
        if not any(failure.raised for failure in trace.failures) and self._doomed_slots():
            gc.collect()  # a graph that only a reference cycle holds is not one to warn about
            if doomed := self._doomed_slots():
                failure = BackwardFailure(None, None, trace.scope)
                failure.surroundings = copy_surroundings(steps, recorder.ledger)
                for slot in doomed:
                    failures.add_slot(failure, slot)
                trace.failures.append(failure)
        note_unchecked_saves(recorder, steps)
        if isinstance(error, Exception):
            abandon(recorder)

    def _doomed_slots(self) -> list[Slot]:
        """Slots that this check made stale, in live graphs that no backward has run after."""
        ledger, began = self._recorder.ledger, self._recorder.began
        return [
            slot
            for memory in list(ledger.memories.values())
            if memory.slots and memory.last_write and memory.last_write.time > began
            for slot in memory.live_slots()
            if slot.is_stale and slot.time > ledger.last_backward_time and not slot.is_abandoned
        ]


def _frame_in(namespace: dict[str, Any]) -> FrameType:
    frame: FrameType = eval("here()", namespace, {"here": sys._getframe})
    return frame


def _share(nested: Recorder, enclosing: Recorder) -> None:
    enclosing.accumulated |= nested.accumulated
    enclosing.writes.stepped |= nested.writes.stepped
    inner, outer = nested.trace, enclosing.trace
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
    outer.internal_error = outer.internal_error or inner.internal_error


def _forget_in_child() -> None:
    """A forked DataLoader worker would keep the mode for as long as it lives."""
    global _lock
    _lock = threading.Lock()
    if RUNNING.mode:
        RUNNING.mode.recorder.pause()
        remove_mode(RUNNING.mode)
        RUNNING.mode = None
    RUNNING.witnesses = ()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
