"""What the text and the HTML form have in common: order, wording and excerpts."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from rich.cells import cell_len

from inplace_magic.report import Change, Finding, Fix, Mark, MemoryMap, Report, Role, Row
from inplace_magic.source.document import BYTE_ORDER_MARK, split_lines

SHOWN_FINDINGS = 5
COLUMNS = (("views", "views"), ("saves", "saved for backward"), ("bumps", "version bumps"))
MAP_LEGEND = {
    "s": "saved",
    "w": "written",
    "x": "saved and written",
    "/": "some of each",
    ".": "neither",
}
# One visible character for each control character, so that columns stay where they are.
_VISIBLE = {code: 0x2400 + code for code in range(0x20) if code != 9} | dict.fromkeys(
    [*range(0x7F, 0xA0), 0x2028, 0x2029, *range(0x202A, 0x202F), *range(0x2066, 0x206A)], 0xFFFD
)


def visible(text: str, tab: str = "    ") -> str:
    """The user's text with escape codes made harmless."""
    return text.translate(_VISIBLE).replace("\t", tab).replace(BYTE_ORDER_MARK, "")


@dataclass
class Underline:
    role: Role
    label: str
    spans: list[tuple[int, int]]

    def beneath(self, text: str, begin: int = 0) -> str:
        """The marks for `text`, a piece of the line that starts at column `begin`."""
        sign = "^" if self.role == "write" else "-"
        marked = (any(a <= at < b for a, b in self.spans) for at in itertools.count(begin))
        pairs = zip(text, marked, strict=False)
        return "".join((sign if on else " ") * cell_len(letter) for letter, on in pairs).rstrip()


@dataclass
class ExcerptLine:
    file: str | None  # set on the first line from each source
    number: int
    text: str
    underlines: list[Underline]


def excerpt(finding: Finding, home: str) -> list[ExcerptLine]:
    marks = list(dict.fromkeys(finding.marks))
    marks += [Mark(m.file, *m.opening, 0, 0, "call", "") for m in marks if m.opening]
    files = sorted(dict.fromkeys(mark.file for mark in marks), key=lambda file: file == home)
    lines = []
    for file in files:
        here = sorted((m for m in marks if m.file == file), key=lambda mark: mark.line)
        indent = min(len(visible(m.text)) - len(visible(m.text).lstrip()) for m in here)
        heading = file if files != [home] else None
        for number, group in itertools.groupby(here, lambda mark: mark.line):
            on_line = list(group)
            alike: dict[str, Underline] = {}
            for mark in (mark for mark in on_line if mark.label):
                start, end = (
                    len(visible(mark.text[:at])) - indent for at in (mark.start, mark.end)
                )
                underline = alike.setdefault(mark.label, Underline(mark.role, mark.label, []))
                underline.spans.append((start, end))
            placed = list(alike.values())
            lines.append(ExcerptLine(heading, number, visible(on_line[0].text)[indent:], placed))
            heading = None
    return lines


def diff_lines(change: Change) -> Iterator[tuple[int, str, str]]:
    """The number, sign and text of each changed line, with some around those that are new."""
    before, after = (
        [line.rstrip("\r\n") for line in split_lines(t)] for t in (change.before, change.after)
    )
    found = []
    opcodes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    has_moved = any(tag == "insert" for tag, *_ in opcodes)
    for index, (tag, start, end, new_start, new_end) in enumerate(opcodes):
        if tag != "equal":
            found += [(i + 1, "-", visible(before[i])) for i in range(start, end)]
            found += [(i + 1, "+", visible(after[i])) for i in range(new_start, new_end)]
        elif has_moved and index + 1 < len(opcodes) and opcodes[index + 1][0] == "insert":
            found.append((new_end, " ", visible(after[new_end - 1])))  # shows where it goes
        elif has_moved and 0 < index < len(opcodes) - 1 and end - start <= 2:
            found += [(i + 1, " ", visible(after[i])) for i in range(new_start, new_end)]
    indent = min((len(text) - len(text.lstrip()) for *_, text in found if text.strip()), default=0)
    return ((number, sign, text[indent:]) for number, sign, text in found)


def change_heading(change: Change, fix: Fix, home: str) -> str | None:
    if change.file == home:
        return change.file if len(fix.sources) > 1 else None
    return change.file + " (edit it, then run it again)" * change.is_cell


def fix_words(fix: Fix) -> str:
    condition = f"{fix.when}: " if fix.when else ""
    return f"{condition}{fix.summary}. {fix.effect}".rstrip()


def choice_heading(report: Report) -> tuple[str, str]:
    """What stands above the numbered alternatives."""
    if report.fix:
        return "or", ""
    return "choose", report.question or "the right rewrite depends on what you meant."


def remarks(report: Report) -> Iterator[tuple[str, str]]:
    if (hidden := len(report.findings) - SHOWN_FINDINGS) > 0:
        yield "more", f"{hidden} further findings are in `last_report().to_dict()`."
    yield from (("what to do", words) for words in report.advice)
    if report.aftermath:
        yield "left behind", " ".join(report.aftermath)
    yield from (("not observed", words) for words in report.blind_spots)


def verdict(report: Report) -> tuple[str, str] | None:
    """The first line of a report that has no finding."""
    if report.findings:
        return None
    passes = report.backward_passes
    seen = f"{report.operations:,} tensor operation{'s' * (report.operations != 1)}"
    seen += (
        f" and {passes:,} backward pass{'es' * (passes != 1)}" if passes else ", with no backward"
    )
    if report.stopped_by:
        return (
            "stopped",
            f"{report.stopped_by} ended the run. No in-place fault in the {seen}, up to there.",
        )
    if report.blind_spots:
        return "partly checked", f"no in-place fault in the {seen} that could be observed."
    if not report.operations:
        return "nothing to check", "no tensor operation was observed."
    return "ok", f"no in-place fault in {seen}."


def used_columns(rows: list[Row]) -> list[tuple[str, str]]:
    return [(key, title) for key, title in COLUMNS if any(getattr(row, key) for row in rows)]


def sections(report: Report) -> Iterator[tuple[str | None, list[Row]]]:
    """Runs of rows from one function of one source, each with its heading if it needs one."""
    groups = [
        (key, list(rows))
        for key, rows in itertools.groupby(
            report.rows,
            lambda row: (row.place.file, row.function.partition(".<")[0].partition("<")[0]),
        )
    ]
    for (file, function), rows in groups:
        is_alone = len(groups) == 1 and file == report.file
        yield None if is_alone else f"{file}, in {function}" if function else file, rows


def row_code(row: Row, rows: list[Row]) -> str:
    depth = sorted({other.indent for other in rows}).index(row.indent)
    return "  " * depth + visible(row.place.code) + (f"  ×{row.count:,}" if row.count > 1 else "")


def map_title(picture: MemoryMap) -> str:
    shape = "×".join(map(str, picture.shape))
    counts = f"{picture.saved:,} saved, {picture.written:,} written, {picture.both or 'none'} both"
    name = f"`{picture.name}`" if picture.name else "The shared memory"
    return f"{name} ({shape}): {counts}" + (f"; {picture.scale}" if picture.scale else "")


def map_legend(picture: MemoryMap) -> list[tuple[str, str]]:
    return [(sign, word) for sign, word in MAP_LEGEND.items() if sign in "".join(picture.rows)]
