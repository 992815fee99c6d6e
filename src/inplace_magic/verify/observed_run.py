"""One observed run of the user's code for a trial, in whichever process it takes place."""

from __future__ import annotations

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Set
from contextlib import nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from inplace_magic.diagnose.flow import flow_rows
from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.diagnose.summary import Diagnosis
from inplace_magic.model.events import Trace
from inplace_magic.model.torch_errors import MODIFIED_IN_COMPILED
from inplace_magic.rewrite.plan import make_plan
from inplace_magic.source.registry import SOURCES
from inplace_magic.trace.ledger import Ledger
from inplace_magic.trace.running import listening
from inplace_magic.trace.tracer import Tracer
from inplace_magic.verify.ending import TrialEnded
from inplace_magic.verify.outcome import CannotRun, Outcome
from inplace_magic.verify.recording import Recording, Unchanged
from inplace_magic.verify.reference import AfterEachBackward, copying_saved_tensors

EXTRA_PASSES = 16  # that a trial runs each backward line for, beyond the fault


@dataclass(frozen=True)
class TrialLimits:
    """What trials need to know of the real run."""

    failing_pass: int
    failing_iteration: int  # no backward line had run more often by then
    has_reference: bool
    without_checkpoints: bool  # in the reference, because a recomputation would repeat the fault
    has_compiled_code: bool

    @classmethod
    def of(cls, real: Diagnosis) -> TrialLimits:
        trace = real.names.trace
        failing = [failure.backward.number for failure in trace.failures if failure.backward]
        overwrites = [fault for _, fault in real.findings if isinstance(fault, Overwrite)]
        keepers = {save.keeper for overwrite in overwrites for save in overwrite.saves}
        failing_pass = max(failing, default=trace.backward_passes)
        backwards = [*trace.backwards, *(failure.backward for failure in trace.failures)]
        runs = max((each.visit.site.count for each in backwards if each), default=0)
        return cls(
            failing_pass=failing_pass,
            failing_iteration=min(runs, failing_pass),
            has_reference=all(
                isinstance(fault, Overwrite) or finding.kind == "saved-modified"
                for finding, fault in real.findings
            ),
            without_checkpoints="checkpoint" in keepers,
            has_compiled_code="compiled" in trace.unseen
            or any(each.restriction is MODIFIED_IN_COMPILED for each in trace.bad_writes),
        )


class TrialRun:
    """A trial run executes the code under a tracer of its own, and records each backward pass.

    It goes on past faults where it can, and ends the code a few iterations after the one that
    failed. Call `execute` and then `outcome`.
    """

    def __init__(
        self, namespace: dict[str, Any], limits: TrialLimits, added_passes: Set[str]
    ) -> None:
        self._namespace = namespace
        self._limits = limits
        self._added_passes = added_passes
        self._recording = Recording()
        self._callers: Counter[object] = Counter()
        self._error: str | None = None
        self._ending: str | None = None  # what it would have done next, if it was cut short
        self._failing_code: str | None = None

    def execute(self, code: Callable[[], object], *, is_reference: bool = False) -> Trace:
        copying = copying_saved_tensors(without_checkpoints=self._limits.without_checkpoints)
        with (
            listening(AfterEachBackward(self._after_backward)),
            register_optimizer_step_pre_hook(self._recording.note_step),
        ):
            tracer, error = Tracer(ledger=Ledger(), keep_going=not is_reference), None
            tracer.start()
            try:
                with copying if is_reference else nullcontext():
                    code()
            except (Exception, SystemExit, TrialEnded) as raised:
                error = raised
            finally:
                trace = tracer.stop(error, self._namespace)
        if isinstance(error, TrialEnded):
            self._ending = str(error)
        elif error is not None:
            frames = reversed(list(traceback.walk_tb(error.__traceback__)))
            self._error, self._failing_code = first_line(error), _innermost_code(frames)
            del frames
        del error  # its frames hold this one, and the trial's models and workers
        return trace

    def outcome(
        self,
        diagnosis: Diagnosis,
        existed: Callable[[Tensor], bool],
        variables: dict[str, Any] | None = None,
        unchanged: Unchanged = lambda _: None,
    ) -> Outcome:
        """Sum up the run. If `variables` are given, the rest of the namespace is not compared."""
        passes = self._callers.total()
        if self._ending and passes < self._limits.failing_pass:
            raise CannotRun(f"a trial would have {self._ending}")
        variables = self._namespace if variables is None else variables
        results = self._recording.finish(variables, existed, unchanged)
        outcome = Outcome(make_plan(diagnosis), results)
        outcome.flow = flow_rows(diagnosis.names)
        outcome.stopped_after = passes if self._ending else None
        outcome.error, outcome.failing_code = self._error, self._failing_code
        return outcome

    def _after_backward(
        self, roots: list[Tensor], leaves: list[Tensor], returned: list[Tensor]
    ) -> None:
        frames = list(traceback.walk_stack(sys._getframe()))
        code = _innermost_code(frames) or ""
        self._recording.note_backward(code, roots, leaves, returned)
        if code not in self._added_passes:
            files = ((frame.f_code.co_filename, line) for frame, line in frames)
            caller = tuple((file, line) for file, line in files if SOURCES.document(file))
            self._callers[caller] += 1
            # This stops where an iteration's first backward ends: a fix may reorder the rest.
            is_beyond = self._callers[caller] > self._limits.failing_iteration + EXTRA_PASSES
            if is_beyond and self._callers.total() > self._limits.failing_pass + EXTRA_PASSES:
                raise TrialEnded("run on")


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _innermost_code(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """Return the text of the user's innermost line. `frames` are listed innermost first."""
    for frame, line in frames:
        if document := SOURCES.document(frame.f_code.co_filename):
            statement = document.statement_on(line)
            typed_line = document.typed_line(statement.lineno if statement else line)
            return document.line_text(typed_line).strip()
    return None
