"""`%autograd_fix` inserts a cell, and on request puts a rewrite into live functions and files."""

from __future__ import annotations

import dataclasses
import itertools
import linecache
import time
from collections.abc import Iterable
from pathlib import Path

from IPython.core.error import UsageError

from inplace_magic.notebook.cells import ShellCells
from inplace_magic.notebook.fix.change import Change
from inplace_magic.notebook.fix.inserted_cell import InsertedCell
from inplace_magic.notebook.fix.offer import Offer
from inplace_magic.render.layout import visible
from inplace_magic.render.unified_diff import unified_diff
from inplace_magic.report import EditedSource, Fix, Report
from inplace_magic.rewrite import disk
from inplace_magic.source import code_objects
from inplace_magic.source.files import patch_root
from inplace_magic.source.registry import SOURCES
from inplace_magic.verify.live_code import Swap, compile_document, replacements, swap
from inplace_magic.words import listed, listed_code

_NUMBERS = itertools.count(1)


def chosen(report: Report, number: int | None) -> Fix:
    """Return the choice with this number, or the fix if there is no number."""
    if number is None and (fix := report.fix or report.partial_fix):
        return fix
    if number is not None and 1 <= number <= len(report.alternatives):
        return report.alternatives[number - 1]
    raise UsageError(_why_none_is_chosen(report, number))


def _why_none_is_chosen(report: Report, number: int | None) -> str:
    ways = [f"`%autograd_fix {n}`" for n in range(1, len(report.alternatives) + 1)]
    if report.fix or report.partial_fix:
        ways.insert(0, "`%autograd_fix` for the fix")
    if ways:
        lead = "The last check left a choice" if number is None else f"There is no choice {number}"
        return f"{lead}: use {' or '.join(ways)}."
    if not report.findings:
        return "The last check found nothing to fix."
    return " ".join(["The last check has no certain rewrite.", *report.advice])


def insert_check(offer: Offer, cells: ShellCells) -> None:
    """Hand over a cell that meets the fault again, under the full check."""
    cell = InsertedCell(offer, cells)
    _hand_over(cell.text(), offer, cells)
    _print_comments([*cell.notes(), "Run this cell to see the lines behind the error, and a fix."])


def insert(offer: Offer, fix: Fix, cells: ShellCells, command: str) -> None:
    """Print a diff for the edited files, and hand over a cell for the edited cells."""
    cell = InsertedCell(offer, cells, offer.sources_of(fix))
    if files := [source for source in fix.sources if not source.is_cell]:
        _print_diff(files, command)
    if len(files) < len(fix.sources):
        _hand_over(cell.text(), offer, cells)
        _print_comments([*cell.notes(), *_on_old_text(cell.changes)])
        if any(source not in fix.sources for source in offer.taken):
            _print_comments(["If another choice has run, what it did to your tensors stays."])
        offer.taken += (source for source in fix.sources if source.is_cell)


def apply(offer: Offer, fix: Fix, cells: ShellCells, command: str, *, writes: bool) -> None:
    """Put the edits into the live objects, and with `writes` into the files. Say what is next."""
    cell = InsertedCell(offer, cells, offer.sources_of(fix))
    swaps = {change: _swaps(change, cells, is_saved=writes) for change in cell.changes}
    if writes:
        _write([change for change in cell.changes if not change.source.is_cell], offer, cells)
    offer.taken += fix.sources
    reached = [_make_live(change, swaps[change]) for change in cell.changes]
    for lines in cell.switches():
        exec(lines, dict(cells.shell.user_ns))
        print(f"Changed the live model, which keeps its weights:\n{lines}")
    if not writes:
        _note_unsaved(cell.changes, cells, command)
    if all(reached):
        _say_what_is_next(cell, offer, cells)


def _say_what_is_next(cell: InsertedCell, offer: Offer, cells: ShellCells) -> None:
    if not (cell.is_edited or cell.needs_preparing):
        print(f"Run {offer.report.file} again.")
    else:
        repeats = f", which repeats part of {cell.earlier_cells}" if cell.earlier_cells else ""
        print(f"Run this cell next{repeats}:")
        _hand_over(cell.text(is_live=True), offer, cells)
    _print_comments([*cell.notes(), *_on_old_text(cell.changes)])


