"""Tells whether a code object was compiled from a document, which may have been edited since."""

from __future__ import annotations

import ast
import functools
import textwrap
import warnings
from collections.abc import Iterator
from types import CodeType

from inplace_magic.source.document import Document, Located


def holds(document: Document, code: CodeType) -> bool:
    return _fingerprint(code) in _fingerprints(document.compiled)


def reloaded(document: Document, code: CodeType) -> Document | None:
    """Return a document for a function that IPython 9's `%autoreload` has compiled alone."""
    for function in document.functions:
        if not isinstance(function, ast.Lambda):
            text = ast.unparse(function)
            if isinstance(document.parent(function), ast.ClassDef):
                text = "class __autoreload_class__:\n" + textwrap.indent(text, "    ")
            if _fingerprint(code) in _fingerprints(text):
                return _Reloaded(document, function, Document(document.name, text))
    return None


class _Reloaded(Document):
    """Has the file's text and tree, but takes positions in the function's text, from line 1."""

    def __init__(self, file: Document, function: ast.AST, alone: Document) -> None:
        super().__init__(file.name, file.text)
        self.tree = file.tree
        self._alone = alone
        copy = next(node for node in ast.walk(alone.tree) if type(node) is type(function))
        self._originals = dict(zip(ast.walk(copy), ast.walk(function), strict=False))

    def node_at(
        self, line: int | None, end_line: int | None, column: int | None, end_column: int | None
    ) -> Located | None:
        copy = self._alone.node_at(line, end_line, column, end_column)
        found = self._originals.get(copy) if copy else None
        return found if isinstance(found, Located) else None

    def statement_on(self, compiled_line: int) -> ast.stmt | None:
        copy = self._alone.statement_on(compiled_line)
        found = self._originals.get(copy) if copy else None
        return found if isinstance(found, ast.stmt) else None


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and all that is defined in it, in source order."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=256)
def _fingerprints(text: str) -> frozenset[object]:
    try:
        with warnings.catch_warnings(action="ignore"):  # the real compile has warned already
            code = compile(text, "<text>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
    except (SyntaxError, ValueError):
        return frozenset()
    return frozenset(map(_fingerprint, nested(code)))


def _fingerprint(code: CodeType) -> object:
    numbers = tuple(each for each in code.co_consts if isinstance(each, int | float))
    # A function's first position is that of its decorators, which a reload may leave out.
    positions = frozenset(each for each in code.co_positions() if each[2] or each[3])
    return code.co_name, code.co_names, code.co_varnames, numbers, positions
