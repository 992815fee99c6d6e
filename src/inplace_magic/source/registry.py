"""Tells the user's code from installed code, and finds its text."""

from __future__ import annotations

import functools
import linecache
import os
import site
import sysconfig
import tokenize
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Protocol

from inplace_magic.source.document import Document

PACKAGE_FOLDER = str(Path(__file__).parent.parent) + os.sep


class Cells(Protocol):
    """What a notebook knows about the code it compiled."""

    def document(self, filename: str) -> Document | None: ...

    def history(self) -> Iterable[Document]: ...


class SourceRegistry:
    """The user's documents, one object for each text, by the file name in their code objects."""

    def __init__(self) -> None:
        self.cells: Cells | None = None
        self.stand_ins: dict[str, Document] = {}  # rewritten texts, while a trial runs them
        self._files: dict[str, Document] = {}

    def document(self, filename: str) -> Document | None:
        """None unless `filename` is the user's own code."""
        if filename in self.stand_ins:
            return self.stand_ins[filename]
        if is_installed(filename):
            return None
        if self.cells and (cell := self.cells.document(filename)):
            return cell
        text = _read(filename)
        if text is None:
            return None
        known = self._files.get(filename)
        if known is None or known.text != text:
            known = self._files[filename] = Document(_shown_path(filename), text)
        return known

    def history(self) -> Iterable[Document]:
        """The cells that have run, latest first."""
        return self.cells.history() if self.cells else ()


def is_top_level(code: CodeType) -> bool:
    """IPython 7 names a cell's statements `<cell line: 3>`."""
    return code.co_name.startswith(("<module>", "<cell line"))


@functools.cache
def is_installed(filename: str) -> bool:
    if filename.startswith("<"):
        # "<string>" is what dataclasses and named tuples compile their methods under.
        return filename.startswith(("<string>", "<frozen", "<eval_with_key", "<__array_function__"))
    path = os.path.realpath(filename)
    return (
        filename.startswith(PACKAGE_FOLDER)
        or not {"site-packages", "dist-packages"}.isdisjoint(Path(filename).parts)
        or path.startswith(_installed_folders())
        or f"{os.sep}torchinductor_" in path
    )


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[key] for key in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders.append(site.getusersitepackages())
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


def _read(filename: str) -> str | None:
    try:
        # Line ends and a byte order mark stay in the text, so that diffs apply to the file.
        content = Path(filename).read_bytes()
        encoding, _ = tokenize.detect_encoding(iter(content.splitlines(keepends=True)).__next__)
        return content.decode(encoding.removesuffix("-sig"))
    except (OSError, SyntaxError, ValueError):
        text = "".join(linecache.getlines(filename))
        # The prompt keeps no text, but its lines are still the user's.
        return text if text or filename == "<stdin>" else None


def _shown_path(filename: str) -> str:
    if filename.startswith("<"):
        return filename
    path, here = Path(os.path.abspath(filename)), Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


SOURCES = SourceRegistry()
