"""Runs the cell once more from where it began, as written or with edits, and undoes that."""

from __future__ import annotations

import gc
import itertools
import time
from collections.abc import Iterable, Set
from contextlib import AbstractContextManager, ExitStack
from types import CodeType
from typing import Any, Protocol

from inplace_magic.diagnose.summary import Diagnosis, diagnose
from inplace_magic.report import EditedSource
from inplace_magic.rewrite.candidate import AS_WRITTEN, Rewrite
from inplace_magic.source.document import Document
from inplace_magic.source.registry import SOURCES
from inplace_magic.verify.ending import TrialEnded
from inplace_magic.verify.files.guard import guarding_files
from inplace_magic.verify.interrupts import Interrupts
from inplace_magic.verify.live_code import compile_document, swapped
from inplace_magic.verify.observed_run import TrialLimits, TrialRun
from inplace_magic.verify.outcome import CannotRun, Outcome
from inplace_magic.verify.reference import without_compiling
from inplace_magic.verify.undo.undo import Undo, named

COLLECT_AFTER_SECONDS = 0.5  # a trial this long may have built a model that only cycles hold
_NUMBERS = itertools.count(1)


class Host(Protocol):
    """What the notebook provides."""

    @property
    def namespace(self) -> dict[str, Any]: ...

    @property
    def touched_files(self) -> Set[str]: ...

    @property
    def interrupts(self) -> Interrupts: ...

    def as_cell(self, name: str, text: str) -> Document: ...

    def muted(self) -> AbstractContextManager[object]: ...

    def show_progress(self, words: str) -> None: ...


class Trials:
    def __init__(self, host: Host, cell: Document, undo: Undo, real: Diagnosis) -> None:
        self._host = host
        self._cell = cell
        self._undo = undo
        self._limits = TrialLimits.of(real)
        self._originals = {(d.name, d.text): d for d in (*real.documents(), cell)}

    def reference(self) -> Outcome | None:
        if not self._limits.has_reference:
            return None
        self._host.show_progress("computing the reference gradients")
        return self.run(AS_WRITTEN, is_reference=True)

    def run(self, rewrite: Rewrite, *, is_reference: bool = False) -> Outcome:
        self._require_start()
        host, began = self._host, time.perf_counter()
        # The guard ends last: undoing drops the trial's open files, which then write once more.
        with guarding_files(host.touched_files), host.muted():
            with self._undo.trial() as locked:
                outcome = self._observe(rewrite, locked, is_reference)
            if time.perf_counter() - began > COLLECT_AFTER_SECONDS:
                gc.collect()
        self._require_start()
        return outcome

    def _require_start(self) -> None:
        if self._host.interrupts.has_come:
            raise KeyboardInterrupt
        if self._undo.failed:
            raise CannotRun(f"{named(self._undo.failed)} could not be put back")

    def _observe(self, rewrite: Rewrite, locked: Set[str], is_reference: bool) -> Outcome:
        edited = {self._original(change): self._edited(change) for change in rewrite.sources}
        run = TrialRun(self._host.namespace, self._limits, rewrite.added_passes)
        with ExitStack() as stack:
            stack.callback(SOURCES.stand_ins.clear)
            codes = {}
            for original, document in {self._cell: self._cell, **edited}.items():
                filename = f"<trial {next(_NUMBERS)}>"
                SOURCES.stand_ins[filename] = document
                codes[original] = compile_document(document, filename)
                if original is not self._cell:
                    stack.enter_context(swapped(original, codes[original]))
            stack.enter_context(without_compiling())
            code = codes[self._cell]
            trace = run.execute(lambda: self._execute(code, locked), is_reference=is_reference)

        def history() -> Iterable[Document]:
            return (edited.get(document, document) for document in SOURCES.history())

        diagnosis = diagnose(trace, self._cell.name, history)
        if diagnosis.findings and any(site.document in edited for site in trace.sites):
            raise CannotRun("the cell loads the edited file anew, from disk")
        undo = self._undo
        return run.outcome(diagnosis, undo.existed, undo.variables(), undo.unchanged)

    def _execute(self, code: CodeType, locked: Set[str]) -> None:
        try:
            self._host.interrupts.allowing(lambda: exec(code, self._host.namespace))
        except ValueError as error:
            if locked and "read-only" in str(error):
                raise TrialEnded(f"written to {named(locked)}, too large to copy") from None
            raise

    def _original(self, change: EditedSource) -> Document:
        unseen = Document(change.file, change.before, is_cell=change.is_cell)
        return self._originals.get((change.file, change.before), unseen)

    def _edited(self, change: EditedSource) -> Document:
        make = self._host.as_cell if change.is_cell else Document
        return make(change.file, change.after)
