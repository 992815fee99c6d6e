"""Verifies a cell's rewrites in the kernel that ran it."""

from __future__ import annotations

import gc
import inspect
import itertools
import time
from collections.abc import Iterable, Set
from contextlib import AbstractContextManager, ExitStack
from types import CodeType
from typing import Any, Protocol

from inplace_magic.diagnose.summary import Diagnosis, diagnose
from inplace_magic.report import EditedSource
from inplace_magic.rewrite.planned import AS_WRITTEN, Plan, Rewrite
from inplace_magic.source.document import Document
from inplace_magic.source.registry import SOURCES
from inplace_magic.verify.ending import TrialEnded
from inplace_magic.verify.files.guard import guarding_files
from inplace_magic.verify.interrupts import Interrupts
from inplace_magic.verify.live_code import compile_document, swapped
from inplace_magic.verify.observed_run import TrialLimits, TrialRun
from inplace_magic.verify.outcome import CannotRun, Outcome
from inplace_magic.verify.reference import without_compiling
from inplace_magic.verify.search import Verdict, is_worth_searching, search, untried
from inplace_magic.verify.undo.undo import Undo, named
from inplace_magic.verify.verification import Blocked, NotRun

COLLECT_AFTER_SECONDS = 0.5  # a trial this long may have built a model that only cycles hold
_NUMBERS = itertools.count(1)


class Host(Protocol):
    """A host is what trials need from the notebook."""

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
    """Runs the cell once more from where it began, as written or with edits, and undoes that.

    Edited functions of other cells and files are swapped into the live objects meanwhile. A trial
    prints nothing, and is ended before it would harm a file.
    """

    def __init__(self, host: Host, cell: Document, undo: Undo, real: Diagnosis) -> None:
        self._host = host
        self._cell = cell
        self._undo = undo
        self._limits = TrialLimits.of(real)
        self._originals = {(each.name, each.text): each for each in (*real.documents(), cell)}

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
        """Raise unless the variables are as they were before the cell, and the user still waits."""
        if self._host.interrupts.has_come:
            raise KeyboardInterrupt
        if self._undo.failed:
            raise CannotRun(f"{named(self._undo.failed)} could not be put back")

    def _observe(self, rewrite: Rewrite, locked: Set[str], is_reference: bool) -> Outcome:
        edited = {self._original(source): self._edited(source) for source in rewrite.sources}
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

    def _original(self, source: EditedSource) -> Document:
        unseen = Document(source.file, source.before, is_cell=source.is_cell)
        return self._originals.get((source.file, source.before), unseen)

    def _edited(self, source: EditedSource) -> Document:
        make = self._host.as_cell if source.is_cell else Document
        return make(source.file, source.after)


def verify(diagnosis: Diagnosis, plan: Plan, host: Host, cell: Document, undo: Undo) -> Verdict:
    """Search the plan with trials of the cell. The namespace ends as the real run left it."""
    if not is_worth_searching(plan):
        return untried(plan, NotRun())
    if compile_document(cell, "<cell>").co_flags & inspect.CO_COROUTINE:
        return untried(
            plan, Blocked("a cell with a top-level `await` cannot be run again from here")
        )
    if reason := undo.obstacle(diagnosis.names.trace):
        return untried(plan, Blocked(reason))
    trials = Trials(host, cell, undo, diagnosis)
    try:
        with undo.setting_aside():
            return search(plan, trials.run, trials.reference, host.show_progress)
    except CannotRun as obstacle:
        return untried(plan, Blocked(str(obstacle)))
    except KeyboardInterrupt:
        host.interrupts.has_come = True
        return untried(plan, Blocked("it was interrupted"))
