"""Starts and ends checks around the cells that IPython runs.

A cell magic would have to run the body itself, and would lose the last expression, top-level
`await` and the editor's line numbers. So the magic line is turned into a statement that starts
the check, IPython runs the cell as usual, and `post_execute` ends the check.
"""

from __future__ import annotations

import re
import threading
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from inplace_magic.notebook import cells
from inplace_magic.notebook.cell_check import CellCheck

THIS_CELL = "this-cell"
_MAGIC_LINE = re.compile(r"\s*%%autograd_check(?:\s+(.*?))?\s*")


@dataclass
class _Run:
    """One `run_cell`; they nest."""

    text: str = ""
    check: CellCheck | None = None


class _Runs(threading.local):  # ipykernel 7 runs subshells on their own threads
    def __init__(self) -> None:
        self.stack: list[_Run] = []
        self.finishing: CellCheck | None = None


class Execution:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._runs = _Runs()
        self.watching: Namespace | None = None
        self._events = {
            "pre_execute": self._before,
            "pre_run_cell": self._before_cell,
            "post_execute": self._after,
        }

    def install(self) -> None:
        self._shell.input_transformers_cleanup.insert(0, self._transform)
        for event, callback in self._events.items():
            self._shell.events.register(event, callback)

    def uninstall(self) -> None:
        while self._runs.stack:
            self._after()
        self._shell.input_transformers_cleanup.remove(self._transform)
        for event, callback in self._events.items():
            self._shell.events.unregister(event, callback)

    def check_this_cell(self, options: Namespace, compiled: str) -> None:
        runs = self._runs
        if runs.finishing is not None:
            return  # a trial is running the cell again
        if not runs.stack:  # the extension was loaded by the cell that is running now
            runs.stack.append(_Run())
        run = runs.stack[-1]
        if run.check:
            watching, run.check = run.check, None
            watching.finish()
        cell = cells.attach(self._shell).begin(run.text or compiled, compiled)
        self._start(CellCheck(self._shell, cell, options))

    def _start(self, check: CellCheck) -> None:
        stack = self._runs.stack
        depth = len(stack)
        stack[-1].check = check
        check.start(lambda: len(stack) == depth)

    def _transform(self, lines: list[str]) -> list[str]:
        first = next((index for index, line in enumerate(lines) if line.strip()), None)
        match = None if first is None else _MAGIC_LINE.fullmatch(lines[first])
        if first is None or match is None:
            return lines
        body = lines[first + 1 :]
        blank = next((index for index, line in enumerate(body) if line.strip()), len(body))
        # Transformed alone, so that an indented body and a second cell magic work.
        code = self._shell.input_transformer_manager.transform_cell("".join(body[blank:]))
        arguments = f"{THIS_CELL} {match[1] or ''}".strip()
        start = f"get_ipython().run_line_magic('autograd_check', {arguments!r})\n"
        return [start, *["\n"] * (first + blank), *code.splitlines(keepends=True)]

    # Keeps it out of `check_complete`, or a terminal would run the magic line on its own.
    _transform.has_side_effects = True  # type: ignore[attr-defined]

    def _before(self) -> None:
        self._runs.stack.append(_Run())

    def _before_cell(self, info: Any) -> None:
        runs = self._runs
        if not runs.stack:
            return
        runs.stack[-1].text = info.raw_cell
        if self.watching and len(runs.stack) == 1 and runs.finishing is None:
            cells.attach(self._shell).running = None
            self._start(CellCheck(self._shell, None, self.watching, is_quiet=True))

    def _after(self) -> None:
        runs = self._runs
        check = runs.stack.pop().check if runs.stack else None
        if check is not None:
            try:
                runs.finishing = check
                check.finish()
            finally:
                runs.finishing = None
