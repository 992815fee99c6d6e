"""Words what only the kernel knows: what a cell has left in it, and what to run next."""

from __future__ import annotations

import os
from collections.abc import Iterator

from inplace_magic.notebook import leftovers
from inplace_magic.notebook.cells import ShellCells
from inplace_magic.notebook.fix.offer import InsertedCell, Offer
from inplace_magic.notebook.fix.replay import Replay
from inplace_magic.notebook.leftovers import LeftHook
from inplace_magic.report import Report
from inplace_magic.verify.undo.undo import named
from inplace_magic.words import listed, listed_code


def advice_on_old_code(report: Report, cells: ShellCells) -> list[str]:
    """Name the faulty code that is no longer the user's text, and so may be mended already."""
    return [*_on_old_classes(report, cells), *_on_old_files(report, cells)]


def _on_old_classes(report: Report, cells: ShellCells) -> Iterator[str]:
    old = leftovers.old_instances(report.findings, cells.shell.user_ns)
    if old:
        replay = InsertedCell(Offer(report), (), cells).replay(remade=[*old], outdated=old.values())
        again = _cells_of(replay)
        yield (
            f"{listed_code(old)} still uses the old {listed_code(dict.fromkeys(old.values()))}, "
            "from before you changed the class. "
            + (f"Run {again} again, then this cell." if again else "Make it anew.")
        )


def _on_old_files(report: Report, cells: ShellCells) -> Iterator[str]:
    places = (place for finding in report.findings for place in (*finding.writes, *finding.saves))
    for file in dict.fromkeys(place.file for place in places if not place.code):
        if file in cells.outdated:
            yield (
                f"{file} has changed since it was imported, and its old code ran. Restart the "
                "kernel, or reload it and make its objects anew."
            )


def on_left_hooks(hooks: list[LeftHook]) -> Iterator[str]:
    for name in dict.fromkeys(hook.name for hook in hooks):
        owners = dict.fromkeys(hook.owner for hook in hooks if hook.name == name)
        yield (
            f"The hook `{name}` is still registered on {listed_code(owners, 2)}, and would run "
            "beside the new one."
        )


def on_rollback(gaps: list[str], touched: set[str]) -> list[str]:
    """`gaps` say what was not put back, and `touched` holds the paths that the run wrote."""
    restored = "variables, gradients, optimizer state and hooks were rolled back."
    files = [path for path in touched if os.path.isfile(path) and "__pycache__" not in path]
    if gaps:
        lines = [f"The rollback is partial: {'; '.join(gaps)}. Other {restored}"]
    else:
        lines = [restored.capitalize() if files else f"Nothing: {restored}"]
    if files:
        lines.append(f"Files are not rolled back: this run wrote {named(files)}.")
    return lines


def next_step(offer: Offer, cells: ShellCells) -> str:
    report = offer.report
    if report.fix:
        words = "`%autograd_fix` gives you this as one cell to run."
        if any(source.file != report.file for source in report.fix.sources):
            words += " With `--apply` it changes the live functions, and keeps weights."
        return words
    if report.alternatives:
        return "`%autograd_fix N` gives you choice N as one cell to run."
    if report.advice and all(finding.kind != "graph-reused" for finding in report.findings):
        return ""
    again = _cells_of(InsertedCell(offer, (), cells).replay())
    return f"This cell starts from a spent graph: run {again} again before it." if again else ""


def _cells_of(replay: Replay) -> str:
    return listed(list(dict.fromkeys(past.cell.name for past in replay.steps)), 8)
