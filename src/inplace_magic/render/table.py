"""Decides which rows of the table of lines fold, and lays them out as text."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rich.cells import cell_len

from inplace_magic.render.facts import NAMED_PER_CELL, Facts, facts_of, legend
from inplace_magic.render.layout import (
    GUTTER,
    GUTTER_WIDTH,
    Piece,
    Row,
    Style,
    glued,
    hanging,
    heading,
    visible,
    wrapped,
    wrapped_code,
)
from inplace_magic.report import Line, Report

SCREEN_ROWS = 24
LISTED_NUMBERS = 16
LEAST_CODE_WIDTH = 34
# Each column of facts has a title, and a least width.
TITLES = {"views": 14, "saved for backward": 22, "writes in place": 16}


@dataclass(eq=False)
class Entry:
    """An entry holds the words for one line, before they are laid out in any width."""

    line: Line
    code: str
    facts: Facts
    is_blamed: bool
    is_in_finding: bool

    @property
    def columns(self) -> dict[str, list[str]]:
        facts = (self.facts.views, self.facts.saves, self.facts.writes)
        return {title: list(map(_bare, words)) for title, words in zip(TITLES, facts, strict=True)}

    @property
    def has_facts(self) -> bool:
        return bool(self.line.views or self.line.saves or self.line.bumps or self.facts.notes)

    @property
    def is_empty(self) -> bool:
        return not (self.has_facts or self.is_in_finding)

    @property
    def interest(self) -> tuple[bool, ...]:
        is_explained = bool(self.facts.notes or self.line.views)
        return self.is_blamed, self.is_in_finding, bool(self.line.bumps), is_explained

    @property
    def style(self) -> Style:
        return "bad" if self.is_blamed else ""

    def number(self, after: str) -> Piece:
        number = self.line.line
        if self.is_blamed:
            return Piece(f"✗{number:>3}{after}", self.style)
        return Piece(f"{number:>4}{after}", "faint")


class Table:
    """A table holds the entries of a report that are to be shown.

    A table that is longer than a screen folds its empty rows. With `most`, it keeps only that many
    of the others, the most telling first. Nothing is folded when the user has asked for a grouping.
    """

    def __init__(self, report: Report, most: int | None = None) -> None:
        self._report = report
        self._all = self.entries = _entries(report)
        if (
            report.findings
            and report.by is None
            and not any(entry.has_facts for entry in self._all)
        ):
            self._all = self.entries = []  # it would only repeat the finding's code
        if report.by is None and (len(self._all) > SCREEN_ROWS or most is not None):
            filled = [entry for entry in self._all if not entry.is_empty]
            kept = set(sorted(filled, key=lambda entry: entry.interest, reverse=True)[:most])
            self.entries = [entry for entry in filled if entry in kept]

    def sections(self) -> Iterator[tuple[str | None, list[Entry]]]:
        """Yield each run of rows from one function of one source, with its heading if any."""
        groups = [(key, list(run)) for key, run in itertools.groupby(self.entries, _section_of)]
        for (file, function), entries in groups:
            title = f"{file}, in {function}" if function else file
            is_plain = len(groups) == 1 and title == self._report.file
            yield None if is_plain else title, entries

    def footnotes(self) -> Iterator[str]:
        ask = self._report.by_syntax.format
        shown = set(self.entries)
        folded = [entry for entry in self._all if entry not in shown]
        if folded:
            yield f"{_folded_words(folded)}. `{ask('line')}` shows all."
        counts = (entry.facts.only_counted for entry in self.entries)
        if counted := sum(count for count in counts if count > NAMED_PER_CELL):
            either = f"`{ask('module')}` or `{ask('op')}`"
            yield f"{counted:,} saved tensors are only counted. {either} sorts them."

    def legend(self) -> str:
        sentences = list(legend([entry.line for entry in self.entries]))
        if any(entry.is_blamed for entry in self.entries):
            sentences.insert(0, "`✗` marks a line at fault.")
        return " ".join(sentences)

    def rows(self, width: int) -> Iterator[Row]:
        """Lay the table out in columns where they fit, and else with the facts under their line."""
        widths = _column_widths(self.entries, width)
        if widths:
            titles = (title.ljust(room + 2) for title, room in widths.items())
            yield [Piece(title, "strong") for title in ("line  ", *titles)]
        for title, entries in self.sections():
            if title:
                yield from heading(title, width)
            for entry in entries:
                if widths:
                    yield from _in_columns(entry, widths, width)
                else:
                    yield from (*_code_rows(entry, width), *_fact_rows(entry, width))
        for words in self.footnotes():
            yield from hanging(Piece("     … ", "faint"), Piece(words, "faint"), width)
        if words := self.legend():
            yield from hanging(Piece("key:  ", "faint"), Piece(words, "faint"), width)


def _column_widths(entries: list[Entry], width: int) -> dict[str, int] | None:
    """Share `width` out among the columns that have any content, or return None if it is short."""
    if not entries:
        return None
    columns = {"code": _code_column([entry.code for entry in entries])}
    for title in TITLES:
        if facts := [fact for entry in entries for fact in entry.columns[title]]:
            columns[title] = _fact_column(title, facts)
    margins = 4 + 2 * len(columns)
    spare = width - margins - sum(least for least, _ in columns.values())
    if spare < 0:
        return None
    widths = {}
    for key, (least, wanted) in columns.items():  # spare room goes to the code first
        widths[key] = min(wanted, least + spare)
        spare -= widths[key] - least
    return widths


def _code_column(lines: list[str]) -> tuple[int, int]:
    """Return the least width that will do, and the width at which nothing wraps."""
    wanted = max(len("code"), *map(cell_len, lines))
    unbroken = (cell_len(word) + 8 for line in lines for word in line.split())
    return min(wanted, max([LEAST_CODE_WIDTH, *unbroken])), wanted


def _fact_column(title: str, facts: list[str]) -> tuple[int, int]:
    wanted = max(len(title), *map(cell_len, facts))
    unbroken = (cell_len(word) + 1 for fact in facts for word in fact.split(" "))
    return min(wanted, max(TITLES[title], *unbroken)), wanted


def _code_rows(entry: Entry, width: int) -> list[Row]:
    return [
        [GUTTER if index else entry.number(" │ "), Piece(part, entry.style)]
        for index, part in enumerate(wrapped_code(entry.code, width - GUTTER_WIDTH))
    ]


def _fact_rows(entry: Entry, width: int) -> Iterator[Row]:
    gutter = "     │     "
    for fact in entry.facts.sentences():
        yield from hanging(Piece(gutter + "· ", "faint"), Piece(_bare(fact)), width, gutter)
    for note in entry.facts.notes:
        yield from hanging(Piece(gutter + "↳ ", "faint"), Piece(note, "faint"), width, gutter)


def _in_columns(entry: Entry, widths: dict[str, int], width: int) -> Iterator[Row]:
    cells = [wrapped_code(entry.code, widths["code"])]
    for title, room in list(widths.items())[1:]:
        cells.append([part for fact in entry.columns[title] for part in _in_cell(fact, room)])
    for index, parts in enumerate(itertools.zip_longest(*cells, fillvalue="")):
        code, *facts = (
            part + " " * (room + 2 - cell_len(part))
            for part, room in zip(parts, widths.values(), strict=True)
        )
        number = Piece(" " * 6) if index else entry.number("  ")
        yield [number, Piece(code, entry.style), Piece("".join(facts))]
    for note in entry.facts.notes:
        yield from hanging(Piece("        ↳ ", "faint"), Piece(note, "faint"), width)


def _in_cell(fact: str, room: int) -> list[str]:
    """Wrap a fact. Its later rows are indented, to tell them from the next fact."""
    if cell_len(fact) <= room:
        return wrapped(fact, room)
    first, *later = wrapped(fact, room - 1)
    return [first, *(f" {row}" for row in later)]


def _bare(fact: str) -> str:
    """Drop the backticks, which would crowd the table, except around an operator."""

    def bare(code: re.Match[str]) -> str:
        return glued(code[1]) if re.search(r"\w", code[1]) else code[0]

    return re.sub(r"`([^`]*)`", bare, visible(fact))


def _section_of(entry: Entry) -> tuple[str, str]:
    """Return the file and function of a line. A nested function counts as its outer one."""
    return entry.line.file, entry.line.function.partition(".<")[0].partition("<")[0]


def _folded_words(folded: list[Entry]) -> str:
    if all(entry.is_empty for entry in folded):
        return f"{_which(folded)}: no view, save or write to list"
    return f"{_which(folded)} folded"


def _which(entries: list[Entry]) -> str:
    if len(entries) > LISTED_NUMBERS or len({entry.line.file for entry in entries}) > 1:
        return f"{len(entries):,} more lines"
    numbers = ", ".join(str(entry.line.line) for entry in entries)
    return f"Lines {numbers}" if len(entries) > 1 else f"Line {numbers}"


def _entries(report: Report) -> list[Entry]:
    blamed = {(place.file, place.line) for finding in report.findings for place in finding.writes}
    marked = {(mark.file, mark.line) for finding in report.findings for mark in finding.marks}
    entries = []
    for line in report.lines:
        at = (line.file, line.line)
        code = visible(line.statement or line.code)
        if line.runs > 1:
            code += f"  ×{line.runs:,}"
        entries.append(Entry(line, code, facts_of(line, report.by), at in blamed, at in marked))
    for _, section in itertools.groupby(entries, _section_of):
        _indent(list(section))
    return entries


def _indent(section: list[Entry]) -> None:
    """Indent the code by two spaces for each level that occurs in the section."""
    levels = sorted({entry.line.indent for entry in section})
    for entry in section:
        entry.code = "  " * levels.index(entry.line.indent) + entry.code
