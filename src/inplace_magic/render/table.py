"""The table of lines: what each row says, which rows fold, and its two layouts."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from rich.cells import cell_len

from inplace_magic.render.layout import (
    GLUE,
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


@dataclass
class Entry:
    """A line in words."""

    line: Line
    code: str
    facts: dict[str, list[str]]  # by the keys of TITLES
    notes: list[str]
    is_blamed: bool
    is_in_finding: bool
    only_counted: int  # saved tensors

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
        label = f"{'✗' * self.is_blamed}{self.line.line:>{4 - self.is_blamed}}"
        return Piece(label + after, self.style or "faint")


class Table:
    def __init__(self, report: Report, most: int | None = None) -> None:
        """A long table folds its empty rows, and then the least telling ones beyond `most`."""
        self._report = report
        self._all = self.entries = _entries(report)
        if report.by is None and (len(self._all) > SCREEN_ROWS or most is not None):
            filled = [entry for entry in self._all if not entry.is_empty]
            kept = set(map(id, sorted(filled, key=lambda e: e.interest, reverse=True)[:most]))
            self.entries = [entry for entry in filled if id(entry) in kept]

    def sections(self) -> Iterator[tuple[str | None, list[Entry]]]:
        """Runs of rows from one function of one source, each with its heading if it needs one."""
        groups = [(key, list(run)) for key, run in itertools.groupby(self.entries, _section_of)]
        for (file, function), entries in groups:
            title = f"{file}, in {function}" if function else file
            is_plain = len(groups) == 1 and title == self._report.file
            yield None if is_plain else title, entries

    def footnotes(self) -> Iterator[str]:
        ask = self._report.by_syntax.format
        shown = set(map(id, self.entries))
        folded = [entry for entry in self._all if id(entry) not in shown]
        if folded and all(entry.is_empty for entry in folded):
            yield f"{_which(folded)}: no view, save or write to list. `{ask('line')}` shows all."
        elif folded:
            yield f"{_which(folded)} folded. `{ask('line')}` shows all."
        counted = sum(e.only_counted for e in self.entries if e.only_counted > NAMED_PER_CELL)
        if counted:
            either = f"`{ask('module')}` or `{ask('op')}`"
            yield f"{counted:,} saved tensors are only counted. {either} sorts them."

    def rows(self, width: int) -> Iterator[Row]:
        """In columns where they fit, else with the facts under their line."""
        widths = self._column_widths(width)
        if widths:
            titles = [
                Piece(TITLES.get(key, key).ljust(n + 2), "strong") for key, n in widths.items()
            ]
            yield [Piece("line  ", "strong"), *titles]
        for title, entries in self.sections():
            yield from heading(title, width) if title else ()
            for entry in entries:
                if widths:
                    yield from _in_columns(entry, widths, width)
                else:
                    yield from (*code_rows(entry, width), *fact_rows(entry, width))
        for words in self.footnotes():
            yield from hanging(Piece("     … ", "faint"), Piece(words, "faint"), width)

    def _column_widths(self, width: int) -> dict[str, int] | None:
        if not self.entries:
            return None
        wanted = {"code": max(4, *(cell_len(entry.code) for entry in self.entries))}
        words = (word for entry in self.entries for word in entry.code.split())
        least = {
            "code": min(
                wanted["code"], max([LEAST_CODE_WIDTH, *(cell_len(word) + 8 for word in words)])
            )
        }
        for key, title in TITLES.items():
            if facts := [fact for entry in self.entries for fact in entry.facts[key]]:
                wanted[key] = max(len(title), *map(cell_len, facts))
                unbroken = (cell_len(part) for fact in facts for part in fact.split(" "))
                least[key] = min(wanted[key], max(LEAST_FACT_WIDTH, *unbroken))
        room = width - 4 - 2 * len(wanted)
        if sum(least.values()) > room:
            return None
        for key, most in wanted.items():  # spare room goes to the code first
            least[key] = min(most, least[key] + room - sum(least.values()))
        return least


def code_rows(entry: Entry, width: int) -> list[Row]:
    return [
        [Piece("     │ ", "faint") if index else entry.number(" │ "), Piece(part, entry.style)]
        for index, part in enumerate(wrapped_code(entry.code, width - 7))
    ]


def fact_rows(entry: Entry, width: int) -> Iterator[Row]:
    gutter = "     │   "
    for label, facts in entry.facts.items():
        if facts:
            together = (", " if label == "bumps" else "; ").join(facts)
            yield from hanging(
                Piece(gutter + label.ljust(7), "faint"), Piece(together), width, gutter
            )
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
    return entry.line.file, entry.line.function.partition(".<")[0].partition("<")[0]


def _which(entries: list[Entry]) -> str:
    if len(entries) > LISTED_NUMBERS or len({entry.line.file for entry in entries}) > 1:
        return f"{len(entries):,} more lines"
    return f"Line{'s' * (len(entries) > 1)} " + ", ".join(str(e.line.line) for e in entries)


def _entries(report: Report) -> list[Entry]:
    blamed = {(place.file, place.line) for finding in report.findings for place in finding.writes}
    marked = {(mark.file, mark.line) for finding in report.findings for mark in finding.marks}
    entries = []
    for line in report.lines:
        saves, only_counted = _saves(line.saves, report.by)
        notes = [note.text for note in line.notes if note.kind != "saves-nothing"]
        facts = {
            "view": _views(line.views),
            "saves": saves or ["nothing"] * (len(notes) < len(line.notes)),
            "bumps": _bumps(line.bumps, report.by),
        }
        facts = {label: list(map(visible, found)) for label, found in facts.items()}
        code = visible(line.code) + f"  ×{line.runs:,}" * (line.runs > 1)
        at = (line.file, line.line)
        entries.append(Entry(line, code, facts, notes, at in blamed, at in marked, only_counted))
    for _, run in itertools.groupby(entries, _section_of):
        section = list(run)
        indents = sorted({entry.line.indent for entry in section})
        for entry in section:
            entry.code = "  " * indents.index(entry.line.indent) + entry.code
    return entries


def _views(views: list[Viewed]) -> list[str]:
    by_owner: dict[str, list[str]] = {}
    for view in views:
        owner = "the earlier " * (view.owner == view.name) + (view.owner or "an unnamed tensor")
        by_owner.setdefault(owner, []).append(glued(view.name))
    return [f"{', '.join(names)}{GLUE}→ {glued(owner)}" for owner, names in by_owner.items()]


def _saves(saves: list[Saved], by: Grouping | None) -> tuple[list[str], int]:
    """The words for a line's saves, and how many of them are only counted."""
    if by in ("module", "op"):
        groups = Counter(
            s.operation if by == "op" else s.module or "outside modules" for s in saves
        )
        return [f"{group}:{GLUE}{number}" for group, number in groups.items()], 0
    named = [save for save in saves if len(saves) <= NAMED_PER_CELL or not save.is_internal]
    by_operation: dict[str, dict[str, None]] = {}
    for save in named:
        name = f"result {save.name or ''}".strip() if save.is_result else save.name or "unnamed"
        by_operation.setdefault(save.operation, {})[glued(f"{name} v{save.version}")] = None
    words = [f"{operation}: {', '.join(found)}" for operation, found in by_operation.items()]
    if rest := len(saves) - len(named):
        words.append(glued(f"{'+' * bool(words)}{rest:,} internal"))
    return words, rest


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
    change = f"{bump.before}→{bump.after}"
    if bump.before == bump.after:
        change = "no bump" if bump.before is None else f"stays v{bump.before}"
    others = list(map(glued, bump.aliases))
    if len(others) > NAMED_PER_CELL:
        others[NAMED_PER_CELL - 1 :] = [glued(f"{len(others) - NAMED_PER_CELL + 1} more")]
    also = f" (also{GLUE}{', '.join(others)})" if others else ""
    return glued(f"{bump.name or 'unnamed'} {change}") + also
