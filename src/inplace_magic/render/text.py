"""The report for terminals and as plain text. All of the user's text goes through `Text`."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Iterator
from typing import TextIO

from rich.cells import cell_len, chop_cells
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from inplace_magic.render import layout
from inplace_magic.render.layout import visible
from inplace_magic.report import Finding, Fix, MemoryMap, Report, Row

PLAIN_WIDTH = 100
_STYLES = {"error": "bold red", "warning": "bold yellow", "ok": "bold green", "fix": "bold green"}
_MARK_STYLES = {"write": "bold red", "save": "cyan", "cause": "yellow"}
_MAP_STYLES = {"s": "cyan", "w": "yellow", "x": "bold red", "/": "magenta", ".": "dim"}


def as_text(report: Report, stream: TextIO | None = None, *, findings_first: bool = False) -> str:
    """With `stream`, in its width and with the colours it supports; else plain."""
    if stream is not None and stream.isatty():
        console = Console(file=stream, force_jupyter=False, highlight=False)
    else:
        console = Console(
            file=io.StringIO(), width=PLAIN_WIDTH, color_system=None, force_jupyter=False
        )
    width = console.width
    parts = [list(_table(report, width)), *_diagnosis(report, width)]
    if findings_first:
        parts.append(parts.pop(0))
    if report.rank is not None:
        parts.insert(0, [Text(f"── rank {report.rank} ──", "bold")])
    with console.capture() as capture:
        for index, part in enumerate(filter(None, parts)):
            if index:
                console.print()
            for renderable in part:
                console.print(renderable)
    return "\n".join(line.rstrip() for line in capture.get().split("\n"))


def _diagnosis(report: Report, width: int) -> Iterator[list[RenderableType]]:
    if verdict := layout.verdict(report):
        yield [_labelled(*verdict)]
    for finding in report.findings[: layout.SHOWN_FINDINGS]:
        yield list(_finding(finding, report.file, width))
    next_step: list[RenderableType] = [Text(visible(report.next_step))] * bool(report.next_step)
    if fix := report.fix:
        yield [_labelled("fix", layout.fix_words(fix)), *_diff(fix, report.file), *next_step]
    if report.alternatives:
        yield [*_choices(report), *([] if report.fix else next_step)]
    yield [_labelled(label, words) for label, words in layout.remarks(report)]


def _labelled(label: str, words: str, style: str | None = None) -> Text:
    return Text.assemble((f"{label}: ", style or _STYLES.get(label, "bold")), visible(words))


def _hanging(prefix: Text, body: Text) -> Table:
    """`body` wraps beneath itself, to the right of `prefix`."""
    grid = Table.grid()
    grid.add_column(no_wrap=True, width=prefix.cell_len)
    grid.add_column(overflow="fold")
    grid.add_row(prefix, body)
    return grid


def _finding(finding: Finding, home: str, width: int) -> Iterator[RenderableType]:
    title = f"{finding.severity}[{finding.kind}]"
    yield _labelled(title, finding.message, _STYLES[finding.severity])
    for line in layout.excerpt(finding, home):
        if line.file:
            yield Text(f"     ┌ {visible(line.file)}", "dim")
        yield from _excerpt_line(line, max(width - 7, 20))
    if finding.memory:
        yield from _memory(finding.memory)
    for note in finding.notes:
        yield _hanging(Text("     = ", "dim"), Text(visible(note)))


def _excerpt_line(line: layout.ExcerptLine, room: int) -> Iterator[RenderableType]:
    """A long line continues on the next, with the marks under the piece they belong to."""
    gutter = Text("     │ ", "dim")
    begin = 0
    for piece in chop_cells(line.text, room) or [""]:
        end = begin + len(piece)
        yield Text.assemble((f"{line.number:>4} │ ", "dim") if begin == 0 else gutter, piece)
        for mark in line.underlines:
            signs = mark.beneath(piece, begin)
            if not signs:
                continue
            style = _MARK_STYLES.get(mark.role, "")
            label = visible(mark.label) if max(stop for _, stop in mark.spans) <= end else ""
            indent = len(signs) + 1
            if room - indent < min(cell_len(label), 44):  # the label goes beneath the marks
                yield Text.assemble(gutter, (signs, style))
                indent, signs = max(0, min(indent - len(signs.lstrip()) - 1, room - len(label))), ""
            for words in textwrap.wrap(label, max(room - indent, 1)) or [""] * bool(signs):
                yield Text.assemble(gutter, (signs.ljust(indent) + words, style))
                signs = ""
        begin = end


def _memory(picture: MemoryMap) -> Iterator[RenderableType]:
    yield _hanging(Text("     = ", "dim"), Text(visible(layout.map_title(picture))))
    legend = "   ".join(f"{sign} {word}" for sign, word in layout.map_legend(picture))
    for row in picture.rows:
        yield Text.assemble(" " * 9, *((f"{sign} ", _MAP_STYLES[sign]) for sign in row))
    yield Text(f"       ({legend})", "dim")


def _choices(report: Report) -> Iterator[RenderableType]:
    yield _labelled(*layout.choice_heading(report))
    for number, fix in enumerate(report.alternatives, 1):
        yield _hanging(Text(f"{number:>3}  ", "bold"), Text(visible(layout.fix_words(fix))))
        yield from (Padding(part, (0, 0, 0, 3)) for part in _diff(fix, report.file))


def _diff(fix: Fix, home: str) -> Iterator[RenderableType]:
    for change in fix.sources:
        if heading := layout.change_heading(change, fix, home):
            yield Text(f"     ┌ {visible(heading)}", "dim")
        for number, sign, code in layout.diff_lines(change):
            style = {"+": "green", "-": "red"}.get(sign, "dim")
            yield _hanging(Text(f"{number:>4} {sign} ", style), Text(code, style))
    if fix.verification:
        style = "bold green" if fix.verified else ""
        yield _hanging(Text("     = ", "dim"), Text(visible(fix.verification), style))


def _table(report: Report, width: int) -> Iterator[RenderableType]:
    if not report.rows:
        return
    sections = list(layout.sections(report))
    columns = layout.used_columns(report.rows)
    wanted = [max(cell_len(layout.row_code(r, rows)) for _, rows in sections for r in rows)]
    for key, title in columns:
        entries = (entry for row in report.rows for entry in getattr(row, key))
        wanted.append(max(len(title), *map(cell_len, entries)))
    widths = _share(wanted, width - 5 - 2 * len(wanted))
    if widths:
        yield _cells(
            Text("line", "bold"),
            [Text(t, "bold") for t in ("code", *dict(columns).values())],
            widths,
        )
    for heading, rows in sections:
        if heading:
            yield Text(f"     ┌ {visible(heading)}", "dim")
        for row in rows:
            yield from _row(row, layout.row_code(row, rows), columns, widths)
    for words in report.folded:
        yield _hanging(Text("     … ", "dim"), Text(words, "dim"))


def _share(wanted: list[int], room: int) -> list[int] | None:
    """Column widths, or None if columns would be too narrow to read."""
    widths = list(wanted)
    least = [min(want, 18 if index else 32) for index, want in enumerate(wanted)]
    if sum(least) > room:
        return None
    while sum(widths) > room:
        widest = max(range(len(widths)), key=lambda index: widths[index] - least[index])
        widths[widest] -= 1
    return widths


def _cells(number: Text, cells: list[Text], widths: list[int]) -> Table:
    grid = Table.grid()
    grid.add_column(width=5, justify="right")
    row: list[Text | str] = [number]
    for cell, width in zip(cells, widths, strict=True):
        grid.add_column(width=2)
        grid.add_column(width=width, overflow="fold")
        row += ["", cell]
    grid.add_row(*row)
    return grid


def _row(
    row: Row, code: str, columns: list[tuple[str, str]], widths: list[int] | None
) -> Iterator[RenderableType]:
    style = "bold red" if row.blamed else ""
    number = Text(f"{'✗' if row.blamed else ' '}{row.place.line:>4}", style or "dim")
    if widths:
        entries = [Text("\n".join(map(visible, getattr(row, key)))) for key, _ in columns]
        yield _cells(number, [Text(code, style), *entries], widths)
    else:
        yield _hanging(number + "  ", Text(code, style))
        for key, _ in columns:
            if found := getattr(row, key):
                yield _hanging(Text(f"{'':9}{key}: ", "cyan"), Text(visible("; ".join(found))))
    for note in row.notes:
        yield _hanging(Text(f"{'':9}↳ ", "dim"), Text(visible(note), "italic"))
