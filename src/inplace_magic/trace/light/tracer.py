"""Starts and stops the light check, and turns its log into events when PyTorch raises."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

from torch import Tensor

from inplace_magic.model.events import BackwardFailure, Stale, Trace
from inplace_magic.model.timeline import Scope, TensorInfo, Write
from inplace_magic.model.torch_errors import BASE_MODIFIED, FREED, MODIFIED
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.patching import Function
from inplace_magic.torch_compat.torch_api import (
    hide_from_compiler,
    is_out_of_date,
    message_of,
    require_support,
    unobserved,
)
from inplace_magic.trace.backward import LISTED
from inplace_magic.trace.backward_calls import BackwardCall, Run, wrapping_backward
from inplace_magic.trace.errors.bad_writes import BadWriteReader
from inplace_magic.trace.errors.targets import split_traceback
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.intercept import kernel_warnings
from inplace_magic.trace.ledger import Ledger
from inplace_magic.trace.light.kernels import KERNELS
from inplace_magic.trace.light.log import LOG
from inplace_magic.trace.light.logged_writes import as_write, visit_at
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import describe_internal_error

_lock = threading.RLock()
_tracers: list[LightTracer] = []
_undo_patches = ExitStack()


class LightTracer:
    """A light tracer is used like a `Tracer`, but has no mode and no recorder.

    It logs the writes of every thread. Its trace has only the events that an error led to.
    """

    def __init__(self, root: FrameType | None = None) -> None:
        require_support(light=True)
        parts = Parts(Ledger(), root)
        self.trace = parts.trace
        self.trace.is_light = True
        self._root = id(root)
        self._ledger = parts.ledger
        self._stack = parts.stack
        self._scopes = parts.scopes
        self._bad_writes = BadWriteReader(parts)
        self._undo = ExitStack()

    def start(self) -> None:
        try:
            with _lock:
                _tracers.append(self)
                if len(_tracers) == 1:
                    hide_from_compiler(LightTracer._guarded.__code__, callees_too=True)
                    for patch in (wrapping_backward(_around_backward), *kernel_warnings.patches()):
                        _undo_patches.enter_context(patch)
            self._undo.enter_context(KERNELS.telling(self._note_write))
        except Exception as internal_error:
            self._fail(internal_error)
            self._switch_off()
        except BaseException:
            self._switch_off()
            raise

    def note_error(self, error: BaseException) -> None:
        self._guarded(self._read_error, error)

    def stop(self, error: BaseException | None, where: FrameType | dict[str, Any]) -> Trace:
        """`where` goes unused: tensors are named when the error is raised."""
        try:
            self._switch_off()
        except BaseException:
            self._switch_off()
            raise
        if error is not None:
            self.note_error(error)
        return self.trace

    def _switch_off(self) -> None:
        """Undo `start`. It is safe to call this again after an interrupt."""
        self._undo.close()
        with _lock:
            if self in _tracers:
                _tracers.remove(self)
            if not _tracers:
                _undo_patches.close()

    def _fail(self, error: Exception) -> None:
        self.trace.internal_error = self.trace.internal_error or describe_internal_error(error)

    def _guarded(self, action: Function, *args: Any) -> None:
        try:
            with _lock, unobserved():
                action(*args)
        except Exception as internal_error:
            self._fail(internal_error)

    def _note_write(
        self, operation: str, targets: Sequence[Tensor], frame: FrameType | None
    ) -> None:
        self.trace.operations += 1
        try:
            LOG.add(operation, targets, frame, self._root, self._scopes)
        except Exception as internal_error:
            self._fail(internal_error)

    def _read_error(self, error: BaseException) -> None:
        trace, message = self.trace, message_of(error)
        if bad_write := self._bad_writes.read(error):
            trace.bad_writes.append(bad_write)
            if BASE_MODIFIED in bad_write.message and bad_write.target:
                bad_write.earlier_write = self._write_to_base(bad_write.target, error)
        if MODIFIED in message and not any(f.raised == "modified" for f in trace.failures):
            trace.failures.append(BackwardFailure(None, "modified", Scope(), message=message))

    def _write_to_base(self, target: TensorInfo, error: BaseException) -> Write | None:
        """Find the last write to the storage of a view that PyTorch refuses to use."""
        positions, _ = split_traceback(self._stack, error)
        views = filter(is_out_of_date, self._scopes.tensors(positions))
        view = next((view for view in views if view._cdata == target.identity), None)
        entries = [] if view is None else LOG.writes_to(view)
        return as_write(entries[-1], target, self._stack) if entries else None

    def _read_failure(self, message: str, call: BackwardCall, known_before: int) -> None:
        known = self.trace.failures
        if len(known) >= LISTED or any(inner.message == message for inner in known[known_before:]):
            return  # a reentrant pass inside this one may have raised it
        positions = self._stack.user_positions(call.frame)
        path = [(frame.f_code, instruction) for frame, instruction in positions]
        visit = visit_at(path, 0, self._stack)
        scope = self._scopes.everything(positions)
        failure = BackwardFailure(call.event(visit, 0), "freed", scope, message=message)
        if MODIFIED in message:
            failure.raised = "modified"
            self._add_stale(failure, call.graph())
        known.append(failure)

    def _add_stale(self, failure: BackwardFailure, graph: Graph) -> None:
        # The engine runs the newest node first, so this begins with the one that raised.
        for node in sorted(graph.running, key=lambda node: -node._sequence_nr()):
            for _, value, then, now in nodes.stale_values(node):
                info = self._ledger.info(value)
                if info is None:
                    continue
                node_name = type(node).__name__
                failure.stale.append(Stale(None, node_name, info.memory, info.layout, then, now))
                if info.memory not in failure.writes:
                    entries = LOG.writes_to(value)
                    failure.writes[info.memory] = [as_write(e, info, self._stack) for e in entries]


def _around_backward(call: BackwardCall, run: Run) -> Any:
    known_before = {tracer: len(tracer.trace.failures) for tracer in tuple(_tracers)}
    if not call.is_nested:
        for tracer in known_before:
            tracer.trace.backward_passes += 1
    try:
        return run()
    except RuntimeError as error:
        message = str(error)
        if MODIFIED in message or FREED in message:
            for tracer, count in known_before.items():
                tracer._guarded(tracer._read_failure, message, call, count)
        raise
