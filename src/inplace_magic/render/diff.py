"""Shows a rewrite's edited lines: as a diff to read, and as stretches of new code to copy."""

from __future__ import annotations

import ast
import io
import itertools
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from inplace_magic.render.layout import (
    GUTTER_WIDTH,
    Piece,
    Row,
    Style,
    indent_of,
    visible,
    wrapped_code,
)
from inplace_magic.report import EditedSource
from inplace_magic.source import line_diff
from inplace_magic.source.document import split_lines

NEAR = 6  # edits with no more lines than this between them are copied as one
MOST_WIDENING = 12  # lines that may be added to an edit to make it whole statements

Span = tuple[int, int]  # a start and an end among the lines of a diff
Sign = Literal["-", "+", " "]
SIGN_STYLES: dict[Sign, Style] = {"-": "removed", "+": "added", " ": "faint"}


class DiffLine(NamedTuple):
    sign: Sign
    old: int  # line numbers, counted from 1
    new: int
    text: str


@dataclass
class Replacement:
    """A replacement holds whole statements, so that the new ones can be pasted over the old."""

    old: list[DiffLine]
    new: list[DiffLine]


def diff_rows(source: EditedSource, width: int) -> Iterator[Row]:
    lines = _compare(source)
    shown = [line for index, line in enumerate(lines) if _is_shown(lines, index)]
    texts = [visible(line.text) for line in shown]
    indent = min((indent_of(text) for text in texts if text.strip()), default=0)
    for number, line, text in zip(_editor_numbers(shown), shown, texts, strict=True):
        yield from _numbered(number, line.sign, text[indent:], width)


def _editor_numbers(lines: list[DiffLine]) -> Iterator[str]:
    """Number lines as the editor does now. A new line gets that of the line that it replaces."""
    removed: set[int] = set()
    for (sign, old), run in itertools.groupby(lines, key=lambda line: (line.sign, line.old)):
        if sign == "-":
            removed.add(old)
        for offset, _ in enumerate(run, 1):
            if sign != "+":
                yield str(old)
            else:  # it follows the line `old`, and the lines that it replaces have been listed
                yield str(old + offset) if old + offset in removed else ""


def _numbered(number: str, sign: Sign, code: str, width: int) -> Iterator[Row]:
    for index, part in enumerate(wrapped_code(code, width - GUTTER_WIDTH)):
        gutter = " " * GUTTER_WIDTH if index else f"{number:>4} {sign} "
        yield [Piece(gutter + part, SIGN_STYLES[sign])]


def replacements(source: EditedSource) -> list[Replacement]:
    lines = _compare(source)
    mid_statement = _mid_statement(lines, source)
    widened = (_to_whole_statements(lines, mid_statement, *span) for span in _edited_spans(lines))
    return [_replacement(lines[start:end]) for start, end in _merged(widened)]


def _edited_spans(lines: list[DiffLine]) -> list[Span]:
    spans: list[Span] = []
    for index, line in enumerate(lines):
        if line.sign == " ":
            continue
        start = index
        if spans and index - spans[-1][1] <= NEAR:
            start, _ = spans.pop()
        spans.append((start, index + 1))
    return spans


def _merged(spans: Iterable[Span]) -> list[Span]:
    """Join the spans that overlap."""
    merged: list[Span] = []
    for start, end in spans:
        while merged and start < merged[-1][1]:
            earlier_start, earlier_end = merged.pop()
            start, end = min(start, earlier_start), max(end, earlier_end)
        merged.append((start, end))
    return merged


def _compare(source: EditedSource) -> list[DiffLine]:
    before = [line.rstrip("\r\n") for line in split_lines(source.before)]
    after = [line.rstrip("\r\n") for line in split_lines(source.after)]
    lines = []
    for tag, start, end, new_start, new_end in line_diff.opcodes(before, after):
        if tag == "equal":
            shift = new_start - start
            lines += [DiffLine(" ", i + 1, i + 1 + shift, before[i]) for i in range(start, end)]
        else:
            lines += [DiffLine("-", i + 1, new_start, before[i]) for i in range(start, end)]
            lines += [DiffLine("+", start, i + 1, after[i]) for i in range(new_start, new_end)]
    return lines


def _is_shown(lines: list[DiffLine], index: int) -> bool:
    """Show an unedited line only where an insertion follows it, or a moved line passes it."""
    is_above_insertion = index + 1 < len(lines) and lines[index + 1].sign == "+"
    if lines[index].sign != " " or is_above_insertion:
        return True
    added = {line.text for line in lines[max(index - NEAR, 0) : index] if line.sign == "+"}
    return any(line.sign == "-" and line.text in added for line in lines[index : index + NEAR])


def _replacement(lines: list[DiffLine]) -> Replacement:
    old = [line for line in lines if line.sign != "+"]
    new = [line for line in lines if line.sign != "-"]
    return Replacement(old, new)


def _mid_statement(lines: list[DiffLine], source: EditedSource) -> set[int]:
    """Return the indices of the lines that carry on a statement, before or after the rewrite."""
    old, new = _continuations(source.before), _continuations(source.after)
    return {
        index
        for index, line in enumerate(lines)
        if (line.sign != "+" and line.old in old) or (line.sign != "-" and line.new in new)
    }


def _continuations(text: str) -> set[int]:
    """Return the numbers of the lines that carry on a statement."""
    found: set[int] = set()
    first = None
    with suppress(tokenize.TokenError, SyntaxError):  # IPython's own syntax
        for token in tokenize.generate_tokens(io.StringIO(text, newline=None).readline):
            if token.type == tokenize.NEWLINE:
                found.update(range((first or token.start[0]) + 1, token.start[0] + 1))
                first = None
            elif token.string.strip() and token.type != tokenize.COMMENT:
                first = first or token.start[0]
    return found


def _to_whole_statements(
    lines: list[DiffLine], mid_statement: set[int], start: int, end: int
) -> Span:
    """Widen a span by as few lines as make both of its sides whole statements."""
    for added in range(MOST_WIDENING + 1):
        for above in range(min(added, start), -1, -1):
            first, last = start - above, end + added - above
            found = _replacement(lines[first:last])
            cuts_statement = first in mid_statement or last in mid_statement
            if not cuts_statement and _is_code(found.old) and _is_code(found.new):
                return first, last
    return start, end


def _is_code(lines: list[DiffLine]) -> bool:
    text = "\n".join(line.text for line in lines).lstrip("\n")
    if text[:1].isspace():
        text = "if True:\n" + text
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(ast.parse(text).body)
    except SyntaxError:
        return False
