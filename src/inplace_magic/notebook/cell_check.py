"""Checks one cell, from its first statement to its report. IPython itself runs the code."""

from __future__ import annotations

import gc
import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from IPython.core.error import UsageError
from IPython.utils.capture import capture_output
from torch.utils.hooks import RemovableHandle

from inplace_magic.check import Check
from inplace_magic.diagnose.summary import Diagnosis
from inplace_magic.notebook import cells, leftovers, next_steps
from inplace_magic.notebook.display import Display
from inplace_magic.notebook.fix.history import whole_cell
from inplace_magic.notebook.fix.offer import Offer
from inplace_magic.render.layout import visible
from inplace_magic.report import Report
from inplace_magic.source.document import Document
from inplace_magic.torch_compat.patching import Function, replaced, wrapped
from inplace_magic.torch_compat.torch_api import UnsupportedTorchError
from inplace_magic.trace.errors.tracebacks import hide_own_frames
from inplace_magic.verify.files.guard import accounting_for_files
from inplace_magic.verify.files.record import recording_files
from inplace_magic.verify.files.watch import announce_command
from inplace_magic.verify.in_notebook import verify
from inplace_magic.verify.interrupts import Interrupts
from inplace_magic.verify.observed_run import first_line
from inplace_magic.verify.undo.undo import Undo, named


