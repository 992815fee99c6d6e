"""Words the views, saves and writes of one line, and the legend that explains those words.

Code stands between backticks. A line that ran several times shows no versions, since they differ
from run to run, and PyTorch's message has those of the last one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from inplace_magic.render.layout import GLUE, glued
from inplace_magic.report import Bump, Grouping, Line, Saved, Viewed
from inplace_magic.words import counted, listed, listed_code, quoted

NAMED_PER_CELL = 4


@dataclass(frozen=True)
class Facts:
    views: list[str]
    saves: list[str]
    writes: list[str]
    notes: list[str]
    only_counted: int  # the number of saved tensors that are not named

    def sentences(self) -> list[str]:
        """Return the views, saves and writes in a form that needs no column heads."""
        writes = [f"writes {', '.join(self.writes)}"] if self.writes else []
        return [*self.views, *self.saves, *writes]


def facts_of(line: Line, by: Grouping | None) -> Facts:
    saves, only_counted = _saves(line, by)
    if not saves and any(note.kind == "saves-nothing" for note in line.notes):
        saves = ["keeps nothing"]
    notes = [note.text for note in line.notes if note.kind != "saves-nothing"]
    return Facts(_views(line.views), saves, _bumps(line, by), notes, only_counted)


def legend(lines: list[Line]) -> Iterator[str]:
    """Explain each word and sign that the rows of these lines use."""
    once = [line for line in lines if line.runs == 1]
    if any(line.saves or line.notes for line in lines):
        yield "To keep or save a tensor is to hold it, without a copy, for backward to use."
    if any(line.views for line in lines):
        yield "A view shares its memory with another tensor, so a write changes both."
    if any(line.saves or line.bumps for line in once):
        yield "`v0` is a tensor's version: how many in-place writes it has had."
    if runs := next((line.runs for line in lines if line.runs > 1), None):
        yield f"`×{runs:,}` is how often a line ran."


def _views(views: list[Viewed]) -> list[str]:
    by_owner: dict[str, list[str]] = {}
    for view in views:
        owner = quoted(view.owner, "a temporary")
        if view.owner == view.name:
            owner = f"the earlier {owner}"
        by_owner.setdefault(owner, []).append(quoted(view.name))
    return [
        f"{', '.join(names)} {'are views' if len(names) > 1 else 'is a view'} of {owner}"
        for owner, names in by_owner.items()
    ]


def _saves(line: Line, by: Grouping | None) -> tuple[list[str], int]:
    """Return the words for a line's saves, and how many of them are only counted."""
    saves = line.saves
    if by in ("module", "op"):
        return _save_counts(saves, by), 0
    are_many = len(saves) > 2 * NAMED_PER_CELL
    by_saver: dict[str, list[Saved]] = {}
    rest = []
    for save in saves:
        if are_many and save.is_internal:
            rest.append(save)
        else:
            by_saver.setdefault(save.saver, []).append(save)
    words = [f"`{saver}` keeps {_kept(kept, line)}" for saver, kept in by_saver.items()]
    if rest:
        words.append(f"{_savers(rest)} {counted(len(rest), 'more tensor' if words else 'tensor')}")
    return words, len(rest)


def _savers(saves: list[Saved]) -> str:
    """Return a subject and a verb for saves that are only counted."""
    savers = list(dict.fromkeys(save.saver for save in saves))
    if len(savers) == 1:
        return f"`{savers[0]}` keeps"
    if len(savers) < NAMED_PER_CELL:
        return f"{listed_code(savers)} keep"
    return f"{len(savers):,} {'layers' if saves[0].module else 'operations'} keep"


def _save_counts(saves: list[Saved], by: Grouping) -> list[str]:
    groups = (save.operation if by == "op" else save.module or "outside modules" for save in saves)
    return [f"{group}:{GLUE}{number}" for group, number in Counter(groups).items()]


def _kept(saves: list[Saved], line: Line) -> str:
    named = dict.fromkeys(_with_version(save, line) for save in saves if save.name)
    described = Counter(save.words for save in saves if not save.name)
    words = [*named, *(_described(what, number) for what, number in described.items())]
    return listed(words, most=len(words))


def _with_version(save: Saved, line: Line) -> str:
    return f"{save.words}{GLUE}v{save.version}" if line.runs == 1 else f"{save.words}"


def _described(words: str | None, number: int) -> str:
    if words is None:
        return "an intermediate result" if number == 1 else f"{number} intermediate results"
    return words if number == 1 else f"{words} ({number} tensors)"


def _bumps(line: Line, by: Grouping | None) -> list[str]:
    shown = line.bumps
    if len(shown) > NAMED_PER_CELL or sum(not bump.name for bump in shown) > 1:
        shown = [bump for bump in shown if bump.name]
    if len(shown) > NAMED_PER_CELL and by is None:
        shown = shown[: NAMED_PER_CELL - 1]
    words = [_bump(bump, line) for bump in shown]
    if rest := len(line.bumps) - len(shown):
        words.append(
            glued(f"{rest:,} more") if words else f"{counted(rest, 'tensor')} inside the call"
        )
    return words


def _bump(bump: Bump, line: Line) -> str:
    words = quoted(bump.name, f"a tensor in `{bump.writer}`" if bump.writer else "a temporary")
    if bump.before is not None and bump.before == bump.after:
        words += ", unnoticed by PyTorch"
    elif bump.before is not None and line.runs == 1:
        words += f"{GLUE}v{bump.before}→{bump.after}"
    others = list(map(quoted, bump.aliases))
    if len(others) > NAMED_PER_CELL:
        others[NAMED_PER_CELL - 1 :] = [glued(f"{len(others) - NAMED_PER_CELL + 1} more")]
    return f"{words} (also{GLUE}{', '.join(others)})" if others else words
