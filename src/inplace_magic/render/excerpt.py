"""A finding's code with its marks, and its picture of memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from rich.cells import cell_len

from inplace_magic.render.layout import Piece, Row, Style, heading, stretches, visible, wrapped
from inplace_magic.report import Finding, Inside, Mark, MemoryMap, Role

GUTTER = Piece("     │ ", "faint")
LEAST_LABEL_ROOM = 36
_ROLE_STYLES: dict[Role, Style] = {"write": "bad", "save": "save", "cause": "cause"}
_MAP_SIGNS: dict[str, tuple[str, Style]] = {
    "s": ("saved", "save"),
    "w": ("written", "cause"),
    "x": ("saved and written", "bad"),
    "/": ("some of each", "strong"),
    ".": ("neither", "faint"),
}


@dataclass
class _Underline:
    role: Role
    label: str
    spans: list[tuple[int, int]]

    def beneath(self, text: str, begin: int) -> str:
        """The marks for `text`, a piece of the line that starts at column `begin`."""
        sign = "^" if self.role == "write" else "-"
        marked = (any(a <= at < b for a, b in self.spans) for at in itertools.count(begin))
        pairs = zip(text, marked, strict=False)
        return "".join((sign if on else " ") * cell_len(letter) for letter, on in pairs).rstrip()


def excerpt(finding: Finding, home: str, width: int) -> Iterator[Row]:
    marks = list(dict.fromkeys(finding.marks))
    marks += [Mark(m.file, *m.opening, 0, 0, "call", "") for m in marks if m.opening]
    files = sorted(dict.fromkeys(mark.file for mark in marks), key=lambda file: file == home)
    for file in files:
        if files != [home]:
            yield from heading(file, width)
        yield from _source([mark for mark in marks if mark.file == file], width)
    yield from _installed_lines(finding, width)


def _installed_lines(finding: Finding, width: int) -> Iterator[Row]:
    """PyTorch's own lines are left to the JSON: the marks have named its module or optimizer."""
    sides: tuple[tuple[Role, list[Inside | None]], ...] = (
        ("save", [place.inside for place in finding.saves[:1]]),
        ("write", [place.inside for place in finding.writes[:1]]),
    )
    shown = None
    for role, found in sides:
        for inside in (each for each in found if each and each.package != "torch"):
            if inside.file != shown:
                release = " ".join(filter(None, [inside.package, inside.version]))
                yield from heading(f"{release or 'installed code'}: {inside.file}", width)
            shown = inside.file
            code = inside.code
            mark = Mark(shown, inside.line, code, 0, len(code), role, f"the {role} is here")
            yield from _source([mark], width)


def _source(marks: list[Mark], width: int) -> Iterator[Row]:
    indent = min(len(visible(m.text)) - len(visible(m.text).lstrip()) for m in marks)
    for number, group in itertools.groupby(sorted(marks, key=lambda m: m.line), lambda m: m.line):
        on_line = list(group)
        alike: dict[str, _Underline] = {}
        for mark in (mark for mark in on_line if mark.label):
            start, end = (len(visible(mark.text[:at])) - indent for at in (mark.start, mark.end))
            underline = alike.setdefault(mark.label, _Underline(mark.role, mark.label, []))
            underline.spans.append((start, end))
        text = visible(on_line[0].text)[indent:]
        yield from _marked_line(number, text, list(alike.values()), width - len(GUTTER.text))


def _marked_line(number: int, text: str, underlines: list[_Underline], room: int) -> Iterator[Row]:
    """A long line continues on the next, with the marks under the piece they belong to."""
    for begin, end in stretches(text, room, is_code=True):
        code = text[begin:end].rstrip()
        yield [GUTTER if begin else Piece(f"{number:>4} │ ", "faint"), Piece(code)]
        # Marks that go on in the next piece come last, and get their label there.
        for underline in sorted(underlines, key=lambda each: max(each.spans)[1] > end):
            if signs := underline.beneath(code, begin):
                is_last = max(stop for _, stop in underline.spans) <= end or end == len(text)
                style = _ROLE_STYLES.get(underline.role, "faint")
                for row in _labelled(signs, visible(underline.label) * is_last, room):
                    yield [GUTTER, Piece(row, style)]


def _labelled(signs: str, label: str, room: int) -> Iterator[str]:
    indent = len(signs) + 1
    beside = wrapped(label, room - indent)
    is_roomy = room - indent >= min(cell_len(label), LEAST_LABEL_ROOM)
    if label and is_roomy and all(cell_len(words) <= room - indent for words in beside):
        yield f"{signs} {beside[0]}"
        yield from (" " * indent + words for words in beside[1:])
        return
    yield signs
    indent = max(0, min(len(signs) - len(signs.lstrip()), room - cell_len(label)))
    yield from (" " * indent + words for words in wrapped(label, room - indent) if words)


def map_title(picture: MemoryMap) -> str:
    shape = "×".join(map(str, picture.shape))
    counts = f"{picture.saved:,} saved, {picture.written:,} written, {picture.both or 'none'} both"
    name = f"`{picture.name}`" if picture.name else "The shared memory"
    return f"{name} ({shape}): {counts}" + (f"; {picture.scale}" if picture.scale else "")


def map_rows(picture: MemoryMap, width: int) -> Iterator[Row]:
    margin = Piece(" " * 9)
    for row in picture.rows:
        yield [margin, *(Piece(f"{sign} ", _MAP_SIGNS[sign][1]) for sign in row)]
    used = "".join(picture.rows)
    legend = "   ".join(f"{sign} {word}" for sign, (word, _) in _MAP_SIGNS.items() if sign in used)
    yield from ([margin, Piece(words, "faint")] for words in wrapped(f"({legend})", width - 9))
