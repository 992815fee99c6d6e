"""Words the small table that says what became of the gradient of each backward line."""

from __future__ import annotations

from collections.abc import Iterator

from rich.cells import cell_len

from inplace_magic.render.layout import Piece, Row, hanging, visible
from inplace_magic.report import FlowRow, Place, Reach, Report

LONGEST_CODE = 40


def flow_cells(report: Report) -> list[list[str]]:
    """Return the heads and then the rows, or nothing for one loss and one optimizer."""
    reaches = [reach for row in report.flow for reach in row.reaches]
    steps = {reach.by for reach in reaches if reach.fate == "used"}
    if not reaches or not (len(report.flow) > 1 or len(steps) > 1 or flow_notes(report)):
        return []
    groups = list(dict.fromkeys(reach.group for reach in reaches))
    rows = [
        [_backward_words(row.backward), *(_fates(row, group) for group in groups)]
        for row in report.flow
    ]
    return [[visible(cell) for cell in row] for row in (["gradient of", *groups], *rows)]


def flow_notes(report: Report) -> list[str]:
    return [note for row in report.flow for note in row.notes]


def flow_rows(report: Report, width: int) -> Iterator[Row]:
    """Lay the table out in columns where they fit, and else with the fates under their line."""
    cells = flow_cells(report)
    widths = [max(map(cell_len, column)) + 3 for column in zip(*cells, strict=True)]
    if sum(widths) - 3 <= width:
        for index, row in enumerate(cells):
            padded = (
                cell + " " * (room - cell_len(cell)) for cell, room in zip(row, widths, strict=True)
            )
            yield [Piece("".join(padded), "" if index else "strong")]
    else:
        yield from _stacked(cells, width)
    for note in flow_notes(report):
        yield from hanging(Piece("     = ", "faint"), Piece(note, "caution"), width)


def _stacked(cells: list[list[str]], width: int) -> Iterator[Row]:
    (title, *groups), *rows = cells
    for backward, *fates in rows:
        yield from hanging(Piece(f"{title} ", "strong"), Piece(backward, "strong"), width)
        for group, fate in zip(groups, fates, strict=True):
            yield from hanging(Piece("     "), Piece(f"{group}: {fate}"), width)


def _backward_words(backward: Place) -> str:
    code = backward.code
    if len(code) > LONGEST_CODE:
        code = f"{code[: LONGEST_CODE - 1]}…"
    return f"{backward.line} {code}"


def _fates(row: FlowRow, group: str) -> str:
    fates = (_fate(reach, row.backward) for reach in row.reaches if reach.group == group)
    return " or ".join(dict.fromkeys(fates)) or "gets none"


def _fate(reach: Reach, backward: Place) -> str:
    if reach.by is None:
        return "not used yet" if reach.fate == "pending" else reach.fate
    where = "" if reach.by.file == backward.file else f" of {reach.by.file}"
    return f"{reach.fate} on line {reach.by.line}{where}"