def _swaps(change: Change, cells: ShellCells, *, is_saved: bool) -> list[Swap]:
    """Return the live functions of a source, each with its edited code."""
    name, after = change.source.file, change.after
    if is_saved and not after.is_cell:
        filename = str(SOURCES.path_of(name))
    else:
        filename = f"<fixed {name}, {next(_NUMBERS)}>"
        cells.applied[filename] = after
        linecache.cache[filename] = (0, None, after.compiled.splitlines(keepends=True), filename)
    code = compile_document(after, filename)
    found = (replacements(version, code) for version in (after, *change.versions))
    return list(dict(itertools.chain(*found)).items())


def _make_live(change: Change, swaps: list[Swap]) -> bool:
    """Swap the code in and say so. Return whether the edit is now in force."""
    name = change.source.file
    edited = set(map(code_objects.place_of, change.functions))
    reached = [(f, code) for f, code in swaps if (code.co_name, code.co_firstlineno) in edited]
    swap(swaps)
    if names := dict.fromkeys(c.co_qualname for _, c in reached if c.co_name != "__init__"):
        print(f"Changed {listed_code(names)} in the live objects.")
    if edited and not reached and not change.switched_off:
        print(
            f"No live function was changed: none runs the code of {name} that was checked. "
            "Run the check again, to see what runs now."
        )
        return False
    if not change.after.is_cell and any(map(change.is_spent, change.after.tree.body)):
        print(
            f"The edit outside the functions of {name} takes effect only when that is imported. "
            "With the file edited, restart the kernel and run the cells again."
        )
        return False
    return True


def _write(changes: list[Change], offer: Offer, cells: ShellCells) -> None:
    """Edit the files, unless one holds a text that the fix was not made for."""
    sources = []
    for change in changes:
        name = change.source.file
        path = str(SOURCES.path_of(name))
        known = [each.text for each in (change.after, *change.versions)]
        saved = SOURCES.document(path)
        if saved and saved.text not in (*known, cells.unsaved.get(name)):
            raise UsageError(
                f"Nothing was written: {name} has been edited since the check. Run "
                f"{offer.report.file} again under the check, for a fix that fits the new text."
            )
        sources.append(EditedSource(path, saved.text if saved else "", change.after.text, False))
    try:
        disk.apply([each for each in sources if each.before != each.after], Path(), time.time_ns())
    except disk.CannotApply as obstacle:
        raise UsageError(
            f"Nothing was written: {obstacle}. `--apply` changes only the live objects."
        ) from None
    linecache.checkcache()
    names = listed([change.source.file for change in changes])
    print(f"The fix is written to {names}." if names else "This fix edits no file.")


def _note_unsaved(changes: list[Change], cells: ShellCells, command: str) -> None:
    for change in (each for each in changes if not each.source.is_cell):
        name = change.source.file
        saved = SOURCES.document(str(SOURCES.path_of(name)))
        if saved and saved.text == change.source.before:
            cells.unsaved[name] = saved.text
        if saved and saved.text == cells.unsaved.get(name) != change.after.text:
            print(f"The file {name} still holds the old text: `{command} --write` edits it.")


def _on_old_text(changes: list[Change]) -> list[str]:
    sources = (change.source for change in changes)
    names = [each.file for each in sources if each.is_cell and each.before != each.after]
    return [f"{name} still holds the old text: make the report's edit there too." for name in names]


def _hand_over(text: str, offer: Offer, cells: ShellCells) -> None:
    """Insert a new cell, and print it too, since not every front end takes one."""
    print(*(visible(line, tab="\t") for line in text.splitlines()), sep="\n")
    cells.shell.set_next_input(text)
    offer.inserted.append(text)


def _print_diff(sources: list[EditedSource], command: str) -> None:
    paths = [SOURCES.path_of(source.file).resolve() for source in sources]
    root = patch_root(paths, Path.cwd())
    for source, path in zip(sources, paths, strict=True):
        print(unified_diff(dataclasses.replace(source, file=str(path.relative_to(root)))), end="")
    _print_comments(
        [
            f"No file was changed. `{command} --write` makes this edit, and gives your live "
            "objects the new code.",
            f"Or use `git apply` in {root}, and then `{command} --apply`.",
        ]
    )


def _print_comments(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        print(f"# {visible(sentence)}")
