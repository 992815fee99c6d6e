"""Rows of styled text, and wrapping that splits no name. Text and HTML are both made of these."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rich.cells import cell_len

from inplace_magic.source.document import BYTE_ORDER_MARK

Style = Literal["", "faint", "strong", "bad", "good", "save", "cause", "added", "removed"]
GLUE = "\ue000"  # a space at which a row does not break

# One visible character for each control character, so that columns stay where they are.
_VISIBLE = {code: 0x2400 + code for code in range(0x20) if code != 9} | dict.fromkeys(
    [*range(0x7F, 0xA0), 0x2028, 0x2029, *range(0x202A, 0x202F), *range(0x2066, 0x206A)], 0xFFFD
)
# Where a row may break, best first: at a space, inside a call, between any two words.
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


def visible(text: str, tab: str = "    ") -> str:
    """The user's text with escape codes made harmless."""
    return text.translate(_VISIBLE).replace("\t", tab).replace(BYTE_ORDER_MARK, "")


def glued(text: str) -> str:
    return text.replace(" ", GLUE)


def width_of(row: Row) -> int:
    return sum(cell_len(piece.text) for piece in row)


def stretches(text: str, room: int, *, is_code: bool = False) -> Iterator[tuple[int, int]]:
    """The start and end of each row's share of `text`. A name longer than `room` sticks out."""
    start = 0
    while cell_len(text[start : start + 2 * room].rstrip()) > room:
        end = (is_code and _break_in_code(text, start, room)) or _break_after(text, start, room)
        if end == len(text):
            break
        yield start, end
        start = end
    yield start, len(text)


def _fitting(pattern: re.Pattern[str], text: str, start: int, room: int) -> list[int]:
    first = len(text) - len(text[start:].lstrip()) + 1
    ends = (match.start() for match in pattern.finditer(text, first, start + room + 2))
    return [end for end in ends if cell_len(text[start:end].rstrip()) <= room]


def _break_in_code(text: str, start: int, room: int) -> int | None:
    """Within as few brackets as can be."""

    def depth(end: int) -> int:
        return sum(map(text[start:end].count, "([")) - sum(map(text[start:end].count, ")]"))

    ends = [end for end in _fitting(_CODE_BREAK, text, start, room) if end - start > room // 2]
    return min(reversed(ends), key=depth, default=None)


def _break_after(text: str, start: int, room: int) -> int:
    for pattern in _BREAKS:
        if ends := _fitting(pattern, text, start, room):
            return ends[-1]
    later = _BREAKS[-1].search(text, len(text) - len(text[start:].lstrip()) + 1)
    return later.start() if later else len(text)


def wrapped(text: str, room: int) -> list[str]:
    """Code between backticks stays on one row if it can."""
    text = re.sub(r"`[^`]*`", lambda code: glued(code[0]), text)
    return [text[a:b].rstrip().replace(GLUE, " ") for a, b in stretches(text, max(room, 1))]


def wrapped_code(text: str, room: int) -> list[str]:
    """Later rows are indented further than the first."""
    _, end = next(stretches(text, room, is_code=True))
    indent, rest = " " * (len(text) - len(text.lstrip()) + 2), text[end:]
    later = stretches(rest, max(room - len(indent), 1), is_code=True) if rest else ()
    return [text[:end].rstrip(), *(indent + rest[a:b].rstrip() for a, b in later)]


def hanging(prefix: Piece, body: Piece, width: int, again: str = "") -> list[Row]:
    """`body` wraps beneath itself, to the right of `prefix`. `again` starts the later rows."""
    indent = cell_len(prefix.text)
    later = Piece(again.ljust(indent), prefix.style)
    return [
        [later if index else prefix, Piece(part, body.style)]
        for index, part in enumerate(wrapped(visible(body.text), width - indent))
    ]


def heading(words: str, width: int) -> list[Row]:
    return hanging(Piece("     ┌ ", "faint"), Piece(words, "faint"), width)
