"""`--fix`: applies the recommended fix, runs again, and goes on until nothing is left to apply."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from inplace_magic.cli import disk, output
from inplace_magic.cli.checked_run import Ending, Result
from inplace_magic.cli.options import Options
from inplace_magic.cli.rerun import verify
from inplace_magic.cli.rerun.children import Children
from inplace_magic.cli.rerun.jobs import FURTHER_STEPS, FurtherRun
from inplace_magic.cli.terminal import say, write
from inplace_magic.diagnose.places import counted, listed, listed_code
from inplace_magic.recommend import recommend
from inplace_magic.render.unified_diff import unified_diff
from inplace_magic.report import EditedSource
from inplace_magic.rewrite.candidate import AS_WRITTEN, Rewrite
from inplace_magic.verify.search import new_lines, persists

MOST_FIXES = 20
MOST_ATTEMPTS = 3  # for one report
_NOT_REACHED = "the new run did not get as far as the fault"


@dataclass(frozen=True)
class _Applied:
    rewrite: Rewrite
    edits: list[disk.FileEdit]
    before: Result


class Fixer:
    def __init__(self, real: Result, began: int, options: Options, children: Children) -> None:
        """`began` is when the real run did, in nanoseconds."""
        self.result = real  # of the files as they now are
        self._touched = real.touched
        self._began = began
        self._options = options
        self._children = children
        self._applied: list[_Applied] = []
        self._steps = 0  # that the latest further run was allowed

    @property
    def changes(self) -> Sequence[EditedSource]:
        rewrites = (applied.rewrite for applied in self._applied)
        return functools.reduce(Rewrite.then, rewrites, AS_WRITTEN).sources

    def run(self) -> None:
        try:
            while self._mend() and not self.result.report.ok:
                say("that fault is gone, and the script reaches another.\n")
        except disk.Refused as bad_write:
            say(f"stopped: {bad_write}.")
        try:
            while self._is_worse():
                self._back_out("it leads to a fault that could not be mended")
        except disk.Refused as bad_write:
            say(f"stopped: {bad_write}.")
        say(self._summary())

    def _mend(self) -> bool:
        rewrites = self._recommended()
        output.show(self.result, self._options)
        if not rewrites or len(self._applied) == MOST_FIXES:
            return False
        for attempt, rewrite in enumerate(rewrites):
            if reason := verify.obstacle(self.result, self._children):
                raise disk.Refused(reason)
            if attempt:
                say(f"trying instead: {'; '.join(part.summary for part in rewrite.parts)}.")
                write("".join(map(unified_diff, rewrite.sources)))
            if self._holds(rewrite):
                return True
        return False

    def _recommended(self) -> list[Rewrite]:
        result = self.result
        rewrites = result.plan.fixes[:MOST_ATTEMPTS] if result.report.fix else []
        if self._options.verify:
            verdict = verify.verify(result, self._touched, self._children)
            recommend(result.report, result.plan, verdict)
            rewrites = [verdict.fix.rewrite] if verdict.fix else []
        return [rewrite for rewrite in rewrites if not rewrite.is_choice]

    def _holds(self, rewrite: Rewrite) -> bool:
        before = self.result
        edits = disk.apply(rewrite.sources, self._options.folder, self._began)
        self._applied.append(_Applied(rewrite, edits, before))
        objection: str | None = "it could not be tried"
        is_untried = False
        try:
            steps = self._options.steps or _failing_pass(before) + FURTHER_STEPS
            say(f"edited {_names(rewrite.sources)}. Running again, with the output hidden.")
            began = time.time_ns()
            after, status = self._children.run(FurtherRun(self._touched, steps))
            if self._children.signal:
                objection = "the run was interrupted"
            elif after is None:
                objection = f"the script's process then ends early, with status {status}"
            else:
                objection = _objection(before, rewrite, after)
                is_untried = bool(objection) and _ends_before_fault(before, after)
                if is_untried and after.status:
                    objection = f"{_NOT_REACHED}: it ended with {after.cause}"
        finally:
            if objection:
                self._back_out(objection)
        if is_untried:
            self._require_repeatable(steps)
        if not objection:
            self.result, self._began, self._steps = after, began, steps
        return not objection

    def _require_repeatable(self, steps: int) -> None:
        """A fix is not to blame if a further run ends before the fault without it too."""
        again, _ = self._children.run(FurtherRun(self._touched, steps))
        if again is None or self._children.signal or not _ends_before_fault(self.result, again):
            return
        reason = "no fix can be tried, since a further run ends early without one too"
        left = [p for p in self._touched if os.path.exists(p) and "__pycache__" not in p]
        if left and again.ending is not Ending.GUARD:
            names = listed_code(sorted(os.path.relpath(p, self._options.folder) for p in left))
            reason += f". What the first run left may be stopping it: {names}"
        raise disk.Refused(reason)

    def _is_worse(self) -> bool:
        """Whether the faults that are left may be of our own making."""
        if not self._applied or self.result.report.ok:
            return False
        ran_before = any(not applied.before.status for applied in self._applied)
        ours = {
            (change.file, line)
            for change in self._applied[-1].rewrite.sources
            for line in new_lines(change)
        }
        writes = (place for finding in self.result.report.findings for place in finding.writes)
        is_blamed = any((place.file, place.code) in ours for place in writes)
        return is_blamed or (ran_before and bool(self.result.status))

    def _back_out(self, why: str) -> None:
        try:
            disk.back_out(self._applied[-1].edits)
        except disk.Refused as bad_write:
            raise disk.Refused(f"the fix should go, because {why}, but {bad_write}") from None
        self.result = self._applied.pop().before
        say(f"backed out the fix, because {why}.")

    def _summary(self) -> str:
        result, report = self.result, self.result.report
        if not self._applied:
            hint = " `--diff FILE` writes the fix as a patch." * bool(report.fix)
            return f"no file was changed.{hint * (not self._options.diff)}"
        done = f"applied {counted(len(self._applied), 'fix', 'fixes')} to {_names(self.changes)}."
        if not report.ok:
            return f"{done} Not every fault is mended: see above."
        extent = {
            Ending.STEPS: f"for {counted(self._steps, 'training step')}, where it was ended",
            Ending.GUARD: f"until it would have {result.cause}, where it was ended",
            Ending.ERROR: f"and ends as before, with {result.cause}",
        }.get(result.ending, "to its end")
        clean = f"The script now runs with no finding {extent}."
        return " ".join([done, clean, *report.blind_spots, "Run it again for its results."])


def _objection(before: Result, rewrite: Rewrite, after: Result) -> str | None:
    if persists(before.report.findings, rewrite.sources, after.report.findings):
        return "the fault is still there"
    if after.status and after.ending is not Ending.FAULT and after.cause != before.cause:
        return f"the script then fails with {after.cause}"
    if not after.report.complete:
        return "the check could not follow the new run"
    if after.report.findings:
        return None
    passes, needed = after.report.backward_passes, _failing_pass(before)
    if after.ending is Ending.GUARD and passes < needed:
        return f"the run could not try it: it would first have {after.cause}"
    if not after.report.operations or (needed and not passes):
        return _NOT_REACHED
    return None


def _ends_before_fault(before: Result, after: Result) -> bool:
    report = after.report
    # A refused write needs no backward pass, so there the operations tell how far a run came.
    if needed := _failing_pass(before):
        return not report.findings and report.backward_passes < needed
    return not report.findings and report.operations < before.report.operations


def _failing_pass(result: Result) -> int:
    return result.limits.failing_pass if result.limits else result.report.backward_passes


def _names(changes: Sequence[EditedSource]) -> str:
    return listed([change.file for change in changes])
