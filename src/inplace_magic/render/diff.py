"""A rewrite's changed lines: as a diff to read, and as stretches of new code to copy."""

from __future__ import annotations

import ast
import difflib
import io
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from inplace_magic.render.layout import Piece, Row, Style, visible, wrapped_code
from inplace_magic.report import EditedSource
from inplace_magic.source.document import split_lines

NEAR = 6  # changes with no more lines than this between them are copied as one
MOST_WIDENING = 12

Sign = Literal["-", "+", " "]
SIGN_STYLES: dict[Sign, Style] = {"-": "removed", "+": "added", " ": "faint"}


class DiffLine(NamedTuple):
    sign: Sign
    old: int  # line numbers, counted from 1
    new: int
    text: str


@dataclass
class Replacement:
    old: list[DiffLine]
    new: list[DiffLine]


def diff_rows(change: EditedSource, width: int) -> Iterator[Row]:
    lines = _compare(change)
    shown = [line for index, line in enumerate(lines) if _is_shown(lines, index)]
    texts = [visible(line.text) for line in shown]
    indent = min((len(text) - len(text.lstrip()) for text in texts if text.strip()), default=0)
    for line, text in zip(shown, texts, strict=True):
        number = line.old if line.sign == "-" else line.new
        yield from numbered(number, line.sign, text[indent:], width)


def numbered(number: int, sign: Sign, code: str, width: int) -> Iterator[Row]:
    for index, part in enumerate(wrapped_code(code, width - 7)):
        gutter = " " * 7 if index else f"{number:>4} {sign} "
        yield [Piece(gutter + part, SIGN_STYLES[sign])]


def replacements(change: EditedSource) -> Iterator[Replacement]:
    """Whole statements on both sides, so that the new ones can be pasted over the old."""
    lines = _compare(change)
    old, new = _continuations(change.before), _continuations(change.after)
    uncut = {i for i, at in enumerate(lines) if at.sign != "+" and at.old in old}
    uncut |= {i for i, at in enumerate(lines) if at.sign != "-" and at.new in new}
    groups: list[tuple[int, int]] = []
    for index in (index for index, line in enumerate(lines) if line.sign != " "):
        is_near = groups and index - groups[-1][1] <= NEAR
        groups.append((groups.pop()[0] if is_near else index, index + 1))
    widened: list[tuple[int, int]] = []
    for start, end in (_to_whole_statements(lines, uncut, *group) for group in groups):
        while widened and start < widened[-1][1]:
            first, last = widened.pop()
            start, end = min(start, first), max(end, last)
        widened.append((start, end))
    return (_replacement(lines[start:end]) for start, end in widened)


def _compare(change: EditedSource) -> list[DiffLine]:
    before, after = (
        [line.rstrip("\r\n") for line in split_lines(t)] for t in (change.before, change.after)
    )
    lines = []
    matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        if tag == "equal":
            shift = new_start - start
            lines += [DiffLine(" ", i + 1, i + 1 + shift, before[i]) for i in range(start, end)]
        else:
            lines += [DiffLine("-", i + 1, new_start, before[i]) for i in range(start, end)]
            lines += [DiffLine("+", start, i + 1, after[i]) for i in range(new_start, new_end)]
    return lines


def _is_shown(lines: list[DiffLine], index: int) -> bool:
    """An unchanged line is shown where it says where an inserted one goes, or what one passes."""
    if lines[index].sign != " " or [line.sign for line in lines[index + 1 : index + 2]] == ["+"]:
        return True
    added = {line.text for line in lines[max(index - NEAR, 0) : index] if line.sign == "+"}
    return any(line.sign == "-" and line.text in added for line in lines[index : index + NEAR])


def _replacement(lines: list[DiffLine]) -> Replacement:
    return Replacement(*([line for line in lines if line.sign != sign] for sign in "+-"))


def _continuations(text: str) -> set[int]:
    """The numbers of the lines that carry on a statement."""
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
    lines: list[DiffLine], uncut: set[int], start: int, end: int
) -> tuple[int, int]:
    """`uncut` are the indices before which the lines may not be parted."""
    for added in range(MOST_WIDENING + 1):
        for above in range(min(added, start), -1, -1):
            first, last = start - above, end + added - above
            found = _replacement(lines[first:last])
            if uncut.isdisjoint((first, last)) and _is_code(found.old) and _is_code(found.new):
                return first, last
    return start, end


def _is_code(lines: list[DiffLine]) -> bool:
    text = "\n".join(line.text for line in lines).lstrip("\n")
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(ast.parse("if True:\n" * text[:1].isspace() + text).body)
    except SyntaxError:
        return False
