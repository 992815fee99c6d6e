"""Runs the cell once more from the snapshot, as written or with edits."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from inplace_magic.diagnose.summary import Diagnosis, diagnose
from inplace_magic.source.document import Document
from inplace_magic.source.registry import SOURCES
from inplace_magic.trace.ledger import Ledger
from inplace_magic.trace.tracer import Tracer
from inplace_magic.trace.trials import after_each_backward
from inplace_magic.verify.live_code import compile_document, swapped
from inplace_magic.verify.results import Results
from inplace_magic.verify.snapshot import Snapshot

_NUMBERS = itertools.count(1)


class Host(Protocol):
    """What the notebook provides."""

    @property
    def namespace(self) -> dict[str, Any]: ...

    def as_cell(self, name: str, text: str) -> Document: ...

    def muted(self) -> AbstractContextManager[object]: ...

    def show_progress(self, words: str) -> None: ...


class _FarEnough(BaseException):
    """Not an Exception, so that the user's own handlers let it through."""


@dataclass
class Outcome:
    error: BaseException | None
    diagnosis: Diagnosis
    results: Results
    stopped_after: int | None  # backward passes


class Trials:
    def __init__(self, host: Host, cell: Document, snapshot: Snapshot, passes: int) -> None:
        self._host = host
        self._cell = cell
        self._snapshot = snapshot
        self._passes = passes

    def run(
        self,
        edited: Mapping[Document, Document],
        surrounding: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Outcome:
        """`edited` maps each original document to its rewritten form."""
        self._snapshot.restore()
        results = Results()
        error: BaseException | None = None
        with ExitStack() as stack:
            stack.callback(SOURCES.stand_ins.clear)
            codes = {}
            for original, document in {self._cell: self._cell, **edited}.items():
                filename = f"<trial {next(_NUMBERS)}>"
                SOURCES.stand_ins[filename] = document
                codes[original] = compile_document(document, filename)
                if original is not self._cell:
                    stack.enter_context(swapped(original, codes[original]))
            stack.enter_context(self._host.muted())
            stack.enter_context(after_each_backward(self._counting(results)))
            tracer = Tracer(ledger=Ledger())
            tracer.start()
            try:
                with surrounding():
                    exec(codes[self._cell], self._host.namespace)
            except (Exception, SystemExit, _FarEnough) as raised:
                error = raised
            finally:
                trace = tracer.stop(error, self._host.namespace)
        results.collect(self._host.namespace, self._snapshot.holds)
        diagnosis = diagnose(trace, self._cell.name, SOURCES.history)
        if isinstance(error, _FarEnough):
            return Outcome(None, diagnosis, results, error.args[0])
        return Outcome(error, diagnosis, results, None)

    def _counting(self, results: Results) -> Callable[..., None]:
        callers: list[object] = []

        def after(roots: list[Tensor], leaves: list[Tensor], returned: list[Tensor]) -> None:
            results.note_backward(roots, leaves, returned)
            callers.append(_call_stack())
            # Stop where an iteration's first backward ends: a fix may reorder what follows it.
            if len(callers) > self._passes and callers[-1] == callers[0]:
                raise _FarEnough(len(callers))

        return after


def _call_stack() -> list[tuple[str, int]]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [(frame.f_code.co_filename, frame.f_lasti) for frame in frames]
