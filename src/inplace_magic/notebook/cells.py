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

# IPython, ipykernel and Colab name their cells so. A debugger may also dump cells to such a path.
_CELL_FILE = re.compile(r"ipython-input-|ipykernel_\d+[/\\]\d+\.py$")
_TIMED = ("<timed exec>", "<timed eval>")


class ShellCells:
    """Knows the cells that one shell has run, and which of them a piece of code comes from.

    IPython compiles a transformed text under a file name of its own making. That text is matched
    with the shell's history, which gives the cell's name and the text as it was typed.
    """

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.running: Document | None = None
        self.applied: dict[str, Document] = {}  # rewritten texts whose functions are live
        self.unsaved: dict[str, str] = {}  # what a file held when its live code got ahead of it
        self.failed: dict[str, int] = {}  # by its name, the line at which a cell raised
        self.outdated: set[str] = set()  # files whose code was seen to differ from their text
        self._documents: dict[tuple[str, str], Document] = {}
        self._index: tuple[object, dict[tuple[str, ...], Document]] = (None, {})

    def document(self, filename: str) -> Document | None:
        """Return the cell that was compiled under `filename`, if there is one."""
        if filename in self.applied:
            return self.applied[filename]
        if filename in _TIMED:
            return self.running
        if not _may_be_cell(filename):
            return None
        compiled = cell_text.without_start("".join(linecache.getlines(filename))).rstrip()
        if self.running and _lines(self.running.compiled) == _lines(compiled):
            return self.running
        if cell := self._by_code().get(_lines(compiled)):
            return cell
        if not _CELL_FILE.search(filename) or cell_text.only_calls_wrapper(compiled):
            return None
        return self._documents.setdefault(
            ("", compiled), Document("an earlier cell", compiled, is_cell=True)
        )

    def for_code(self, code: CodeType, found: Document) -> Document:
        """Return what `code` was compiled from. `found` is what its file name stands for now."""
        if is_top_level(code):
            return found
        if code.co_filename in _TIMED:  # every timed cell has this name
            timed = (cell for cell in self.history() if "%%time" in cell.text)
            return next((cell for cell in timed if _has_own_lines(cell, code)), found)
        is_file = code.co_filename in self.applied or os.path.isfile(code.co_filename)
        return self._for_code_of_file(code, found) if is_file and not found.is_cell else found

    def _for_code_of_file(self, code: CodeType, file: Document) -> Document:
        """Return a document with no text if the function was edited after it was imported."""
        versions = [file]
        if code.co_filename in self.applied:  # `%autoreload` keeps this name for what it loads
            saved = SOURCES.document(str(SOURCES.path_of(file.name)))
            if saved and saved.text != self.unsaved.get(file.name):
                versions.insert(0, saved)
        for version in versions:
            if match := code_objects.find(version, code):
                return match.document
        self.outdated.add(file.name)
        return self._documents.setdefault((file.name, ""), Document(file.name, ""))

    def history(self) -> Iterator[Document]:
        """Yield the cells that have run, the latest first."""
        history = self.shell.history_manager
        entries = list(zip(history.input_hist_raw, history.input_hist_parsed, strict=False))
        for number in range(len(entries) - 1, 0, -1):
            name, (text, compiled) = f"In[{number}]", entries[number]
            if (name, text) not in self._documents:
                self._documents[name, text] = self.as_cell(name, text, compiled)
            yield self._documents[name, text]

    def _by_code(self) -> dict[tuple[str, ...], Document]:
        """Map each compiled text to the latest cell that has it."""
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
            f"In[{len(self.shell.history_manager.input_hist_raw)}]"
            if is_next
            else self.name_of(text)
        )
        self.running = self._documents[name, text.rstrip("\n")] = self.as_cell(name, text)
        return self.running

    def note_failure(self, text: str, error: BaseException | None) -> None:
        frames = traceback.walk_tb(error.__traceback__ if error else None)
        lines = (line for frame, line in frames if is_top_level(frame.f_code))
        self.failed[self.name_of(text)] = next(lines, 0)

    def name_of(self, text: str) -> str:
        """Name the cell that has just run. History drops its last newline, and may lack it."""
        typed = self.shell.history_manager.input_hist_raw
        return f"In[{len(typed) - 1}]" if typed[-1] == text.rstrip("\n") else "this cell"


def _has_own_lines(cell: Document, code: CodeType) -> bool:
    match = code_objects.find(cell, code)
    return match is not None and match.document is cell


def _may_be_cell(filename: str) -> bool:
    entry = linecache.cache.get(filename, ())
    if len(entry) < 4:
        return False
    # Other hosts have other names. IPython 7 lists its entries; later ones have no time.
    is_listed = filename in getattr(linecache, "_ipython_cache", ())
    return bool(_CELL_FILE.search(filename)) or is_listed or entry[1] is None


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
