"""Draws a finding's code with its marks, and its picture of memory."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rich.cells import cell_len

from inplace_magic.render.layout import (
    GUTTER,
    GUTTER_WIDTH,
    Piece,
    Row,
    Style,
    heading,
    indent_of,
    stretches,
    visible,
    wrapped,
)
from inplace_magic.report import Finding, Mark, MemoryMap, Place, Role
from inplace_magic.words import quoted

LEAST_LABEL_ROOM = 36
MAP_MARGIN = 9
_ROLE_STYLES: dict[Role, Style] = {"write": "bad", "save": "save", "cause": "caution"}
_MAP_SIGNS: dict[str, tuple[str, Style]] = {
    "s": ("kept", "save"),
    "w": ("written", "caution"),
    "x": ("kept and written", "bad"),
    "/": ("some of each", "strong"),
    ".": ("neither", "faint"),
}


@dataclass
class _Underline:
    """An underline joins the marks of one line that have the same label."""

    role: Role
    label: str
    spans: list[tuple[int, int]]

    def beneath(self, text: str, begin: int) -> str:
        """Return the signs for `text`, a piece of the line that starts at column `begin`."""
        sign = "^" if self.role == "write" else "-"
        signs = ""
        for column, letter in enumerate(text, begin):
            is_marked = any(start <= column < end for start, end in self.spans)
            signs += (sign if is_marked else " ") * cell_len(letter)
        return signs.rstrip()


class Label(NamedTuple):
    signs: str
    words: str
    style: Style


class Stretch(NamedTuple):
    """A stretch is as much of a line of code as fits one row, with the marks beneath it."""

    code: str
    labels: list[Label]


class MarkedLine(NamedTuple):
    number: int
    stretches: list[Stretch]


def marked_lines(finding: Finding, home: str, width: int) -> Iterator[MarkedLine | str]:
    """Yield the lines of a finding in the order of their source, and the title of each source."""
    marks = list(dict.fromkeys(finding.marks))
    # A mark with no label only shows its line: here, another one of the same statement.
    marks += [Mark(mark.file, *line, 0, 0, "call", "") for mark in marks for line in mark.context]
    files = sorted(dict.fromkeys(mark.file for mark in marks), key=lambda file: file == home)
    for file in files:
        if files != [home]:
            yield file
        yield from _source([mark for mark in marks if mark.file == file], width)
    yield from _installed_lines(finding, width)


def excerpt(finding: Finding, home: str, width: int) -> Iterator[Row]:
    for line in marked_lines(finding, home, width):
        if isinstance(line, str):
            yield from heading(line, width)
            continue
        for index, (code, labels) in enumerate(line.stretches):
            yield [GUTTER if index else line_number(line.number), Piece(code.rstrip())]
            for label in labels:
                rows = label_rows(label, width - GUTTER_WIDTH)
                yield from ([GUTTER, Piece(row, label.style)] for row in rows)


def line_number(number: int) -> Piece:
    return Piece(f"{number:>4} │ ", "faint")


def _installed_lines(finding: Finding, width: int) -> Iterator[MarkedLine | str]:
    """Show where an installed package saved or wrote. For PyTorch itself, the marks say enough."""
    sides: dict[Role, list[Place]] = {"save": finding.saves, "write": finding.writes}
    last_file = None
    for role, places in sides.items():
        inside = places[0].inside if places else None
        if inside is None or inside.package == "torch":
            continue
        if inside.file != last_file:
            release = " ".join(filter(None, [inside.package, inside.version]))
            within = inside.file.rpartition(f"site-packages{os.sep}")[2]
            yield f"{release or 'installed code'}: {within}"
        last_file, code = inside.file, inside.code
        label = "it is kept here" if role == "save" else "the write is here"
        yield from _source([Mark(inside.file, inside.line, code, 0, len(code), role, label)], width)


def _source(marks: list[Mark], width: int) -> Iterator[MarkedLine]:
    indent = min((indent_of(visible(mark.text)) for mark in marks if mark.text.strip()), default=0)
    for number in sorted({mark.line for mark in marks}):
        on_line = [mark for mark in marks if mark.line == number]
        text, underlines = visible(on_line[0].text)[indent:], _underlines(on_line, indent)
        yield MarkedLine(number, list(_stretches(text, underlines, width - GUTTER_WIDTH)))


def _underlines(marks: list[Mark], indent: int) -> list[_Underline]:
    by_label: dict[str, _Underline] = {}
    for mark in marks:
        if mark.label:
            start, end = (len(visible(mark.text[:at])) - indent for at in (mark.start, mark.end))
            underline = by_label.setdefault(mark.label, _Underline(mark.role, mark.label, []))
            underline.spans.append((start, end))
    return list(by_label.values())


def _stretches(text: str, underlines: list[_Underline], room: int) -> Iterator[Stretch]:
    for begin, end in stretches(text, room, is_code=True):
        code, labels = text[begin:end], []
        # Marks that go on in the next stretch come last, and get their words there.
        for underline in sorted(underlines, key=lambda each: max(each.spans)[1] > end):
            if signs := underline.beneath(code.rstrip(), begin):
                is_last = max(stop for _, stop in underline.spans) <= end or end == len(text)
                words = visible(underline.label) if is_last else ""
                labels.append(Label(signs, words, _ROLE_STYLES.get(underline.role, "faint")))
        yield Stretch(code, labels)


def label_rows(marked: Label, room: int) -> Iterator[str]:
    """Put the label beside the signs if there is room, and else below them."""
    signs, label, _ = marked
    indent = len(signs) + 1
    beside = wrapped(label, room - indent)
    is_roomy = room - indent >= min(cell_len(label), LEAST_LABEL_ROOM)
    if label and is_roomy and all(cell_len(words) <= room - indent for words in beside):
        yield f"{signs} {beside[0]}"
        yield from (" " * indent + words for words in beside[1:])
        return
    yield signs
    indent = max(0, min(indent_of(signs), room - cell_len(label)))
    yield from (" " * indent + words for words in wrapped(label, room - indent) if words)


def map_title(picture: MemoryMap) -> str:
    shape = "×".join(map(str, picture.shape))
    title = f"The elements of {quoted(picture.name, 'the shared memory')} ({shape})"
    return f"{title}; {picture.scale}:" if picture.scale else f"{title}:"


def map_rows(picture: MemoryMap, width: int) -> Iterator[Row]:
    margin = Piece(" " * MAP_MARGIN)
    for row in picture.rows:
        yield [margin, *(Piece(f"{sign} ", _MAP_SIGNS[sign][1]) for sign in row)]
    used = "".join(picture.rows)
    legend = "   ".join(f"{sign} {word}" for sign, (word, _) in _MAP_SIGNS.items() if sign in used)
    for words in wrapped(f"({legend})", width - MAP_MARGIN):
        yield [margin, Piece(words, "faint")]
