"""Finds the text that the user typed for the code that IPython compiled."""

from __future__ import annotations

import linecache
import os
import re
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any

from IPython.core.getipython import get_ipython

from inplace_magic.notebook import cell_text
from inplace_magic.source import code_objects
from inplace_magic.source.document import Document
from inplace_magic.source.registry import SOURCES, is_top_level

# As IPython, ipykernel and Colab name them; a debugger may also dump cells to such a path.
_CELL_FILE = re.compile(r"ipython-input-|ipykernel_\d+[/\\]\d+\.py$")
_TIMED = ("<timed exec>", "<timed eval>")


class ShellCells:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.running: Document | None = None
        self.applied: dict[str, Document] = {}  # rewritten texts whose functions are live
        self.failed: dict[str, int] = {}  # by its name, the line at which a cell raised
        self.outdated: set[str] = set()  # files whose code was seen to differ from their text
        self._documents: dict[tuple[str, str], Document] = {}
        self._index: tuple[object, dict[tuple[str, ...], Document]] = (None, {})

    def document(self, filename: str) -> Document | None:
        if filename in self.applied:
            return self.applied[filename]
        if filename in _TIMED:
            return self.running
        entry = linecache.cache.get(filename, ())
        is_cell_file = _CELL_FILE.search(filename) is not None
        # Other hosts have other names. IPython 7 lists its entries; later ones have no time.
        is_listed = filename in getattr(linecache, "_ipython_cache", ())
        if len(entry) < 4 or not (is_cell_file or is_listed or entry[1] is None):
            return None
        compiled = cell_text.without_start("".join(linecache.getlines(filename))).rstrip()
        if self.running and _lines(self.running.compiled) == _lines(compiled):
            return self.running
        if cell := self._by_code().get(_lines(compiled)):
            return cell
        if not is_cell_file or cell_text.only_calls_wrapper(compiled):
            return None
        return self._documents.setdefault(
            ("", compiled), Document("an earlier cell", compiled, is_cell=True)
        )

    def for_code(self, code: CodeType, found: Document) -> Document:
        """`found` is what its file name stands for, which need not be what it was compiled from."""
        if is_top_level(code):
            return found
        if code.co_filename in _TIMED:  # every timed cell has this name
            timed = (cell for cell in self.history() if "%%time" in cell.text)
            return next((cell for cell in timed if code_objects.holds(cell, code)), found)
        if found.is_cell or not os.path.isfile(code.co_filename) or code_objects.holds(found, code):
            return found
        if again := code_objects.reloaded(found, code):
            return again
        self.outdated.add(found.name)
        return self._documents.setdefault((found.name, ""), Document(found.name, ""))

    def history(self) -> Iterator[Document]:
        history = self.shell.history_manager
        entries = list(zip(history.input_hist_raw, history.input_hist_parsed, strict=False))
        for number in range(len(entries) - 1, 0, -1):
            name, (text, compiled) = f"In[{number}]", entries[number]
            if (name, text) not in self._documents:
                self._documents[name, text] = self.as_cell(name, text, compiled)
            yield self._documents[name, text]

    def _by_code(self) -> dict[tuple[str, ...], Document]:
        """The latest cell for each compiled text."""
        typed = self.shell.history_manager.input_hist_raw
        state = (len(typed), typed[-1:], self.running)
        if self._index[0] != state:
            cells = reversed(list(self.history()))
            self._index = (state, {_lines(cell.compiled): cell for cell in cells})
        return self._index[1]

    def as_cell(self, name: str, text: str, compiled: str | None = None) -> Document:
        try:
            code = cell_text.own_code(text, self.shell.transform_cell, compiled)
        except SyntaxError:  # then nothing of it has run
            code = text
        return Document(name, text, code, is_cell=True)

    def begin(self, text: str, *, is_next: bool = False) -> Document:
        """Note the cell that runs now. With `is_next`, history has yet to take it in."""
        name = (
            f"In[{len(self.shell.history_manager.input_hist_raw)}]" if is_next else self._name(text)
        )
        self.running = self._documents[name, text.rstrip("\n")] = self.as_cell(name, text)
        return self.running

    def note_failure(self, text: str, error: BaseException | None) -> None:
        frames = traceback.walk_tb(error.__traceback__ if error else None)
        lines = (line for frame, line in frames if is_top_level(frame.f_code))
        self.failed[self._name(text)] = next(lines, 0)

    def _name(self, text: str) -> str:
        """History drops a cell's last newline, and may not hold the cell at all."""
        typed = self.shell.history_manager.input_hist_raw
        return f"In[{len(typed) - 1}]" if typed[-1] == text.rstrip("\n") else "this cell"


def _lines(code: str) -> tuple[str, ...]:
    return tuple(code.rstrip().splitlines())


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
