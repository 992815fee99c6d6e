"""Tells the user's code from installed code, and finds its text."""

from __future__ import annotations

import csv
import functools
import importlib.metadata
import linecache
import os
import site
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Protocol

from inplace_magic.source.document import Document
from inplace_magic.source.files import encoding_of
from inplace_magic.source.names import names_bound

# This is spelled as in our code objects. `Path` would drop the "./" of an entry in `sys.path`.
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Cells(Protocol):
    """A notebook tells the registry about the code that it has compiled."""

    def document(self, filename: str) -> Document | None: ...

    def for_code(self, code: CodeType, found: Document) -> Document: ...

    def history(self) -> Iterable[Document]: ...


class SourceRegistry:
    """Finds the user's documents by the file name in a code object. Each text has one document."""

    def __init__(self) -> None:
        self.cells: Cells | None = None
        self.stand_ins: dict[str, Document] = {}  # rewritten texts, while a trial runs them
        self.folder: Path | None = None  # names are relative to it, or else to the current folder
        self._files: dict[str, Document] = {}

    def document(self, filename: str) -> Document | None:
        """Return the document of a file or a cell, or None if it is not the user's own code."""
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
            known = self._files[filename] = Document(self._name(filename), text)
        return known

    def document_of(self, code: CodeType) -> Document | None:
        """Return the document that `code` was compiled from.

        A kernel outlives edits to its files. Code whose file has been edited gets no text.
        """
        found = self.document(code.co_filename)
        if found is None or self.cells is None or code.co_filename in self.stand_ins:
            return found
        return self.cells.for_code(code, found)

    def path_of(self, name: str) -> Path:
        """Return where the file of this name lies, even if the current folder has changed since."""
        known = (filename for filename, file in reversed(self._files.items()) if file.name == name)
        return Path(os.path.abspath(next(known, name)))

    def torch_names(self, document: Document) -> frozenset[str]:
        """Return the names that `document` has for PyTorch. Cells share their imports."""
        others = self.history() if document.is_cell else ()
        imported = document.torch_imports.union(*(cell.torch_imports for cell in others))
        return imported - names_bound(document.tree)

    def history(self) -> Iterable[Document]:
        """Return the cells that have run, latest first."""
        return self.cells.history() if self.cells else ()

    def _name(self, filename: str) -> str:
        if filename.startswith("<"):
            return filename
        path, here = Path(os.path.abspath(filename)), self.folder or Path.cwd()
        return str(path.relative_to(here) if path.is_relative_to(here) else path)


def is_top_level(code: CodeType) -> bool:
    # IPython 7 names the statements of a cell `<cell line: 3>`.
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
        or _is_command(Path(path))
        or distribution_of(filename) is not None
    )


def distribution_of(filename: str) -> importlib.metadata.Distribution | None:
    """Return the package that installed this file. With `pip --target`, it may be anywhere."""
    path = Path(os.path.realpath(filename))
    found = (_installed_in(str(folder)).get(str(path)) for folder in path.parents)
    return next(filter(None, found), None)


def _is_command(path: Path) -> bool:
    """Tell whether it is a launcher such as `bin/pytest`, which is below all that it runs."""
    if path.parent.suffix == ".exe":  # on Windows, pip puts a `__main__.py` inside `pytest.exe`
        return True
    is_launcher = not path.suffix or path.name.endswith("-script.py")  # as conda names it there
    return is_launcher and path.parent == Path(sysconfig.get_path("scripts")).resolve()


@functools.cache
def _installed_in(folder: str) -> dict[str, importlib.metadata.Distribution]:
    """Map files to their packages. An editable install lists none, so they stay the user's."""
    return {
        os.path.normpath(os.path.join(folder, row[0])): distribution
        for distribution in importlib.metadata.distributions(path=[folder])
        for row in csv.reader((distribution.read_text("RECORD") or "").splitlines())
        if row
    }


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
        return content.decode(encoding_of(content))
    except (OSError, SyntaxError, ValueError):
        text = "".join(linecache.getlines(filename))
        # The prompt keeps no text, but its lines are still the user's.
        return text if text or filename == "<stdin>" else None


SOURCES = SourceRegistry()
