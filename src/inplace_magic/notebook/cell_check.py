"""One checked cell, from its first statement to its report. IPython itself runs the code."""

from __future__ import annotations

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from IPython.core.error import UsageError
from IPython.utils.capture import capture_output

from inplace_magic.check import Check
from inplace_magic.notebook.display import Display
from inplace_magic.recommend import recommend
from inplace_magic.source.document import Document
from inplace_magic.trace.patching import replaced
from inplace_magic.trace.torch_api import UnsupportedTorchError
from inplace_magic.trace.tracebacks import hide_own_frames
from inplace_magic.verify.in_notebook import verify
from inplace_magic.verify.snapshot import Snapshot, SnapshotTooLarge


class CellCheck:
    def __init__(
        self, shell: Any, cell: Document | None, options: Namespace, *, is_quiet: bool = False
    ) -> None:
        """A quiet check shows its report only if there is a finding."""
        self._shell = shell
        self._cell = cell
        self._options = options
        self._is_quiet = is_quiet
        self._display = Display()
        self._error: BaseException | None = None
        self._undo = ExitStack()
        self._snapshot: Snapshot | None = None
        self._is_traced = False
        self._earlier_result = shell.last_execution_result
        try:
            self._check = Check(cell.name if cell else "", by=options.by)
            if options.verify or options.rollback:
                self._snapshot = Snapshot(self.namespace)
        except UnsupportedTorchError as error:
            raise UsageError(str(error)) from None
        except SnapshotTooLarge as error:
            raise UsageError(
                f"The cell was not run: {error}. Delete what you do not need, or run it without "
                "--verify and --rollback."
            ) from None

    @property
    def namespace(self) -> dict[str, Any]:
        namespace: dict[str, Any] = self._shell.user_ns
        return namespace

    def start(self, is_innermost: Callable[[], bool]) -> None:
        """`is_innermost` is false while this cell is running another."""
        show = self._shell.showtraceback

        def showtraceback(*args: Any, **kwargs: Any) -> None:
            error = sys.exc_info()[1]
            # Magics such as `%run` show a traceback and then let the cell go on.
            if sys._getframe(1).f_code.co_name != "run_code" or not is_innermost():
                self._check.explain(error)
            else:
                self._stop(error)
                # The diagnosis says all that torch's own frames would, and `%tb` still has them.
                if self._explains(error):
                    kwargs["exception_only"] = True
            hide_own_frames(error)
            show(*args, **kwargs)

        self._undo.enter_context(replaced(self._shell, "showtraceback", showtraceback))
        self._check.start()
        self._is_traced = True

    def finish(self) -> None:
        self._undo.close()
        result = self._shell.last_execution_result
        self._stop(result.error_in_exec if result and result is not self._earlier_result else None)
        check, report = self._check, self._check.report
        if self._is_quiet and not (report.findings or report.operations):
            return
        check.publish()
        if report.fix:
            report.fix.verification = "Not run yet: add `--verify`." * (not self._is_quiet)
        try:
            self._use_snapshot()
        except Exception as internal_error:
            check.note_internal_error(f"{type(internal_error).__name__}: {internal_error}")
        if report.findings or not self._is_quiet:
            self._display.show(report)

    def _explains(self, error: BaseException | None) -> bool:
        trace = self._check.diagnosis.names.trace if self._check.diagnosis else None
        if trace is None or not any(finding.marks for finding in self._check.report.findings):
            return False
        known = [found.message for found in (*trace.failures, trace.refusal) if found]
        return str(error) in filter(None, known)

    def _stop(self, error: BaseException | None) -> None:
        if self._is_traced:
            self._is_traced, self._error = False, error
            self._check.finish(error, self.namespace)

    def _use_snapshot(self) -> None:
        check, snapshot, report = self._check, self._snapshot, self._check.report
        if snapshot is None:
            return
        is_interrupted = isinstance(self._error, KeyboardInterrupt)
        if self._options.verify and report.findings and not is_interrupted:
            assert check.diagnosis is not None and self._cell is not None
            verdict = verify(check.diagnosis, check.plan, self, self._cell, snapshot)
            recommend(report, check.plan, verdict)
        has_failed = self._error is not None or any(f.severity == "error" for f in report.findings)
        if self._options.rollback and has_failed and not is_interrupted:
            snapshot.restore(keep_new_names=True)
            report.aftermath = [
                "Nothing: variables, gradients, optimizer state and hooks were rolled back."
            ]

    def as_cell(self, name: str, text: str) -> Document:
        return Document(name, text, self._shell.transform_cell(text), is_cell=True)

    def show_progress(self, words: str) -> None:
        self._display.show_progress(words)

    @contextmanager
    def muted(self) -> Iterator[None]:
        figures = _open_figures()
        level = logging.root.manager.disable
        try:
            logging.disable(logging.CRITICAL)
            with capture_output():
                yield
        finally:
            logging.disable(level)
            for number in _open_figures() - figures:
                sys.modules["matplotlib.pyplot"].close(number)


def _open_figures() -> set[int]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return set(pyplot.get_fignums()) if pyplot else set()
