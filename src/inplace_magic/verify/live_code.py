"""Lets an edit to a function reach the objects that already use it."""

from __future__ import annotations

import ast
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType

from inplace_magic.source.document import Document
from inplace_magic.source.registry import SOURCES
from inplace_magic.source.variables import live_instances


def compile_document(document: Document, filename: str) -> CodeType:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(document.compiled, filename, "exec", flags, dont_inherit=True)
    return code


@contextmanager
def swapped(original: Document, edited: CodeType) -> Iterator[None]:
    """Gives the live functions of `original` their code from `edited`."""
    new = dict(_numbered(edited))
    by_position = {
        (code.co_qualname, code.co_firstlineno): new.get(key)
        for key, code in _numbered(compile_document(original, "<original>"))
    }
    swaps: list[tuple[FunctionType, CodeType]] = []
    try:
        for function in live_instances(FunctionType):
            old = function.__code__
            code = by_position.get((old.co_qualname, old.co_firstlineno))
            fits = code is not None and code.co_freevars == old.co_freevars
            if code and fits and SOURCES.document(old.co_filename) is original:
                swaps.append((function, old))
                function.__code__ = code
        yield
    finally:
        for function, old in swaps:
            function.__code__ = old


def _numbered(module: CodeType) -> Iterator[tuple[tuple[str, int], CodeType]]:
    """Each function's code, keyed by its name and how many of that name came before it."""
    seen: Counter[str] = Counter()
    waiting = [module]
    while waiting:
        code = waiting.pop()
        yield (code.co_qualname, seen[code.co_qualname]), code
        seen[code.co_qualname] += 1
        waiting += reversed([c for c in code.co_consts if isinstance(c, CodeType)])
