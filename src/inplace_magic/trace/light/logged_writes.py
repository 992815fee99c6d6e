"""Turns the light check's log into events, for a light check or for a later full one."""

from __future__ import annotations

from collections.abc import Sequence
from types import CodeType
from typing import Any

from inplace_magic.model.events import BackwardFailure
from inplace_magic.model.timeline import Name, Scope, TensorInfo, Visit, Write
from inplace_magic.torch_compat import nodes
from inplace_magic.trace.backward_calls import BackwardCall, Run
from inplace_magic.trace.light.log import LOG, Entry
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.stack import Stack


class LoggedWrites(Listener):
    """Tells a full check of the writes that only an earlier light check saw."""

    def __init__(self, recorder: Recorder, parts: Parts) -> None:
        self._recorder = recorder
        self._trace = parts.trace
        self._ledger = parts.ledger
        self._stack = parts.stack

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        known = len(self._trace.failures)
        try:
            return run()
        except RuntimeError:
            for failure in self._trace.failures[known:]:
                self._recorder.observe(self._add_writes, failure, call)
            raise

    def _add_writes(self, failure: BackwardFailure, call: BackwardCall) -> None:
        unexplained = {memory for memory, writes in failure.writes.items() if not writes}
        for node in call.graph().running if unexplained else ():
            for _, value, _, _ in nodes.stale_values(node):
                info = self._ledger.info(value)
                if info and info.memory in unexplained:
                    # The log has a clock of its own. The versions tell which writes are to blame.
                    entries = (e._replace(time=failure.began) for e in LOG.writes_to(value))
                    failure.writes[info.memory] = [as_write(e, info, self._stack) for e in entries]


def as_write(entry: Entry, tensor: TensorInfo, stack: Stack) -> Write:
    """The log has no layouts, so the write is given that of the tensor that it spoiled."""
    visit = visit_at(entry.path[::-1], entry.time, stack)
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


def visit_at(path: Sequence[tuple[CodeType, int]], time: int, stack: Stack) -> Visit:
    """`path` begins with the outermost frame. The passes of loops are not known."""
    visit = None
    for code, instruction in path:
        if stack.document(code):
            site = stack.site_at(code, instruction, visit.site if visit else None, 0)
            visit = Visit(site, visit, time, tuple(0 for _ in site.loops))
    return visit or stack.nowhere
