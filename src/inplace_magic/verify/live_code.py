"""Lets an edit to a function reach the objects that already use it."""

from __future__ import annotations

import ast
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType

from inplace_magic.source import code_objects
from inplace_magic.source.document import Document
from inplace_magic.source.live_objects import live_instances
from inplace_magic.source.registry import SOURCES

Swap = tuple[FunctionType, CodeType]
_Key = tuple[str, int]  # a function's qualified name, and how many of that name came before it


def compile_document(document: Document, filename: str) -> CodeType:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(document.compiled, filename, "exec", flags, dont_inherit=True)
    return code


def live_functions(like: Document) -> Iterator[tuple[FunctionType, Document]]:
    """Yield the user's functions that are named as one in `like`, each with its own document."""
    names = {code.co_name for code in code_objects.codes_in(like.compiled)}
    for function in live_instances(FunctionType):
        code = function.__code__
        if code.co_name in names and (document := SOURCES.document_of(code)):
            yield function, document


def replacements(original: Document, edited: CodeType) -> list[Swap]:
    """Return the live functions that run code of `original`, each with its code from `edited`.

    The file of such a function may have been edited or reloaded since, and its cell run again.
    """
    running = (
        function
        for function, document in live_functions(original)
        if _is_version_of(original, document) and code_objects.find(original, function.__code__)
    )
    return with_new_code(((function, original) for function in running), edited)


def with_new_code(
    functions: Iterable[tuple[FunctionType, Document]], edited: CodeType
) -> list[Swap]:
    """Pair each function with the code in `edited` that takes the place it had in its document."""
    new = {key: code for code, key in _keys(code_objects.nested(edited))}
    swaps = []
    for function, document in functions:
        code = new.get(_key_in(document, function))
        has_namesake = code is not None and (code.co_qualname, 1) in new
        is_sure = not has_namesake or code_objects.find(document, function.__code__)
        if code and is_sure and code.co_freevars == function.__code__.co_freevars:
            swaps.append((function, code))
    return swaps


def swap(swaps: list[Swap]) -> list[Swap]:
    """Give the functions their new code, and return the swaps that undo this."""
    before = [(function, function.__code__) for function, _ in swaps]
    for function, code in swaps:
        function.__code__ = code
    return before


@contextmanager
def swapped(original: Document, edited: CodeType) -> Iterator[None]:
    """Give the live functions of `original` their code from `edited`, until the block ends."""
    before = swap(replacements(original, edited))
    try:
        yield
    finally:
        swap(before)


def _is_version_of(original: Document, other: Document) -> bool:
    is_same_cell = other.is_cell and other.text.rstrip() == original.text.rstrip()
    return is_same_cell or other.name == original.name


def _key_in(document: Document, function: FunctionType) -> _Key:
    match = code_objects.find(document, function.__code__)
    keys = _keys(code_objects.codes_in(document.compiled))
    found = (key for code, key in keys if match and code is match.code)
    return next(found, (function.__qualname__, 0))


def _keys(codes: Iterable[CodeType]) -> Iterator[tuple[CodeType, _Key]]:
    seen: Counter[str] = Counter()
    for code in codes:
        yield code, (code.co_qualname, seen[code.co_qualname])
        seen[code.co_qualname] += 1