class CellCheck:
    """A cell check wraps a `Check` with all that a notebook adds to it.

    It stops the tracer before IPython shows a traceback, runs the trials and the rollback, and
    shows the report. It leaves an `offer` for `%autograd_fix`, and is the `Host` of its trials.
    """

    def __init__(
        self, shell: Any, cell: Document, options: Namespace, *, is_quiet: bool = False
    ) -> None:
        """A quiet check shows its report only for an error, and one line for a warning."""
        self._shell = shell
        self._cell = cell
        self._options = options
        self.is_quiet = is_quiet
        self._display = Display()
        self._error: BaseException | None = None
        self._patches = ExitStack()
        self._undo: Undo | None = None
        self.touched_files: set[str] = set()
        self.interrupts = Interrupts()
        self._is_traced = False
        self._earlier_result = shell.last_execution_result
        self._cells = cells.attach(shell)
        self._first_hook = RemovableHandle.next_id
        try:
            self._check = Check(
                cell.name, by=options.by, light=options.light, keep_going=options.keep_going
            )
        except UnsupportedTorchError as error:
            raise UsageError(str(error)) from None
        self._builder = self._check.builder
        self.offer = Offer(self._check.report, cell)
        self.updates = ExitStack()  # takes back each `%autograd_fix --update` of the running code

    @property
    def namespace(self) -> dict[str, Any]:
        namespace: dict[str, Any] = self._shell.user_ns
        return namespace

    def start(self, is_innermost: Callable[[], bool]) -> None:
        """Start the check. `is_innermost` is false while this cell is running another."""
        show = self._shell.showtraceback

        def showtraceback(*args: Any, **kwargs: Any) -> None:
            error = sys.exc_info()[1]
            # Magics such as `%run` show a traceback and then let the cell go on.
            if sys._getframe(1).f_code.co_name != "run_code" or not is_innermost():
                self._check.explain(error)
            else:
                self._stop(error)
                if self._needs_no_traceback(error):
                    kwargs["exception_only"] = True
            hide_own_frames(error)
            show(*args, **kwargs)

        self._patches.enter_context(replaced(self._shell, "showtraceback", showtraceback))
        if self._options.verify or self._options.rollback:
            self._prepare_undo(self._cell)
        self._check.start()
        self._is_traced = True

    def _needs_no_traceback(self, error: BaseException | None) -> bool:
        """A finding says all that torch's own frames would, and `%tb` still has them."""
        diagnosis = self._check.diagnosis
        is_explained = diagnosis is not None and diagnosis.explains(error)
        # IPython starts the debugger only with a whole traceback.
        return is_explained and not self._shell.call_pdb

    def finish(self, earlier: Offer | None) -> None:
        """End the check and show its report. `earlier` is the offer that stood until now."""
        with self.interrupts if self._undo else nullcontext():
            self._finish(earlier)

    def _finish(self, earlier: Offer | None) -> None:
        with self._patches:
            result = self._shell.last_execution_result
            is_own = result and result is not self._earlier_result
            self._stop(result.error_in_exec if is_own else None)
        report = self._check.report
        if self.is_quiet and not (report.findings or report.operations):
            return
        self._check.publish()
        try:
            self._complete_report(earlier)
        except Exception as internal_error:
            self._builder.note_internal_error(first_line(internal_error))
        self._show(report)

    def _complete_report(self, earlier: Offer | None) -> None:
        report = self._check.report
        if report.findings:
            self._withdraw_doubtful_rewrites(earlier)
        if not self.is_quiet:
            self._builder.suggest_verifying(next_steps.UNTRIED)
        self._use_undo()
        if report.findings:
            self._make_offer()

    def _withdraw_doubtful_rewrites(self, earlier: Offer | None) -> None:
        """Drop rewrites of code that is out of date, or of a fault that was seen only in part."""
        offer = self.offer
        if advice := next_steps.advice_on_old_code(offer, self._cells):
            self._builder.withdraw_rewrites(advice)
            return
        is_fresh = self._freed_its_own_graph()
        if is_fresh and offer.report.fix:
            return
        advice = next_steps.advice_on_unseen_lines(offer, earlier, self._cells)
        offer.needs_check = bool(advice)
        if advice and is_fresh:
            self._builder.replace_advice(advice)
        elif advice:
            self._builder.withdraw_rewrites(advice)

    def _freed_its_own_graph(self) -> bool:
        """The rules then know the leaves behind an unchecked graph, and lack only its lines."""
        failures = self._check.tracer.trace.failures
        return bool(failures) and all(failure.freed_unseen_by for failure in failures)

    def _show(self, report: Report) -> None:
        if not self.is_quiet or report.has_error:
            self._display.show(report)
        elif report.findings:
            print(visible(next_steps.on_warning(report.findings[0])))

    def _make_offer(self) -> None:
        self.offer.diagnosis = self._check.diagnosis
        self.offer.first_error = next_steps.as_first_error(self._check.report.findings[0])
        if self._error is not None:
            remade = whole_cell(self._cell).assigns
            self.offer.hooks = leftovers.hooks_since(self._first_hook, self.namespace, remade)
        self._builder.add_aftermath(*next_steps.on_left_hooks(self.offer.hooks))
        self._builder.suggest_next_step(next_steps.next_step(self.offer, self._cells))

    def _stop(self, error: BaseException | None) -> None:
        if self._is_traced:
            self._is_traced, self._error = False, error
            self._check.finish(error, self.namespace)

    def _prepare_undo(self, cell: Document) -> None:
        try:
            undo = Undo(cell.tree, self.namespace)
            self.touched_files = self._patches.enter_context(recording_files())
            self._patches.enter_context(_announcing_commands())
            self._patches.enter_context(undo.watching())
            self._undo = undo
        except Exception as internal_error:
            self._builder.note_internal_error(first_line(internal_error))

    def _use_undo(self) -> None:
        """Do what `--verify` and `--rollback` ask for, and let go of the copies."""
        undo, self._undo = self._undo, None
        if undo is None:
            return
        if isinstance(self._error, KeyboardInterrupt):
            if self._options.rollback:
                self._builder.add_aftermath("The cell was interrupted, so nothing was rolled back.")
            return
        is_verifying = self._options.verify and self._check.report.findings
        harm: list[str] = []  # what the trials left, which no rollback puts back
        try:
            if is_verifying and self._check.diagnosis:
                self._verify(self._check.diagnosis, undo, harm)
            if self._options.rollback:
                self._roll_back_if_failed(undo)
        finally:
            self._builder.add_aftermath(*harm)
        del undo
        if is_verifying:
            gc.collect()  # what trials built, their workers included, may lie in reference cycles

    def _verify(self, diagnosis: Diagnosis, undo: Undo, harm: list[str]) -> None:
        try:
            with accounting_for_files(self.touched_files, harm.append):
                verdict = verify(diagnosis, self._builder.plan, self, self._cell, undo)
        finally:
            if undo.failed:
                harm.append(f"A trial changed {named(undo.failed)}, and that could not be undone.")
        self._builder.take_verdict(verdict)

    def _roll_back_if_failed(self, undo: Undo) -> None:
        has_failed = self._error is not None or self._check.report.has_error
        if has_failed:
            self.updates.close()
            gaps = undo.roll_back(self._check.tracer.trace)
            self._builder.take_rollback(next_steps.on_rollback(gaps, self.touched_files))
            self.offer.is_rolled_back = not gaps

    def as_cell(self, name: str, text: str) -> Document:
        return self._cells.as_cell(name, text)

    def show_progress(self, words: str) -> None:
        self._display.show_progress(words)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Hide what a trial prints, logs and plots, and take back its updates of live code."""
        real_updates = self.updates.pop_all()
        figures = _open_figures()
        level = logging.root.manager.disable
        try:
            logging.disable(logging.CRITICAL)
            with capture_output(), _announcing_commands(), self.updates:
                yield
        finally:
            self.updates = real_updates
            logging.disable(level)
            for number in _open_figures() - figures:
                sys.modules["matplotlib.pyplot"].close(number)


@contextmanager
def _announcing_commands() -> Iterator[None]:
    """Announce each `!command`. Its pseudo-terminal is audited without the command."""

    def announcing(original: Function) -> Function:
        def system(command: str, *args: Any, **kwargs: Any) -> Any:
            announce_command(command)
            return original(command, *args, **kwargs)

        return system

    with ExitStack() as stack:
        for name in ("IPython.core.interactiveshell", "ipykernel.zmqshell"):
            stack.enter_context(wrapped(sys.modules.get(name), "system", announcing))
        yield


def _open_figures() -> set[int]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return set(pyplot.get_fignums()) if pyplot else set()
