"""Draws the table of lines: what each row says, which rows fold, and how they are laid out."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from rich.cells import cell_len

from inplace_magic.render.layout import (
    GLUE,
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
from inplace_magic.report import Bump, Grouping, Line, Report, Saved, Viewed

SCREEN_ROWS = 24
NAMED_PER_CELL = 4
LISTED_NUMBERS = 16
LEAST_CODE_WIDTH = 36
LEAST_FACT_WIDTH = 20
TITLES = {"view": "views", "saves": "saved for backward", "bumps": "version bumps"}


@dataclass(eq=False)
class Entry:
    """An entry holds the words for one line, before they are laid out in any width."""

    line: Line
    code: str
    facts: dict[str, list[str]]  # by the keys of TITLES
    notes: list[str]
    is_blamed: bool
    is_in_finding: bool
    only_counted: int  # the number of saved tensors that are not named

    @property
    def is_empty(self) -> bool:
        line = self.line
        return not (line.views or line.saves or line.bumps or self.notes or self.is_in_finding)

    @property
    def interest(self) -> tuple[bool, ...]:
        line = self.line
        return self.is_blamed, self.is_in_finding, bool(line.bumps), bool(self.notes or line.views)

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
        counts = (entry.only_counted for entry in self.entries)
        if counted := sum(count for count in counts if count > NAMED_PER_CELL):
            either = f"`{ask('module')}` or `{ask('op')}`"
            yield f"{counted:,} saved tensors are only counted. {either} sorts them."

    def rows(self, width: int) -> Iterator[Row]:
        """Lay the table out in columns where they fit, and else with the facts under their line."""
        widths = _column_widths(self.entries, width)
        if widths:
            titles = (TITLES.get(key, key).ljust(room + 2) for key, room in widths.items())
            yield [Piece(title, "strong") for title in ("line  ", *titles)]
        for title, entries in self.sections():
            if title:
                yield from heading(title, width)
            for entry in entries:
                if widths:
                    yield from _in_columns(entry, widths, width)
                else:
                    yield from (*code_rows(entry, width), *fact_rows(entry, width))
        for words in self.footnotes():
            yield from hanging(Piece("     … ", "faint"), Piece(words, "faint"), width)


def _column_widths(entries: list[Entry], width: int) -> dict[str, int] | None:
    """Share `width` out among the columns that have any content, or return None if it is short."""
    if not entries:
        return None
    columns = {"code": _code_column([entry.code for entry in entries])}
    for key, title in TITLES.items():
        if facts := [fact for entry in entries for fact in entry.facts[key]]:
            columns[key] = _fact_column(title, facts)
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
    unbroken = (cell_len(word) for fact in facts for word in fact.split(" "))
    return min(wanted, max(LEAST_FACT_WIDTH, *unbroken)), wanted


def code_rows(entry: Entry, width: int) -> list[Row]:
    return [
        [GUTTER if index else entry.number(" │ "), Piece(part, entry.style)]
        for index, part in enumerate(wrapped_code(entry.code, width - GUTTER_WIDTH))
    ]


def fact_rows(entry: Entry, width: int) -> Iterator[Row]:
    gutter = "     │   "
    for label, facts in entry.facts.items():
        if facts:
            together = (", " if label == "bumps" else "; ").join(facts)
            prefix = Piece(gutter + label.ljust(7), "faint")
            yield from hanging(prefix, Piece(together), width, gutter)
    for note in entry.notes:
        yield from hanging(Piece(gutter + "↳ ", "faint"), Piece(note, "faint"), width, gutter)


def _in_columns(entry: Entry, widths: dict[str, int], width: int) -> Iterator[Row]:
    cells = [wrapped_code(entry.code, widths["code"])]
    for key, room in list(widths.items())[1:]:
        cells.append([part for fact in entry.facts[key] for part in wrapped(fact, room)])
    for index, parts in enumerate(itertools.zip_longest(*cells, fillvalue="")):
        code, *facts = (
            part + " " * (room + 2 - cell_len(part))
            for part, room in zip(parts, widths.values(), strict=True)
        )
        number = Piece(" " * 6) if index else entry.number("  ")
        yield [number, Piece(code, entry.style), Piece("".join(facts))]
    for note in entry.notes:
        yield from hanging(Piece("        ↳ ", "faint"), Piece(note, "faint"), width)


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
        entries.append(_entry(line, report.by, is_blamed=at in blamed, is_in_finding=at in marked))
    for _, section in itertools.groupby(entries, _section_of):
        _indent(list(section))
    return entries


def _entry(line: Line, by: Grouping | None, *, is_blamed: bool, is_in_finding: bool) -> Entry:
    code = visible(line.code)
    if line.runs > 1:
        code += f"  ×{line.runs:,}"
    saves, only_counted = _saves(line.saves, by)
    if not saves and any(note.kind == "saves-nothing" for note in line.notes):
        saves = ["nothing"]
    columns = {"view": _views(line.views), "saves": saves, "bumps": _bumps(line.bumps, by)}
    facts = {key: list(map(visible, words)) for key, words in columns.items()}
    notes = [note.text for note in line.notes if note.kind != "saves-nothing"]
    return Entry(line, code, facts, notes, is_blamed, is_in_finding, only_counted)


def _indent(section: list[Entry]) -> None:
    """Indent the code by two spaces for each level that occurs in the section."""
    levels = sorted({entry.line.indent for entry in section})
    for entry in section:
        entry.code = "  " * levels.index(entry.line.indent) + entry.code


def _views(views: list[Viewed]) -> list[str]:
    by_owner: dict[str, list[str]] = {}
    for view in views:
        owner = view.owner or "an unnamed tensor"
        if view.owner == view.name:
            owner = f"the earlier {owner}"
        by_owner.setdefault(owner, []).append(glued(view.name))
    return [f"{', '.join(names)}{GLUE}→ {glued(owner)}" for owner, names in by_owner.items()]


def _saves(saves: list[Saved], by: Grouping | None) -> tuple[list[str], int]:
    """Return the words for a line's saves, and how many of them are only counted."""
    if by in ("module", "op"):
        return _save_counts(saves, by), 0
    named = saves
    if len(saves) > NAMED_PER_CELL:
        named = [save for save in saves if not save.is_internal]
    words = _save_names(named)
    if rest := len(saves) - len(named):
        words.append(glued(f"+{rest:,} internal" if words else f"{rest:,} internal"))
    return words, rest


