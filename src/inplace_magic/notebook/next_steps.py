"""Words what only the kernel knows: what a cell has left in it, and what to run next."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace

from inplace_magic.notebook import leftovers
from inplace_magic.notebook.cells import ShellCells
from inplace_magic.notebook.fix.inserted_cell import InsertedCell
from inplace_magic.notebook.fix.offer import Offer
from inplace_magic.notebook.leftovers import LeftHook
from inplace_magic.report import Finding, Fix, Report
from inplace_magic.source.registry import SOURCES
from inplace_magic.verify.undo.undo import named
from inplace_magic.words import listed, listed_code

UNTRIED = "This fix has not been tried. To try it, start the cell with `%%autograd_check --verify`."


def advice_on_old_code(offer: Offer, cells: ShellCells) -> list[str]:
    """Name the faulty code that is no longer the user's text, and so may be mended already."""
    return [*_on_old_files(offer.report, cells)] or [*_on_old_classes(offer, cells)]


def _on_old_classes(offer: Offer, cells: ShellCells) -> Iterator[str]:
    old = leftovers.old_instances(offer.report.findings, cells.shell.user_ns)
    if not old:
        return
    classes = dict.fromkeys(kind.__name__ for kind in old.values())
    cell = InsertedCell(offer, cells)
    cell.rebuild(old, classes)
    again = cell.earlier_cells
    anew = f"run {again} again" if again else "make it anew"
    way = f"To build it from the new one, {anew}."
    if all(map(leftovers.is_built_alike, old.values())):
        names = " ".join(dict.fromkeys(map(_name_to_update, old.values())))
        way = (
            f"To give it the new code and keep its weights, run `%autograd_fix --update {names}`. "
            f"To start over, {anew}."
        )
    yield (
        f"{listed_code(old)} still uses the old {listed_code(classes)}, from before you changed "
        f"the class. {way} Then run this cell."
    )


def _name_to_update(kind: type) -> str:
    codes = (method.__code__ for method in leftovers.methods_of(kind))
    files = (found for found in map(SOURCES.document_of, codes) if found and not found.is_cell)
    return next((file.name for file in files), kind.__name__)


def _on_old_files(report: Report, cells: ShellCells) -> Iterator[str]:
    places = (place for finding in report.findings for place in (*finding.writes, *finding.saves))
    for file in dict.fromkeys(place.file for place in places if not place.code):
        if file in cells.outdated:
            yield (
                f"{file} has changed since it was imported, and its old code ran. To give your "
                f"objects its new functions and keep their weights, run `%autograd_fix --update "
                f"{file}`, then this cell. For an edit to `__init__` or outside the functions, "
                "restart the kernel."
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


def on_warning(finding: Finding) -> str:
    return (
        f"warning: {finding.message}. This matters only if you call backward on that result "
        "later. Otherwise, ignore it."
    )


def as_first_error(finding: Finding) -> str:
    """Word a finding that a second run of its cell may hide behind a freed graph."""
    if finding.kind == "graph-reused":
        return ""
    lines = "".join(f": `{place.code}`" for place in finding.writes[:1])
    return f"{finding.message}{lines}."


def on_unchecked_error(offer: Offer, cells: ShellCells) -> str:
    cell = InsertedCell(offer, cells)
    if cell.needs_preparing:
        return _checking_together(cell)
    return (
        "To see the lines and a fix, put `%%autograd_check` on the first line of this cell and "
        "run it again."
    )


def on_known_error(offer: Offer) -> str:
    return (
        f"The report under {offer.report.file} is for this cell. {_taking_a_rewrite(offer.report)}"
    )


def advice_on_unseen_lines(offer: Offer, earlier: Offer | None, cells: ShellCells) -> list[str]:
    """Say how to get a full check of all the fault's lines, if this check was not one."""
    report = offer.report
    unseen = [each for each in report.findings if not each.saves and each.severity == "error"]
    is_guess = any(finding.kind == "graph-reused" for finding in unseen)
    is_blind = not offer.has_rewrites and any(each.kind == "saved-modified" for each in unseen)
    if not (report.is_light or is_guess or is_blind):
        return []
    cell = InsertedCell(replace(offer, needs_check=True), cells)
    if cell.needs_preparing:
        return [*_on_first_error(offer, earlier), _checking_together(cell)]
    if report.is_light:
        return [
            "To see all the lines and a fix, run `%autograd_fix`. It gives you this cell under "
            "the full check."
        ]
    return []


def _on_first_error(offer: Offer, earlier: Offer | None) -> Iterator[str]:
    """A failed backward frees part of the graph, so a second run of its cell fails otherwise."""
    is_rerun = earlier and earlier.first_error and offer.cell and earlier.is_for(offer.cell)
    if earlier and is_rerun and offer.report.findings[0].kind == "graph-reused":
        yield f"This cell's last run freed the graph. Its error was: {earlier.first_error}"


def _checking_together(cell: InsertedCell) -> str:
    if not cell.earlier_cells:
        return (
            "This cell would now start from what its failed run left behind. To see all the lines "
            "and a fix, run `%autograd_fix`: it gives you one cell that clears that and checks it."
        )
    return (
        f"This cell builds on {cell.earlier_cells}. To see all the lines and fixes, run "
        "`%autograd_fix`: it gives you one cell that checks them together."
    )


def next_step(offer: Offer, cells: ShellCells) -> str:
    if offer.needs_check:
        return _taking_a_rewrite(offer.report)
    return " ".join(filter(None, [_taking_a_rewrite(offer.report), *_on_graphs(offer, cells)]))


def _on_graphs(offer: Offer, cells: ShellCells) -> Iterator[str]:
    """Name the cells that made the graph of a `graph-reused`, where no inserted cell does."""
    reused = [finding for finding in offer.report.findings if finding.kind == "graph-reused"]
    if not reused:
        return
    cell = InsertedCell(offer, cells)
    if not reused[0].saves and (once := cell.computed_once()):
        cell.rebuild(once.values(), ())
        if cell.earlier_cells:
            yield (
                f"{listed_code(once)} was computed before the check. To see its line and all "
                f"fixes, run `%autograd_check on`, then {cell.earlier_cells} again, then this cell."
            )
            yield from cell.replay.side_effects()
    elif cell.earlier_cells and not offer.has_rewrites:
        yield f"This cell starts from a spent graph: run {cell.earlier_cells} again before it."


def _taking_a_rewrite(report: Report) -> str:
    words = []
    fix, choices = report.fix or report.partial_fix, report.alternatives
    if fix:
        words.append(_taking(fix, "%autograd_fix", "this fix"))
    if len(choices) == 1:
        words.append(_taking(choices[0], "%autograd_fix 1", "the other" if fix else "this fix"))
    elif choices:
        words.append(
            _taking(next(filter(_files_of, choices), choices[0]), "%autograd_fix N", "choice N")
        )
    return " ".join(words)


def _taking(fix: Fix, command: str, what: str) -> str:
    if files := _files_of(fix):
        return f"`{command} --write` puts {what} into {listed(files)} and into your live objects."
    return f"`{command}` gives you {what} as one cell to run."


def _files_of(fix: Fix) -> list[str]:
    return [source.file for source in fix.sources if not source.is_cell]
