"""`with autograd_check():` checks a block of code, in a script or in a notebook."""

from __future__ import annotations

import sys
from types import FrameType, TracebackType

from inplace_magic.check import Check, print_report
from inplace_magic.report import Grouping, Report
from inplace_magic.source.registry import SOURCES


class autograd_check:
    """Check a block for in-place faults: `with autograd_check() as report: ...`.

    The report is filled when the block ends, and the block's own exception propagates.
    `show=False` prints nothing. `by` unfolds the table: "line", "module" or "op".
    `light=True` only logs writes, which costs little, and names the line when PyTorch raises.
    `keep_going=True` lends each backward the old values of what was overwritten, so that the
    block runs on past its faults, and the report lists them all.
    """

    def __init__(
        self,
        *,
        show: bool = True,
        by: Grouping | None = None,
        light: bool = False,
        keep_going: bool = False,
    ) -> None:
        self._show = show
        self._light = light
        self._keep_going = keep_going
        self._by = by
        self._checks: list[Check] = []

    def __enter__(self) -> Report:
        if "IPython" in sys.modules:  # a script need not have it installed
            from inplace_magic.notebook import cells

            cells.attach_to_running_shell()
        home, frame = _users_frame(sys._getframe(1))
        check = Check(
            home,
            frame,
            self._by,
            by_syntax='by="{}"',
            light=self._light,
            keep_going=self._keep_going,
        )
        check.start()
        self._checks.append(check)
        return check.report

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        check = self._checks.pop()
        report = check.finish(error, sys._getframe(1))
        check.publish()
        if self._show and SOURCES.cells:
            from inplace_magic.notebook.display import Display

            Display().show(report)
        elif self._show:
            print_report(report)


def _users_frame(frame: FrameType | None) -> tuple[str, FrameType | None]:
    """Return the name of the user's innermost cell or file, and its frame."""
    while frame is not None:
        if document := SOURCES.document(frame.f_code.co_filename):
            return document.name, frame
        frame = frame.f_back  # the block was entered through an ExitStack, say
    return "", None