def _save_counts(saves: list[Saved], by: Grouping) -> list[str]:
    groups = (save.operation if by == "op" else save.module or "outside modules" for save in saves)
    return [f"{group}:{GLUE}{number}" for group, number in Counter(groups).items()]


def _save_names(saves: list[Saved]) -> list[str]:
    by_operation: dict[str, dict[str, None]] = {}
    for save in saves:
        name = f"result {save.name or ''}".strip() if save.is_result else save.name or "unnamed"
        by_operation.setdefault(save.operation, {})[glued(f"{name} v{save.version}")] = None
    return [f"{operation}: {', '.join(names)}" for operation, names in by_operation.items()]


def _bumps(bumps: list[Bump], by: Grouping | None) -> list[str]:
    shown = bumps
    if sum(bump.name is None for bump in bumps) > 1:
        shown = [bump for bump in bumps if bump.name]
    if len(shown) > NAMED_PER_CELL and by is None:
        shown = shown[: NAMED_PER_CELL - 1]
    words = list(map(_bump, shown))
    if rest := len(bumps) - len(shown):
        words.append(glued(f"+{rest:,} more" if words else f"{rest:,} unnamed"))
    return words


def _bump(bump: Bump) -> str:
    versions = f"{bump.before}→{bump.after}"
    if bump.before == bump.after:
        versions = "no bump" if bump.before is None else f"stays v{bump.before}"
    others = list(map(glued, bump.aliases))
    if len(others) > NAMED_PER_CELL:
        others[NAMED_PER_CELL - 1 :] = [glued(f"{len(others) - NAMED_PER_CELL + 1} more")]
    also = f" (also{GLUE}{', '.join(others)})" if others else ""
    return glued(f"{bump.name or 'unnamed'} {versions}") + also
