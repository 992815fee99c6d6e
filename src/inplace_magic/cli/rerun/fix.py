"""`--fix`: applies the recommended fix, runs again, and goes on until nothing is left to apply."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from inplace_magic.cli import output, taking
from inplace_magic.cli.checked_run import Ending, Result
from inplace_magic.cli.fault_watch import STEPS_AFTER_FAULT
from inplace_magic.cli.options import Options
from inplace_magic.cli.rerun import containment, verify
from inplace_magic.cli.rerun.children import Children
from inplace_magic.cli.rerun.jobs import FURTHER_STEPS, FurtherRun
from inplace_magic.cli.terminal import say, write
from inplace_magic.render.unified_diff import unified_diff
from inplace_magic.report import EditedSource, Report
from inplace_magic.rewrite import disk
from inplace_magic.rewrite.planned import AS_WRITTEN, Rewrite
from inplace_magic.rewrite.symptoms import new_lines, persisting
from inplace_magic.source.files import short_name
from inplace_magic.words import counted, listed, listed_code

MOST_FIXES = 20
MOST_ATTEMPTS = 4  # for one report
_NOT_REACHED = "the new run did not get as far as the fault"


@dataclass(frozen=True)
class _Applied:
    rewrite: Rewrite
    files: list[disk.EditedFile]
    before: Result


class Fixer:
    """A fixer edits the user's files, one fix at a time, and runs the script after each.

    A fix stays if the further run gets past its fault. Otherwise it is backed out, and the next one
    is tried. In the end, fixes are backed out too while the script is worse for them.
    """

    def __init__(self, real: Result, began: int, options: Options, children: Children) -> None:
        """`began` is when the real run started, in nanoseconds."""
        self.result = real  # of the files as they now are
        self.is_refused = False  # `--choose` named a choice that does not exist
        self._began = began
        self._options = options
        self._children = children
        self._applied: list[_Applied] = []
        self._steps = 0  # that the latest further run was allowed
        self._choice = options.choose  # until it has been taken

    @property
    def sources(self) -> Sequence[EditedSource]:
        """The files that the applied fixes have edited, from their first text to their latest."""
        rewrites = (applied.rewrite for applied in self._applied)
        return functools.reduce(Rewrite.then, rewrites, AS_WRITTEN).sources

    def run(self) -> None:
        try:
            self._mend_all()
        except disk.CannotApply as obstacle:
            say(f"stopped: {obstacle}.")
            self.is_refused = isinstance(obstacle, taking.NoSuchChoice)
        try:
            while self.is_refused and self._applied:
                self._back_out("the choice that was to go with it does not exist")
            while self._is_worse():
                self._back_out("it leads to a fault that could not be mended")
        except disk.CannotApply as obstacle:
            say(f"stopped: {obstacle}.")
        say(self._summary())

    def _mend_all(self) -> None:
        while self._mend() and not self.result.report.ok:
            say("that edit holds, and the script still has a fault.\n")
        if self._choice:
            raise taking.NoSuchChoice(self._choice, 0)

    def _mend(self) -> bool:
        """Show the latest report, and try its fixes until one holds. Tell whether one did."""
        if self._options.verify:
            self.result.builder.take_verdict(verify.verify(self.result, self._children))
        else:
            self._look_closer()
        output.show(self.result, self._options)
        rewrites = self._chosen() or self._recommended()
        if not rewrites or len(self._applied) == MOST_FIXES:
            return False
        for attempt, rewrite in enumerate(rewrites):
            if reason := verify.obstacle(self.result, self._children):
                raise disk.CannotApply(reason)
            if attempt:
                say(f"trying instead: {rewrite.summary}.")
                write("".join(map(unified_diff, rewrite.sources)))
            with containment.on_trial(rewrite.sources, self._options.folder):
                if self._holds(rewrite):
                    return True
        return False

    def _look_closer(self) -> None:
        """Run the same code again, out of sight, if that can show more than the latest run did."""
        result = self.result
        compiles = not verify.is_hidden_by_compiling(result)
        is_numbered = self._choice and result.report.alternatives and not self._options.goes_on
        may_show_more = result.could_go_on or not compiles
        if not may_show_more or is_numbered or verify.obstacle(result, self._children):
            return
        purpose = "to see past the fault" if compiles else "and without `torch.compile`"
        say(f"running again, with the output hidden, {purpose}.")
        steps = self._options.steps or result.steps_to_fault + STEPS_AFTER_FAULT
        closer, _ = self._children.run(FurtherRun(steps, compiles))
        if closer and closer.report.findings and not self._children.signal:
            self.result = closer

    def _chosen(self) -> list[Rewrite]:
        """Return the choice that was asked for, if this is the report that it refers to."""
        report, number = self.result.report, self._choice
        # The user has seen only the first report, and cannot mean an alternative to a later fix.
        if not (number and report.alternatives) or (report.fix and self._applied):
            return []
        say(f"taking choice {number}: {taking.choice(report, number).summary}.")
        self._choice = None
        return [self.result.builder.verdict.others[number - 1].rewrite]

    def _recommended(self) -> list[Rewrite]:
        builder = self.result.builder
        if self._options.verify and builder.verdict.fix:
            return [builder.verdict.fix.rewrite]
        return builder.plan.fixes[:MOST_ATTEMPTS] if builder.verdict.fix else []

    def _holds(self, rewrite: Rewrite) -> bool:
        """Apply `rewrite` and run again. Keep it and return True, or back it out."""
        before = self.result
        files = disk.apply(rewrite.sources, self._options.folder, self._began)
        self._applied.append(_Applied(rewrite, files, before))
        objection: str | None = "it could not be tried"
        is_untried = False
        try:
            steps = self._options.steps or before.steps_to_fault + FURTHER_STEPS
            say(f"edited {_names(rewrite.sources)}. Running again, with the output hidden.")
            began = time.time_ns()
            after, status = self._children.run(FurtherRun(steps))
            if self._children.signal:
                objection = "the run was interrupted"
            elif after is None:
                objection = f"the script's process then ends early, with status {status}"
            else:
                objection = _objection(before, rewrite, after)
                is_untried = bool(objection) and _ends_before_fault(before, after)
                if is_untried and after.status:
                    objection = f"{_NOT_REACHED}: it ended with {after.detail}"
        finally:
            if objection:
                self._back_out(objection)
        if is_untried:
            self._require_repeatable(steps)
        if not objection:
            self.result, self._began, self._steps = after, began, steps
        return not objection

    def _require_repeatable(self, steps: int) -> None:
        """Raise if a further run ends before the fault without a fix too: no fix is to blame."""
        again, _ = self._children.run(FurtherRun(steps))
        if again is None or self._children.signal or not _ends_before_fault(self.result, again):
            return
        reason = "no fix can be tried, since a further run ends early without one too"
        left = [p for p in self._children.touched if os.path.exists(p) and "__pycache__" not in p]
        if left and again.ending is not Ending.GUARD:
            names = listed_code(sorted(short_name(p, self._options.folder) for p in left))
            reason += f". What the first run left may be stopping it: {names}"
        raise disk.CannotApply(reason)

    def _is_worse(self) -> bool:
        """Tell whether the faults that are left may be of our own making."""
        if not self._applied or self.result.report.ok:
            return False
        ran_before = any(not applied.before.status for applied in self._applied)
        fails_only_now = ran_before and bool(self.result.status)
        return fails_only_now or _is_blamed(self._applied[-1].rewrite, self.result.report)

    def _back_out(self, why: str) -> None:
        try:
            disk.back_out(self._applied[-1].files)
        except disk.CannotApply as obstacle:
            raise disk.CannotApply(f"the fix should go, because {why}, but {obstacle}") from None
        self.result = self._applied.pop().before
        say(f"backed out the fix, because {why}.")

    def _summary(self) -> str:
        result, report = self.result, self.result.report
        if not self._applied:
            if (report.fix or report.partial_fix) and not (self._options.diff or self.is_refused):
                return "no file was changed. `--diff FILE` writes the fix as a patch."
            return "no file was changed."
        done = f"applied {counted(len(self._applied), 'fix', 'fixes')} to {_names(self.sources)}."
        if not report.ok:
            return f"{done} Not every fault is mended: see above."
        extent = {
            Ending.STEPS: f"for {counted(self._steps, 'training step')}, where it was ended",
            Ending.GUARD: f"until it would have {result.detail}, where it was ended",
            Ending.ERROR: f"and ends as before, with {result.detail}",
        }.get(result.ending, "to its end")
        clean = f"The script now runs with no finding {extent}."
        return " ".join([done, clean, *report.blind_spots, "Run it again for its results."])


def _is_blamed(rewrite: Rewrite, report: Report) -> bool:
    """Tell whether a finding's write stands on a line that `rewrite` made."""
    ours = {(source.file, line) for source in rewrite.sources for line in new_lines(source)}
    writes = (place for finding in report.findings for place in finding.writes)
    return any((place.file, place.code) in ours for place in writes)


