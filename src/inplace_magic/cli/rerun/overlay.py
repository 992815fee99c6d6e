"""Lays a rewrite over the files that this process imports, and leaves the disk as it is."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

from inplace_magic.report import EditedSource
from inplace_magic.source.document import Document, split_lines
from inplace_magic.source.registry import SOURCES
from inplace_magic.torch_compat.patching import Function, wrapped


class Overlay:
    def __init__(self, changes: Iterable[EditedSource], folder: Path) -> None:
        self._documents = {
            os.path.realpath(folder / change.file): Document(change.file, change.after)
            for change in changes
        }
        self.unloaded = {document.name for document in self._documents.values()}

    def code_for(self, filename: str) -> CodeType | None:
        document = self._documents.get(os.path.realpath(filename))
        if document is None:
            return None
        self.unloaded.discard(document.name)
        SOURCES.stand_ins[filename] = document
        # For `inspect.getsource`, and so for TorchScript. Without a time it is never read anew.
        lines = [line.rstrip("\r\n") + "\n" for line in split_lines(document.compiled)]
        linecache.cache[filename] = (len(document.text), None, lines, filename)
        return compile(document.compiled, filename, "exec", dont_inherit=True)

    def over_imports(self) -> AbstractContextManager[object]:
        def make(original: Function) -> Function:
            return lambda loader, name: self.code_for(loader.path) or original(loader, name)

        # `get_code` comes before the bytecode cache, which must neither serve nor keep an edit.
        return wrapped(SourceFileLoader, "get_code", make)
