"""Starts and stops the light check, and turns its log into events when PyTorch raises."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from inplace_magic.model.events import (
    Backward,
    BackwardFailure,
    Name,
    Scope,
    Stale,
    TensorInfo,
    Trace,
    Visit,
    Write,
)
from inplace_magic.model.torch_errors import BASE_MODIFIED, FREED, MODIFIED
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.patching import Function, wrapped
from inplace_magic.torch_compat.torch_api import (
    C,
    hide_from_compiler,
    is_out_of_date,
    message_of,
    require_support,
    unobserved,
)
from inplace_magic.trace.backward import LISTED
from inplace_magic.trace.errors.bad_writes import read_bad_write
from inplace_magic.trace.errors.targets import split_traceback
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.intercept import kernel_warnings
from inplace_magic.trace.ledger import Ledger
from inplace_magic.trace.light.kernels import KERNELS
from inplace_magic.trace.light.log import LOG, Entry
from inplace_magic.trace.recorder import Recorder

_lock = threading.RLock()
_tracers: list[LightTracer] = []
_undo_patches = ExitStack()


class LightTracer:
    """Used like `Tracer`. It hears every thread, and its trace has only what an error led to."""

    def __init__(self, root: FrameType | None = None) -> None:
        require_support(light=True)
        self._root = id(root)
        self._recorder = Recorder(Ledger(), root, ())  # for its sites and names; it gets no call
        self._undo = ExitStack()
        self.trace: Trace = self._recorder.trace
        self.trace.is_light = True

    def start(self) -> None:
        try:
            with _lock:
                _tracers.append(self)
                if len(_tracers) == 1:
                    around = wrapped(torch.autograd, "_engine_run_backward", _around_backward)
                    for patch in (around, *kernel_warnings.patches()):
                        _undo_patches.enter_context(patch)
            self._undo.enter_context(KERNELS.telling(self._note_write))
        except Exception as internal_error:
            self._recorder.fail(internal_error)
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
        """Safe to call again after an interrupt."""
        self._undo.close()
        with _lock:
            if self in _tracers:
                _tracers.remove(self)
            if not _tracers:
                _undo_patches.close()

    def _guarded(self, step: Function, *args: Any) -> None:
        try:
            with _lock, unobserved():
                step(*args)
        except Exception as internal_error:
            self._recorder.fail(internal_error)

    def _note_write(
        self, operation: str, targets: Sequence[Tensor], frame: FrameType | None
    ) -> None:
        self.trace.operations += 1
        try:
            LOG.add(operation, targets, frame, self._root, self._recorder.scopes)
        except Exception as internal_error:
            self._recorder.fail(internal_error)

    def _read_error(self, error: BaseException) -> None:
        recorder, trace = self._recorder, self.trace
        if bad_write := read_bad_write(recorder, error):
            trace.bad_writes.append(bad_write)
            if BASE_MODIFIED in bad_write.message and bad_write.target:
                steps, _ = split_traceback(recorder, error)
                views = filter(is_out_of_date, recorder.scopes.tensors(steps))
                view = next((v for v in views if v._cdata == bad_write.target.identity), None)
                for entry in LOG.writes_to(view)[-1:] if view is not None else ():
                    bad_write.earlier_write = self._write(entry, bad_write.target)
        message = message_of(error)
        if MODIFIED in message and not any(f.raised == "modified" for f in trace.failures):
            trace.failures.append(BackwardFailure(None, "modified", Scope(), message=message))

    def _read_failure(
        self, message: str, frame: FrameType, began: int, args: tuple[Any, ...], accumulates: bool
    ) -> None:
        recorder, known = self._recorder, self.trace.failures
        if len(known) >= LISTED or any(inner.message == message for inner in known[began:]):
            return  # a reentrant pass inside this one may have raised it
        outputs, _, retains, creates_graph, inputs, *_ = args
        steps = recorder.stack.user_steps(frame)
        visit = self._visit([(step.f_code, instruction) for step, instruction in steps], 0)
        backward = Backward(visit, 0, retains, bool(inputs), accumulates, creates_graph)
        scope = recorder.scopes.everything(steps)
        failure = BackwardFailure(backward, "freed", scope, message=message)
        if MODIFIED in message:
            failure.raised = "modified"
            self._add_stale(failure, Graph(outputs, inputs, accumulates))
        known.append(failure)

    def _add_stale(self, failure: BackwardFailure, graph: Graph) -> None:
        # The engine runs the newest node first, so this begins with the one that raised.
        for node in sorted(graph.running, key=lambda node: -node._sequence_nr()):
            for _, value, then, now in nodes.stale_values(node):
                info = self._recorder.ledger.info(value)
                if info is None:
                    continue
                kind = type(node).__name__
                failure.stale.append(Stale(None, kind, info.memory, info.layout, then, now))
                if info.memory not in failure.writes:
                    entries = LOG.writes_to(value)
                    failure.writes[info.memory] = [self._write(entry, info) for entry in entries]

    def _write(self, entry: Entry, tensor: TensorInfo) -> Write:
        """The log has no layouts, so the write is given that of the tensor that it spoiled."""
        visit = self._visit(entry.path[::-1], entry.time)
        write = Write(
            visit,
            entry.time,
            entry.operation,
            tensor.memory,
            tensor.layout,
            tensor.identity,
            entry.version,
            "counted",
            library=entry.library,
        )
        if entry.variable:
            name = Name(entry.variable, entry.variable, visit.site.level, False, 0)
            write.scope = Scope([(name, tensor)])
        return write

    def _visit(self, path: Sequence[tuple[Any, int]], time: int) -> Visit:
        """`path` begins with the outermost frame. The passes of loops are not known."""
        stack, visit = self._recorder.stack, None
        for code, instruction in path:
            if stack.document(code):
                site = stack.site_at(code, instruction, visit.site if visit else None, 0)
                visit = Visit(site, visit, time, (0,) * len(site.loops))
        return visit or stack.nowhere


def _around_backward(original: Function) -> Function:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        known = {tracer: len(tracer.trace.failures) for tracer in tuple(_tracers)}
        for tracer in known if C._current_graph_task_id() == -1 else ():
            tracer.trace.backward_passes += 1
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            message, frame = str(error), sys._getframe(1)
            for tracer, began in known.items() if MODIFIED in message or FREED in message else ():
                accumulates = kwargs["accumulate_grad"]
                tracer._guarded(tracer._read_failure, message, frame, began, args, accumulates)
            raise

    hide_from_compiler(LightTracer._guarded.__code__, callees_too=True)
    return run_backward
