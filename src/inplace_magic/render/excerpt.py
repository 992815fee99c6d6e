"""Draws a finding's code with its marks, and its picture of memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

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

LEAST_LABEL_ROOM = 36
MAP_MARGIN = 9
_ROLE_STYLES: dict[Role, Style] = {"write": "bad", "save": "save", "cause": "caution"}
_MAP_SIGNS: dict[str, tuple[str, Style]] = {
    "s": ("saved", "save"),
    "w": ("written", "caution"),
    "x": ("saved and written", "bad"),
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


def excerpt(finding: Finding, home: str, width: int) -> Iterator[Row]:
    marks = list(dict.fromkeys(finding.marks))
    # A mark with no label only shows its line: here, the one that opens a longer statement.
    marks += [Mark(mark.file, *mark.opening, 0, 0, "call", "") for mark in marks if mark.opening]
    files = sorted(dict.fromkeys(mark.file for mark in marks), key=lambda file: file == home)
    for file in files:
        if files != [home]:
            yield from heading(file, width)
        yield from _source([mark for mark in marks if mark.file == file], width)
    yield from _installed_lines(finding, width)


def _installed_lines(finding: Finding, width: int) -> Iterator[Row]:
    """Show where an installed package saved or wrote. For PyTorch itself, the marks say enough."""
    sides: dict[Role, list[Place]] = {"save": finding.saves, "write": finding.writes}
    last_file = None
    for role, places in sides.items():
        inside = places[0].inside if places else None
        if inside is None or inside.package == "torch":
            continue
        if inside.file != last_file:
            release = " ".join(filter(None, [inside.package, inside.version]))
            yield from heading(f"{release or 'installed code'}: {inside.file}", width)
        last_file, code = inside.file, inside.code
        mark = Mark(inside.file, inside.line, code, 0, len(code), role, f"the {role} is here")
        yield from _source([mark], width)


def _source(marks: list[Mark], width: int) -> Iterator[Row]:
    indent = min(indent_of(visible(mark.text)) for mark in marks)
    for number in sorted({mark.line for mark in marks}):
        on_line = [mark for mark in marks if mark.line == number]
        text = visible(on_line[0].text)[indent:]
        yield from _marked_line(number, text, _underlines(on_line, indent), width - GUTTER_WIDTH)


def _underlines(marks: list[Mark], indent: int) -> list[_Underline]:
    by_label: dict[str, _Underline] = {}
    for mark in marks:
        if mark.label:
            start, end = (len(visible(mark.text[:at])) - indent for at in (mark.start, mark.end))
            underline = by_label.setdefault(mark.label, _Underline(mark.role, mark.label, []))
            underline.spans.append((start, end))
    return list(by_label.values())


def _marked_line(number: int, text: str, underlines: list[_Underline], room: int) -> Iterator[Row]:
    """Draw one line and its marks. A long line wraps, and each piece has its own marks below."""
    for begin, end in stretches(text, room, is_code=True):
        code = text[begin:end].rstrip()
        yield [GUTTER if begin else Piece(f"{number:>4} │ ", "faint"), Piece(code)]
        # Marks that go on in the next piece come last, and get their label there.
        for underline in sorted(underlines, key=lambda each: max(each.spans)[1] > end):
            if signs := underline.beneath(code, begin):
                is_last = max(stop for _, stop in underline.spans) <= end or end == len(text)
                style = _ROLE_STYLES.get(underline.role, "faint")
                label = visible(underline.label) if is_last else ""
                for row in _labelled(signs, label, room):
                    yield [GUTTER, Piece(row, style)]


def _labelled(signs: str, label: str, room: int) -> Iterator[str]:
    """Put the label beside the signs if there is room, and else below them."""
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
    counts = f"{picture.saved:,} saved, {picture.written:,} written, {picture.both or 'none'} both"
    name = f"`{picture.name}`" if picture.name else "The shared memory"
    return f"{name} ({shape}): {counts}" + (f"; {picture.scale}" if picture.scale else "")


def map_rows(picture: MemoryMap, width: int) -> Iterator[Row]:
    margin = Piece(" " * MAP_MARGIN)
    for row in picture.rows:
        yield [margin, *(Piece(f"{sign} ", _MAP_SIGNS[sign][1]) for sign in row)]
    used = "".join(picture.rows)
    legend = "   ".join(f"{sign} {word}" for sign, (word, _) in _MAP_SIGNS.items() if sign in used)
    for words in wrapped(f"({legend})", width - MAP_MARGIN):
        yield [margin, Piece(words, "faint")]
