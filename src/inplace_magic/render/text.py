"""The report for terminals and as plain text. All of the user's text goes through `Text`."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from inplace_magic.render import wording
from inplace_magic.render.diff import diff_rows
from inplace_magic.render.excerpt import excerpt, map_rows, map_title
from inplace_magic.render.layout import Piece, Row, Style, hanging, heading, visible, wrapped
from inplace_magic.render.table import SCREEN_ROWS, Table
from inplace_magic.report import Finding, Fix, Report

PLAIN_WIDTH = 100
BRIEF_ROWS = 40
_NOTE = Piece("     = ", "faint")
_STYLES: dict[Style, str] = {
    "faint": "dim",
    "strong": "bold",
    "bad": "bold red",
    "good": "bold green",
    "save": "cyan",
    "cause": "yellow",
    "added": "green",
    "removed": "red",
}

Paragraph = list[Row]


def as_text(report: Report, stream: TextIO | None = None, *, is_brief: bool = False) -> str:
    """With `stream`, in its width and colours; else plain. A brief report fits on a screen."""
    console = _console_for(stream)
    paragraphs = _brief if is_brief and report.by is None else _whole
    rows = _joined(paragraphs(report, console.width))
    if report.rank is not None:
        rows.insert(0, [Piece(f"── rank {report.rank} ──", "strong")])
    with console.capture() as capture:
        for row in rows:
            text = Text.assemble(*((piece.text, _STYLES.get(piece.style, "")) for piece in row))
            text.rstrip()
            console.print(text, soft_wrap=True)
    return capture.get()


def _console_for(stream: TextIO | None) -> Console:
    if stream is not None and hasattr(stream, "isatty") and stream.isatty():
        return Console(file=stream, force_jupyter=False, highlight=False)
    width = None if stream is not None and "COLUMNS" in os.environ else PLAIN_WIDTH
    return Console(file=io.StringIO(), width=width, color_system=None, force_jupyter=False)


def _joined(paragraphs: list[Paragraph]) -> list[Row]:
    return [row for paragraph in paragraphs if paragraph for row in ([], *paragraph)][1:]


def _whole(report: Report, width: int) -> list[Paragraph]:
    table = list(Table(report).rows(width))
    return [*_diagnosis(report, width, wording.SHOWN_FINDINGS), table]


def _brief(report: Report, width: int) -> list[Paragraph]:
    if not report.findings:
        return [_brief_verdict(report, width)]
    for unfolded in range(wording.SHOWN_FINDINGS, 0, -1):
        diagnosis = list(_diagnosis(report, width, unfolded))
        room = BRIEF_ROWS - len(_joined(diagnosis)) - 1
        if room > 0:
            break
    for most in range(SCREEN_ROWS, -1, -1):
        if len(table := list(Table(report, most).rows(width))) <= room:
            break
    return [*diagnosis, table]


def _brief_verdict(report: Report, width: int) -> Paragraph:
    doubts = sum(any(note.kind == "write" for note in line.notes) for line in report.lines)
    label, words = wording.verdict(report) or ("", "")
    if report.lines and not report.blind_spots:
        noted = f", with notes on {doubts} write{'s' * (doubts > 1)}" if doubts else ""
        words += f" `{report.by_syntax.format('line')}` shows the table{noted}."
    return [*_labelled(label, words, width), *_remarks(report, width)]


def _diagnosis(report: Report, width: int, unfolded: int) -> Iterator[Paragraph]:
    """The findings past the first `unfolded` have only their headline."""
    if verdict := wording.verdict(report):
        yield _labelled(*verdict, width)
    shown = report.findings[: wording.SHOWN_FINDINGS]
    yield from (list(_finding(finding, report.file, width)) for finding in shown[:unfolded])
    yield [row for f in shown[unfolded:] for row in _labelled(wording.title(f), f.message, width)]
    next_step = [[Piece(words)] for words in wrapped(visible(report.next_step), width) if words]
    if fix := report.fix:
        summary = _labelled("fix", wording.fix_words(fix), width)
        yield [*summary, *_diff(fix, report.file, width), *next_step]
    if report.alternatives:
        yield [*_choices(report, width), *([] if report.fix else next_step)]
    yield _remarks(report, width)


def _labelled(label: str, words: str, width: int) -> Paragraph:
    first, *rest = wrapped(f"{label}: {visible(words)}", width)
    cut = len(label) + 1
    opening = [Piece(first[:cut], wording.label_style(label)), Piece(first[cut:])]
    return [opening, *([Piece(part)] for part in rest)]


def _remarks(report: Report, width: int) -> Paragraph:
    return [row for remark in wording.remarks(report) for row in _labelled(*remark, width)]


def _finding(finding: Finding, home: str, width: int) -> Iterator[Row]:
    yield from _labelled(wording.title(finding), finding.message, width)
    yield from excerpt(finding, home, width)
    if finding.memory:
        yield from hanging(_NOTE, Piece(map_title(finding.memory)), width)
        yield from map_rows(finding.memory, width)
    for note in finding.notes:
        yield from hanging(_NOTE, Piece(note), width)


def _choices(report: Report, width: int) -> Iterator[Row]:
    yield from _labelled(*wording.choice_heading(report), width)
    for number, fix in enumerate(report.alternatives, 1):
        yield from hanging(Piece(f"{number:>3}  ", "strong"), Piece(wording.fix_words(fix)), width)
        yield from ([Piece("   "), *row] for row in _diff(fix, report.file, width - 3))


def _diff(fix: Fix, home: str, width: int) -> Iterator[Row]:
    for change in fix.sources:
        if title := wording.change_heading(change, fix, home):
            yield from heading(title, width)
        yield from diff_rows(change, width)
    if fix.verification:
        yield from hanging(_NOTE, Piece(fix.verification, "good" if fix.verified else ""), width)