def _objection(before: Result, rewrite: Rewrite, after: Result) -> str | None:
    """Say why `rewrite` has to be backed out, given the runs before and after it."""
    if persisting(rewrite.mends, rewrite.sources, after.builder.plan.symptoms):
        return "the fault is still there"
    if after.status and after.ending is not Ending.FAULT and after.detail != before.detail:
        return f"the script then fails with {after.detail}"
    if not after.report.complete:
        return "the check could not follow the new run"
    return None if after.report.findings else _why_unproven(before, after)


def _why_unproven(before: Result, after: Result) -> str | None:
    """Say why a run with no finding does not show that the fault is gone."""
    passes, needed = after.report.backward_passes, _failing_pass(before)
    if after.ending is Ending.GUARD and passes < needed:
        return f"the run could not try it: it would first have {after.detail}"
    if not after.report.operations or (needed and not passes):
        return _NOT_REACHED
    return None


def _ends_before_fault(before: Result, after: Result) -> bool:
    report = after.report
    # A bad write needs no backward pass, so there the operations tell how far a run came.
    if needed := _failing_pass(before):
        return not report.findings and report.backward_passes < needed
    return not report.findings and report.operations < before.report.operations


def _failing_pass(result: Result) -> int:
    return result.limits.failing_pass if result.limits else result.report.backward_passes


def _names(sources: Sequence[EditedSource]) -> str:
    return listed([source.file for source in sources])
