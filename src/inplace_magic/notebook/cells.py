"""Finds the text that the user typed for the code that IPython compiled."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterator
from typing import Any

from IPython.core.getipython import get_ipython

from inplace_magic.source.document import Document
from inplace_magic.source.registry import SOURCES

# As IPython, ipykernel and Colab name them; a debugger may also dump cells to such a path.
_CELL_FILE = re.compile(r"ipython-input-|ipykernel_\d+[/\\]\d+\.py$")
_TIMED = ("<timed exec>", "<timed eval>")


class ShellCells:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.running: Document | None = None
        self._documents: dict[tuple[str, str], Document] = {}

    def document(self, filename: str) -> Document | None:
        if filename in _TIMED:
            return self._timed()
        if not _is_cell_file(filename):
            return None
        compiled = "".join(linecache.getlines(filename))
        if self.running and self.running.compiled.rstrip() == compiled.rstrip():
            return self.running
        known = (cell for cell in self.history() if cell.compiled.rstrip() == compiled.rstrip())
        return next(known, None) or self.cell("an earlier cell", compiled, compiled)

    def history(self) -> Iterator[Document]:
        history = self.shell.history_manager
        entries = list(zip(history.input_hist_raw, history.input_hist_parsed, strict=False))
        for number in range(len(entries) - 1, 0, -1):
            yield self.cell(f"In[{number}]", *entries[number])

    def cell(self, name: str, text: str, compiled: str) -> Document:
        key = (name, text.rstrip("\n"))
        if key not in self._documents:
            self._documents[key] = Document(name, text, compiled, is_cell=True)
        return self._documents[key]

    def begin(self, text: str, compiled: str | None = None) -> Document:
        """Note the cell that runs now. History drops its last newline, and may not hold it."""
        history = self.shell.history_manager
        is_stored = history.input_hist_raw[-1] == text.rstrip("\n") and compiled is not None
        name = f"In[{len(history.input_hist_raw) - 1}]" if is_stored else "this cell"
        self.running = Document(name, text, compiled, is_cell=True)
        self._documents[name, text.rstrip("\n")] = self.running
        return self.running

    def _timed(self) -> Document | None:
        """`%%time` compiles its body apart, under a name that has no text."""
        cell = self.running
        calls = ast.walk(cell.tree) if cell else ()
        bodies = [
            call.args[-1].value
            for call in calls
            if isinstance(call, ast.Call)
            and ast.unparse(call.func).endswith(("run_cell_magic", "run_line_magic"))
            and call.args
            and getattr(call.args[0], "value", None) == "time"
            and isinstance(call.args[-1], ast.Constant)
        ]
        if cell is None or len(bodies) != 1:
            return None
        key = (f"{cell.name} timed", cell.text)
        if key not in self._documents:
            compiled = self.shell.transform_cell(bodies[0])
            self._documents[key] = Document(cell.name, cell.text, compiled, is_cell=True)
        return self._documents[key]


def _is_cell_file(filename: str) -> bool:
    return filename in linecache.cache and _CELL_FILE.search(filename) is not None


def attach(shell: Any) -> ShellCells:
    if not isinstance(SOURCES.cells, ShellCells) or SOURCES.cells.shell is not shell:
        SOURCES.cells = ShellCells(shell)
    return SOURCES.cells


def attach_to_running_shell() -> None:
    shell = get_ipython()
    if shell is None:
        SOURCES.cells = None
    else:
        attach(shell)
