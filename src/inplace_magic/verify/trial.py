"""Runs the cell once more from the snapshot, as written or with edits."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import FrameType
from typing import Any, Protocol

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from inplace_magic.diagnose.faults import Fault
from inplace_magic.diagnose.summary import Diagnosis, diagnose
from inplace_magic.report import Change
from inplace_magic.rewrite.candidate import AS_WRITTEN, Rewrite
from inplace_magic.rewrite.plan import make_plan
from inplace_magic.source.document import Document
from inplace_magic.source.registry import SOURCES
from inplace_magic.trace.ledger import Ledger
from inplace_magic.trace.tracer import Tracer
from inplace_magic.trace.trials import after_each_backward, copying_saved_tensors
from inplace_magic.verify.live_code import compile_document, swapped
from inplace_magic.verify.outcome import CannotRun, Outcome
from inplace_magic.verify.recording import Recording
from inplace_magic.verify.snapshot import Snapshot

EXTRA_PASSES = 16  # backward passes that a trial runs beyond the one that failed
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


class Trials:
    def __init__(self, host: Host, cell: Document, snapshot: Snapshot, real: Diagnosis) -> None:
        self._host = host
        self._cell = cell
        self._snapshot = snapshot
        self._real = real
        trace = real.names.trace
        failing = [failure.backward.number for failure in trace.failures if failure.backward]
        self._passes = max(failing, default=trace.backward_passes) + EXTRA_PASSES
        self._originals = {(d.name, d.text): d for d in (*real.documents(), cell)}

    def reference(self) -> Outcome | None:
        causes = [cause for _, cause in self._real.findings]
        faults = [cause for cause in causes if isinstance(cause, Fault)]
        if len(faults) < len(causes):
            return None
        self._host.show_progress("computing the reference gradients")
        rereads = any(save.keeper == "checkpoint" for fault in faults for save in fault.saves)
        return self.run(AS_WRITTEN, lambda: copying_saved_tensors(without_checkpoints=rereads))

    def run(
        self,
        rewrite: Rewrite,
        surrounding: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Outcome:
        edited = {self._original(change): self._edited(change) for change in rewrite.changes}
        self._snapshot.restore()
        recording = Recording()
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
            stack.enter_context(after_each_backward(self._counting(recording, rewrite)))
            stack.enter_context(register_optimizer_step_pre_hook(recording.note_step))
            tracer = Tracer(ledger=Ledger())
            tracer.start()
            try:
                with surrounding():
                    exec(codes[self._cell], self._host.namespace)
            except (Exception, SystemExit, _FarEnough) as raised:
                error = raised
            finally:
                trace = tracer.stop(error, self._host.namespace)
            frames = list(traceback.walk_tb(error.__traceback__)) if error else []
            failing_code = _innermost_code(reversed(frames))

        def history() -> Iterable[Document]:
            return (edited.get(document, document) for document in SOURCES.history())

        diagnosis = diagnose(trace, self._cell.name, history)
        if diagnosis.findings and any(site.document in edited for site in trace.sites):
            raise CannotRun("the cell loads the edited file anew, from disk")
        results = recording.finish(self._host.namespace, self._snapshot.holds)
        outcome = Outcome([found for found, _ in diagnosis.findings], make_plan(diagnosis), results)
        if isinstance(error, _FarEnough):
            outcome.stopped_after = error.args[0]
        elif error:
            outcome.error = f"{type(error).__name__}: {error}".partition("\n")[0]
            outcome.failing_code = failing_code
        return outcome

    def _original(self, change: Change) -> Document:
        unseen = Document(change.file, change.before, is_cell=change.is_cell)
        return self._originals.get((change.file, change.before), unseen)

    def _edited(self, change: Change) -> Document:
        make = self._host.as_cell if change.is_cell else Document
        return make(change.file, change.after)

    def _counting(self, recording: Recording, rewrite: Rewrite) -> Callable[..., None]:
        callers: Counter[object] = Counter()

        def after(roots: list[Tensor], leaves: list[Tensor], returned: list[Tensor]) -> None:
            frames = list(traceback.walk_stack(sys._getframe()))
            code = _innermost_code(frames) or ""
            recording.note_backward(code, roots, leaves, returned)
            if code not in rewrite.added_passes:
                caller = tuple((frame.f_code.co_filename, frame.f_lasti) for frame, _ in frames)
                callers[caller] += 1
                # This stops where an iteration's first backward ends: a fix may reorder the rest.
                if callers[caller] > self._passes:
                    raise _FarEnough(callers.total())

        return after


def _innermost_code(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The text of the user's line. `frames` are listed innermost first."""
    for frame, line in frames:
        if document := SOURCES.document(frame.f_code.co_filename):
            statement = document.statement_on(line)
            return document.line_text(
                document.typed_line(statement.lineno if statement else line)
            ).strip()
    return None
