"""Lets an edit to a function reach the objects that already use it."""

from __future__ import annotations

import ast
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType

from inplace_magic.source.code_objects import nested
from inplace_magic.source.document import Document
from inplace_magic.source.live_objects import live_instances
from inplace_magic.source.registry import SOURCES


def compile_document(document: Document, filename: str) -> CodeType:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(document.compiled, filename, "exec", flags, dont_inherit=True)
    return code


def replacements(
    original: Document, edited: CodeType, is_original: Callable[[Document | None], bool]
) -> list[tuple[FunctionType, CodeType]]:
    """Return the live functions of `original`, each with its code from `edited`."""
    new = dict(_numbered(edited))
    by_position = {
        (code.co_qualname, code.co_firstlineno): new.get(key)
        for key, code in _numbered(compile_document(original, "<original>"))
    }
    found = []
    for function in live_instances(FunctionType):
        old = function.__code__
        code = by_position.get((old.co_qualname, old.co_firstlineno))
        if code and code.co_freevars == old.co_freevars and is_original(SOURCES.document_of(old)):
            found.append((function, code))
    return found


@contextmanager
def swapped(original: Document, edited: CodeType) -> Iterator[None]:
    """Give the live functions of `original` their code from `edited`, until the block ends."""
    swaps: list[tuple[FunctionType, CodeType]] = []
    try:
        for function, code in replacements(original, edited, lambda found: found is original):
            swaps.append((function, function.__code__))
            function.__code__ = code
        yield
    finally:
        for function, old in swaps:
            function.__code__ = old


def _numbered(module: CodeType) -> Iterator[tuple[tuple[str, int], CodeType]]:
    """Yield each function's code, keyed by its name and how many of that name came before it."""
    seen: Counter[str] = Counter()
    for code in nested(module):
        yield (code.co_qualname, seen[code.co_qualname]), code
        seen[code.co_qualname] += 1
