"""Draws the report for a terminal, or as plain text.

All of the user's text goes through `Text`, because rich would read `x[i]` in a string as markup.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from inplace_magic.render import wording
from inplace_magic.render.diff import diff_rows
from inplace_magic.render.encoding import encodable
from inplace_magic.render.excerpt import excerpt, map_rows, map_title
from inplace_magic.render.flow import flow_notes, flow_rows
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
    "caution": "yellow",
    "added": "green",
    "removed": "red",
}

Paragraph = list[Row]


def as_text(report: Report, stream: TextIO | None = None, *, is_brief: bool = False) -> str:
    """Draw the report in the width and colours of `stream`, or plain if there is none.

    A brief report fits on a screen.
    """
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
    return encodable(capture.get(), getattr(stream, "encoding", None))


def _console_for(stream: TextIO | None) -> Console:
    if stream is not None and hasattr(stream, "isatty") and stream.isatty():
        terminal = Console(file=stream, force_jupyter=False, highlight=False)
        # An older Windows console would show the colours' escapes as text.
        return _plain_console(terminal.width) if terminal.legacy_windows else terminal
    return _plain_console(None if stream is not None and "COLUMNS" in os.environ else PLAIN_WIDTH)


def _plain_console(width: int | None) -> Console:
    return Console(file=io.StringIO(), width=width, color_system=None, force_jupyter=False)


def _joined(paragraphs: list[Paragraph]) -> list[Row]:
    """Put an empty row between the paragraphs that have any rows."""
    return [row for paragraph in paragraphs if paragraph for row in ([], *paragraph)][1:]


def _whole(report: Report, width: int) -> list[Paragraph]:
    table = list(Table(report).rows(width))
    return [*_diagnosis(report, width, wording.SHOWN_FINDINGS), table]


def _brief(report: Report, width: int) -> list[Paragraph]:
    """Fold findings until they fit on a screen, then fold the table into the room that is left."""
    if not report.findings:
        flow = list(flow_rows(report, width)) if flow_notes(report) else []
        return [_brief_verdict(report, width), flow]
    for unfolded in range(wording.SHOWN_FINDINGS, 0, -1):
        diagnosis = list(_diagnosis(report, width, unfolded))
        room = BRIEF_ROWS - len(_joined(diagnosis)) - 1
        if room > 0:
            break
    for most in range(SCREEN_ROWS, -1, -1):
        table = list(Table(report, most).rows(width))
        if len(table) <= room:
            break
    return [*diagnosis, table]


def _brief_verdict(report: Report, width: int) -> Paragraph:
    doubts = sum(any(note.kind == "write" for note in line.notes) for line in report.lines)
    label, words = wording.verdict(report) or ("", "")
    if report.lines and not report.blind_spots:
        words += f" `{report.by_syntax.format('line')}` shows the table"
        if doubts:
            words += f", with notes on {doubts} {'writes' if doubts > 1 else 'write'}"
        words += "."
    return [*_labelled(label, words, width), *_remarks(report, width)]


def _diagnosis(report: Report, width: int, unfolded: int) -> Iterator[Paragraph]:
    """Yield all that stands above the table. Findings past the first `unfolded` get a headline."""
    if verdict := wording.verdict(report):
        yield _labelled(*verdict, width)
    shown = wording.shown_findings(report)
    for finding in shown[:unfolded]:
        yield list(_finding(finding, report.file, width))
    yield [row for finding in shown[unfolded:] for row in _headline(finding, width)]
    yield list(flow_rows(report, width))
    yield from _rewrites(report, width)
    yield _remarks(report, width)


def _rewrites(report: Report, width: int) -> Iterator[Paragraph]:
    """Yield the fix and the choices. How to apply one is said under whichever comes first."""
    next_step = [[Piece(words)] for words in wrapped(visible(report.next_step), width) if words]
    for offers in wording.offers(report):
        yield [*(row for offer in offers for row in _offer(offer, report.file, width)), *next_step]
        next_step = []
    yield next_step


def _offer(offer: wording.Offer, home: str, width: int) -> Iterator[Row]:
    margin = ""
    if offer.label.isdigit():
        margin = "   "
        yield from hanging(Piece(f"{offer.label:>3}  ", "strong"), Piece(offer.words), width)
    else:
        yield from _labelled(offer.label, offer.words, width)
    if offer.fix:
        yield from ([Piece(margin), *row] for row in _diff(offer.fix, home, width - len(margin)))


def _labelled(label: str, words: str, width: int) -> Paragraph:
    first, *rest = wrapped(f"{label}: {visible(words)}", width)
    cut = len(label) + 1
    opening = [Piece(first[:cut], wording.label_style(label)), Piece(first[cut:])]
    return [opening, *([Piece(part)] for part in rest)]


def _remarks(report: Report, width: int) -> Paragraph:
    return [row for remark in wording.remarks(report) for row in _labelled(*remark, width)]


def _headline(finding: Finding, width: int) -> Paragraph:
    return _labelled(wording.title(finding), finding.message, width)


def _finding(finding: Finding, home: str, width: int) -> Iterator[Row]:
    yield from _headline(finding, width)
    yield from excerpt(finding, home, width)
    if finding.memory:
        yield from hanging(_NOTE, Piece(map_title(finding.memory)), width)
        yield from map_rows(finding.memory, width)
    for note in finding.notes:
        yield from hanging(_NOTE, Piece(note), width)


def _diff(fix: Fix, home: str, width: int) -> Iterator[Row]:
    for source in fix.sources:
        if title := wording.source_heading(source, fix, home):
            yield from heading(title, width)
        yield from diff_rows(source, width)
    for words, style in wording.fix_notes(fix):
        yield from hanging(_NOTE, Piece(words, style), width)
