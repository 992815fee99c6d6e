"""Rows of styled text, and wrapping that splits no name. Text and HTML are both made of these."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rich.cells import cell_len

from inplace_magic.source.document import BYTE_ORDER_MARK

Style = Literal["", "faint", "strong", "bad", "good", "save", "caution", "added", "removed"]
GLUE = "\ue000"  # a space at which a row does not break

# Each control character becomes one visible character, so that columns stay where they are.
_VISIBLE = {code: 0x2400 + code for code in range(0x20) if code != 9} | dict.fromkeys(
    [*range(0x7F, 0xA0), 0x2028, 0x2029, *range(0x202A, 0x202F), *range(0x2066, 0x206A)], 0xFFFD
)
# A row breaks at a space if it can, else inside a call, and else between any two words.
_BREAKS = [
    re.compile(r"(?<= )(?=\S)"),
    re.compile(rf"(?<=[(,{GLUE}])(?=[^\s)])|(?<=[)\]])(?=\.\w)"),
    re.compile(r"(?<=\W)(?=\w)|(?=[\u2e80-\ud7ff])"),
]
_CODE_BREAK = re.compile(r"(?<= )(?=\S)|(?<=[)\]])(?=\.\w)")


class Piece(NamedTuple):
    text: str
    style: Style = ""


Row = list[Piece]
GUTTER = Piece("     │ ", "faint")
GUTTER_WIDTH = len(GUTTER.text)  # a line number and the sign or bar after it


def visible(text: str, tab: str = "    ") -> str:
    """Return the user's text with escape codes made harmless."""
    return text.translate(_VISIBLE).replace("\t", tab).replace(BYTE_ORDER_MARK, "")


def glued(text: str) -> str:
    return text.replace(" ", GLUE)


def indent_of(text: str) -> int:
    return len(text) - len(text.lstrip())


def width_of(row: Row) -> int:
    return sum(cell_len(piece.text) for piece in row)


def stretches(text: str, room: int, *, is_code: bool = False) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each row's share of `text`. A name too long to fit sticks out."""
    start = 0
    while cell_len(text[start : start + 2 * room].rstrip()) > room:
        end = (is_code and _break_in_code(text, start, room)) or _break_after(text, start, room)
        if end == len(text):
            break
        yield start, end
        start = end
    yield start, len(text)


def _earliest_break(text: str, start: int) -> int:
    return start + indent_of(text[start:]) + 1


def _fitting(pattern: re.Pattern[str], text: str, start: int, room: int) -> list[int]:
    """Return the places where `pattern` lets a row that begins at `start` end."""
    matches = pattern.finditer(text, _earliest_break(text, start), start + room + 2)
    ends = (match.start() for match in matches)
    return [end for end in ends if cell_len(text[start:end].rstrip()) <= room]


def _break_in_code(text: str, start: int, room: int) -> int | None:
    """Choose a break in the second half of the row, inside as few brackets as possible."""

    def depth(end: int) -> int:
        return sum(map(text[start:end].count, "([")) - sum(map(text[start:end].count, ")]"))

    ends = [end for end in _fitting(_CODE_BREAK, text, start, room) if end - start > room // 2]
    return min(reversed(ends), key=depth, default=None)


def _break_after(text: str, start: int, room: int) -> int:
    for pattern in _BREAKS:
        if ends := _fitting(pattern, text, start, room):
            return ends[-1]
    later = _BREAKS[-1].search(text, _earliest_break(text, start))
    return later.start() if later else len(text)


def wrapped(text: str, room: int) -> list[str]:
    """Wrap prose. Code between backticks stays on one row if it can."""
    text = re.sub(r"`[^`]*`", lambda code: glued(code[0]), text)
    rows = (text[start:end] for start, end in stretches(text, max(room, 1)))
    return [row.rstrip().replace(GLUE, " ") for row in rows]


def wrapped_code(text: str, room: int) -> list[str]:
    """Wrap a line of code. Later rows are indented further than the first."""
    _, first_end = next(stretches(text, room, is_code=True))
    rows = [text[:first_end].rstrip()]
    if rest := text[first_end:]:
        indent = " " * (indent_of(text) + 2)
        for start, end in stretches(rest, max(room - len(indent), 1), is_code=True):
            rows.append(indent + rest[start:end].rstrip())
    return rows


def hanging(prefix: Piece, body: Piece, width: int, again: str = "") -> list[Row]:
    """Wrap `body` beneath itself, to the right of `prefix`. `again` starts the later rows."""
    indent = cell_len(prefix.text)
    later = Piece(again.ljust(indent), prefix.style)
    return [
        [later if index else prefix, Piece(part, body.style)]
        for index, part in enumerate(wrapped(visible(body.text), width - indent))
    ]


def heading(words: str, width: int) -> list[Row]:
    return hanging(Piece("     ┌ ", "faint"), Piece(words, "faint"), width)
