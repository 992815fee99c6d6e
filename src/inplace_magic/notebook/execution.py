"""Starts and ends checks around the cells that IPython runs.

A cell magic would have to run the body itself, and would lose the last expression, top-level
`await` and the editor's line numbers. So the magic line is turned into a statement that starts
the check, IPython runs the cell as usual, and `post_execute` ends the check.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from inplace_magic.check import last_report
from inplace_magic.model.torch_errors import MODIFIED
from inplace_magic.notebook import cell_text, cells, next_steps
from inplace_magic.notebook.cell_check import CellCheck
from inplace_magic.notebook.error_note import fact_about
from inplace_magic.notebook.fix.offer import Offer
from inplace_magic.notebook.fix.update import update
from inplace_magic.report import Report


@dataclass
class _Run:
    """A run is one call of `run_cell`. Runs can nest."""

    depth: int  # how many cells are running around it
    text: str = ""
    check: CellCheck | None = None


class _Runs(threading.local):  # ipykernel 7 runs subshells on their own threads
    def __init__(self) -> None:
        self.stack: list[_Run] = []
        self.finishing: CellCheck | None = None
        self.was_checked = False  # the cell that ended last


class Execution:
    """Follows IPython's events, to start a `CellCheck` for a cell and to finish it afterwards.

    A cell is checked if it has the magic line, or if `%autograd_check on` has set `watching`. The
    execution also keeps the offer that `%autograd_fix` acts on.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._runs = _Runs()
        self.watching: Namespace | None = None
        self._offer: Offer | None = None
        self._published = last_report()  # from before the extension was loaded
        self._events = {
            "pre_execute": self._before,
            "pre_run_cell": self._before_cell,
            "post_execute": self._after,
            "post_run_cell": self._after_cell,
        }

    @property
    def offer(self) -> Offer | None:
        """The offer for the latest fault. Cells without one leave it in place."""
        report = last_report()
        if report is not None and report is not self._published:  # from `autograd_check()`
            self._published = report
            self._consider(Offer(report))
        return self._offer

    def _consider(self, offer: Offer) -> None:
        if offer.has_fault or self._offer is None or not self._offer.has_fault:
            self._offer = offer

    def update(self, names: list[str]) -> None:
        """Do `%autograd_fix --update`, so that a trial or a rollback of this cell can undo it."""
        runs, offer = self._runs, self.offer
        check = runs.finishing or next((run.check for run in runs.stack if run.check), None)
        undo = check.updates if check else contextlib.ExitStack()
        faulty = offer.sources_at_fault() if offer else set()
        for name in names:
            update(name, cells.attach(self._shell), faulty, undo)

    def install(self) -> None:
        self._shell.input_transformers_cleanup.insert(0, self._transform)
        for event, callback in self._events.items():
            self._shell.events.register(event, callback)

    def uninstall(self) -> None:
        while self._runs.stack:
            self._end(self._runs.stack.pop())
        self._shell.input_transformers_cleanup.remove(self._transform)
        for event, callback in self._events.items():
            self._shell.events.unregister(event, callback)

    def check_this_cell(self, options: Namespace) -> None:
        runs = self._runs
        if runs.finishing is not None:
            return  # a trial is running the cell again
        if not runs.stack:  # the extension was loaded by the cell that is running now
            runs.stack.append(_Run(_running_cells() - 1))
        run = runs.stack[-1]
        self._end(run)
        text = run.text or self._shell.history_manager.input_hist_raw[-1]
        self._start(CellCheck(self._shell, cells.attach(self._shell).begin(text), options))

    def _start(self, check: CellCheck) -> None:
        stack = self._runs.stack
        depth = len(stack)
        stack[-1].check = check
        check.start(lambda: len(stack) == depth)

    def _transform(self, lines: list[str]) -> list[str]:
        return cell_text.with_start(lines, self._shell.input_transformer_manager.transform_cell)

    # This keeps it out of `check_complete`, or a terminal would run the magic line on its own.
    _transform.has_side_effects = True  # type: ignore[attr-defined]

    def _before(self) -> None:
        self._runs.stack.append(_Run(_running_cells()))

    def _before_cell(self, info: Any) -> None:
        runs = self._runs
        if not runs.stack:
            return
        runs.stack[-1].text = info.raw_cell
        if self.watching and len(runs.stack) == 1 and runs.finishing is None:
            cell = cells.attach(self._shell).begin(info.raw_cell, is_next=info.store_history)
            self._start(CellCheck(self._shell, cell, self.watching, is_quiet=True))

    def _after(self) -> None:
        runs = self._runs
        # For a blank cell, IPython announces an end but no start.
        if runs.stack and runs.stack[-1].depth >= _running_cells():
            run = runs.stack.pop()
            runs.was_checked = any(each.check for each in (run, *runs.stack))
            self._end(run)

    def _end(self, run: _Run) -> None:
        check, run.check = run.check, None
        if check is None:
            return
        earlier = self.offer
        try:
            self._runs.finishing = check
            check.finish(earlier)
        finally:
            self._runs.finishing = None
        self._published = last_report()
        if not check.is_quiet or _outweighs(check.offer, earlier):
            self._consider(check.offer)

    def _after_cell(self, result: Any) -> None:
        if result is None or result.success:
            return
        if result.info.store_history:
            cells.attach(self._shell).note_failure(result.info.raw_cell, result.error_in_exec)
        if not self._runs.was_checked and self._runs.finishing is None:
            with contextlib.suppress(Exception):  # the traceback matters more than a note on it
                self._note_error(result.info.raw_cell, result.error_in_exec)

    def _note_error(self, text: str, error: BaseException | None) -> None:
        """Say under the traceback of an unchecked cell what happened, and what to do next."""
        fact = fact_about(error)
        if fact is None:
            return
        shell_cells, earlier = cells.attach(self._shell), self.offer
        cell = shell_cells.as_cell(shell_cells.name_of(text), text)
        offer = Offer(Report(file=cell.name), cell, needs_check=True)
        offer.first_error = fact if MODIFIED in str(error) else ""
        if earlier and earlier.has_rewrites and earlier.is_for(cell) and not earlier.taken:
            step = next_steps.on_known_error(earlier)
        else:
            self._offer, step = offer, next_steps.on_unchecked_error(offer, shell_cells)
        print(f"inplace_magic: {fact}\n{step}", file=sys.stderr)


def _outweighs(unasked: Offer, earlier: Offer | None) -> bool:
    """Tell whether the offer of a watched cell is to replace the earlier one."""
    if unasked.report.has_error:
        return True
    return not unasked.report.ok and (earlier is None or not earlier.has_fault)


def _running_cells() -> int:
    return sum(
        frame.f_code.co_name == "run_code" for frame, _ in traceback.walk_stack(sys._getframe())
    )
