"""Finds a code object in a document, which may have been edited since the code was compiled."""

from __future__ import annotations

import ast
import functools
import gc
import itertools
import textwrap
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from inplace_magic.source.document import Document, Function, Located

_RELOADED_CLASS = "__autoreload_class__"


class Match(NamedTuple):
    """A match is the place of a running function in a document that has the same code for it."""

    code: CodeType  # as the document compiles today
    document: Document  # which takes the positions of the running code


def find(document: Document, code: CodeType) -> Match | None:
    """Look for `code` on its own lines, on other lines, and as `%autoreload` compiles it."""
    named = (each for each in codes_in(document.compiled) if each.co_qualname == code.co_qualname)
    alike = [each for each in named if _fingerprint(each) == _fingerprint(code)]
    for own in alike:
        if _top(own) == _top(code):
            return Match(own, document)
    if len(alike) == 1:
        return Match(alike[0], _Moved(document, alike[0], _top(alike[0]) - _top(code)))
    return _reloaded(document, code)


def definition(document: Document, code: CodeType) -> Function | None:
    """Return the `def` or the `lambda` of `code`, in the document that was found for it."""
    place = (code.co_name, document.first_line_of(code))
    return next((each for each in document.functions if place_of(each) == place), None)


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and all that is defined in it, in source order."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=256)
def codes_in(text: str) -> tuple[CodeType, ...]:
    try:
        with warnings.catch_warnings(action="ignore"):  # the real compile has warned already
            code = compile(text, "<text>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
    except (SyntaxError, ValueError):
        return ()
    return tuple(nested(code))


def place_of(function: Function) -> tuple[str, int]:
    """Return the name and the first line that the function's code has."""
    if isinstance(function, ast.Lambda):
        return "<lambda>", function.lineno
    return function.name, min([function.lineno, *(each.lineno for each in function.decorator_list)])


def _reloaded(document: Document, code: CodeType) -> Match | None:
    """Find a function that IPython 9's `%autoreload` has compiled alone, from line 1."""
    matches = list(_matches_alone(document, code))
    if len(matches) > 1:  # two classes have the same method, and only the function knows its own
        names = {each.__qualname__ for each in gc.get_referrers(code) if type(each) is FunctionType}
        matches.sort(key=lambda match: match.code.co_qualname not in names)
    return next(iter(matches), None)


def _matches_alone(document: Document, code: CodeType) -> Iterator[Match]:
    name = code.co_qualname.removeprefix(f"{_RELOADED_CLASS}.").partition(".")[0]
    for function in document.functions:
        if isinstance(function, ast.Lambda) or function.name != name:
            continue
        text = ast.unparse(function)
        if isinstance(document.parent(function), ast.ClassDef):
            text = f"class {_RELOADED_CLASS}:\n" + textwrap.indent(text, "    ")
        alone = itertools.dropwhile(lambda each: each.co_name != name, codes_in(text))
        in_file = _codes_of(document.compiled, place_of(function))
        for copy, own in zip(alone, in_file, strict=False):
            if _fingerprint(copy) == _fingerprint(code):
                yield Match(own, _Reloaded(document, own, function, Document(document.name, text)))


def _codes_of(text: str, place: tuple[str, int]) -> Iterator[CodeType]:
    for code in codes_in(text):
        if (code.co_name, code.co_firstlineno) == place:
            yield from nested(code)


class _View(Document):
    """A view is equal to its file and shares its tree, but takes the positions of other code."""

    def __init__(self, file: Document, own: CodeType) -> None:
        super().__init__(file.name, file.text, file.compiled, is_cell=file.is_cell)
        self.tree = file.tree
        self.functions = file.functions
        self._file = file
        self._own = own

    def first_line_of(self, code: CodeType) -> int:
        return self._own.co_firstlineno

    def __eq__(self, other: object) -> bool:
        return self._file is (other._file if isinstance(other, _View) else other)

    def __hash__(self) -> int:
        return hash(self._file)


class _Moved(_View):
    """This view is for a function that an edit above it has moved by `shift` lines."""

    def __init__(self, file: Document, own: CodeType, shift: int) -> None:
        super().__init__(file, own)
        self._shift = shift

    def node_at(
        self, line: int | None, end_line: int | None, column: int | None, end_column: int | None
    ) -> Located | None:
        if line is None or end_line is None:
            return None
        return self._file.node_at(line + self._shift, end_line + self._shift, column, end_column)

    def statement_on(self, compiled_line: int) -> ast.stmt | None:
        return self._file.statement_on(compiled_line + self._shift)


class _Reloaded(_View):
    """This view is for a function that was compiled from the text `alone`."""

    def __init__(self, file: Document, own: CodeType, function: ast.AST, alone: Document) -> None:
        super().__init__(file, own)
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


def _fingerprint(code: CodeType) -> object:
    """Return what tells two functions apart, wherever they stand and however they were compiled."""
    numbers = tuple(each for each in code.co_consts if isinstance(each, int | float))
    top = _top(code)
    positions = frozenset((line - top, end - top, *columns) for line, end, *columns in _spans(code))
    return code.co_name, code.co_names, code.co_varnames, numbers, positions


def _top(code: CodeType) -> int:
    return min(_spans(code), default=(code.co_firstlineno,))[0]


def _spans(code: CodeType) -> Iterator[tuple[int, int, int, int]]:
    # A function's first position has no columns. It is that of its decorators, if it kept them.
    for line, end, column, end_column in code.co_positions():
        if line and end and end_column:
            yield line, end, column or 0, end_column
