"""`%autograd_fix` prints and inserts a rewrite, or puts it into the live functions."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import linecache
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError

from inplace_magic.notebook.cells import ShellCells
from inplace_magic.notebook.fix.offer import InsertedCell, Offer, outline
from inplace_magic.notebook.fix.replay import Replay
from inplace_magic.render.layout import visible
from inplace_magic.render.unified_diff import unified_diff
from inplace_magic.report import EditedSource, Fix, Report
from inplace_magic.source.document import Document
from inplace_magic.source.files import patch_root
from inplace_magic.verify.live_code import compile_document, replacements
from inplace_magic.words import listed, listed_code

_NUMBERS = itertools.count(1)


def chosen(report: Report, number: int | None) -> Fix:
    """Return the choice with this number, or the fix if there is no number."""
    if number is None and report.fix:
        return report.fix
    if number is not None and 1 <= number <= len(report.alternatives):
        return report.alternatives[number - 1]
    raise UsageError(_why_none_is_chosen(report, number))


def _why_none_is_chosen(report: Report, number: int | None) -> str:
    if count := len(report.alternatives):
        numbers = " or ".join(f"`%autograd_fix {each}`" for each in range(1, count + 1))
        lead = "The last check left a choice" if number is None else f"There is no choice {number}"
        return f"{lead}: use {numbers}."
    if report.fix:
        return f"There is no choice {number}, only a fix: use `%autograd_fix`."
    if not report.findings:
        return "The last check found nothing to fix."
    if report.is_light:
        return (
            f"The light check gives no rewrite: run {report.file} again with `%%autograd_check` "
            "as its first line."
        )
    return "The last check has advice but no certain rewrite."


def insert(offer: Offer, fix: Fix, cells: ShellCells) -> None:
    """Print a diff for the edited files, and hand over a cell with all the rest."""
    if files := [source for source in fix.sources if not source.is_cell]:
        _print_diff(files)
    cell = InsertedCell(offer, fix.sources, cells)
    replay = cell.replay()
    if cell.is_edited or cell.needs_more_than_the_cell(replay.steps):
        _hand_over(cell.text(replay.steps), cells.shell)
    apply_builds_models = cell.models_built(cell.replay(is_applied=True).steps)
    way_to_keep = "" if apply_builds_models else " To keep them, use `--apply`."
    _print_side_effects(cell, replay, way_to_keep)


def apply(offer: Offer, fix: Fix, cells: ShellCells) -> None:
    """Put the edits into the live functions, and say what has to run next."""
    cell = InsertedCell(offer, fix.sources, cells)
    for source in fix.sources:
        if source.file != offer.report.file:
            _apply_source(source, cells)
    replay = cell.replay(is_applied=True)
    unreached = _unreached_edits(offer, fix, cell, replay)
    if unreached:
        again = dict.fromkeys([*(past.cell.name for past in replay.steps), offer.report.file])
        print(
            f"The edit in {listed(unreached)} is in code that has already run, so what it built "
            f"stays as it is. With that edit, run again: {', '.join(again)}."
        )
    if cell.is_edited or cell.needs_more_than_the_cell(replay.steps):
        print("Run this cell next:")
        _hand_over(cell.text(replay.steps), cells.shell)
    elif not unreached:
        print(f"Run {offer.report.file} again.")
    _print_side_effects(cell, replay)


def _apply_source(source: EditedSource, cells: ShellCells) -> None:
    if names := _replace_live_code(source, cells):
        holder = "cell" if source.is_cell else "file"
        print(
            f"Changed {listed_code(names)} in the live objects. The {holder} {source.file} "
            "still holds the old text: `%autograd_fix` prints the new one."
        )


def _unreached_edits(offer: Offer, fix: Fix, cell: InsertedCell, replay: Replay) -> list[str]:
    """Name the cells and files with an edit in code that has run, and will not be called again."""
    names = [past.cell.name for past in replay.steps if past in cell.edited_statements]
    files = (source for source in fix.sources if not source.is_cell)
    names += [source.file for source in files if _edits_what_has_run(source, offer)]
    return list(dict.fromkeys(names))


def _hand_over(text: str, shell: Any) -> None:
    """Insert a new cell, and print it too, since not every front end takes one."""
    print(*(visible(line, tab="\t") for line in text.splitlines()), sep="\n")
    shell.set_next_input(text)


def _print_diff(sources: list[EditedSource]) -> None:
    paths = [Path(source.file).resolve() for source in sources]
    root = patch_root(paths, Path.cwd())
    for source, path in zip(sources, paths, strict=True):
        print(unified_diff(dataclasses.replace(source, file=str(path.relative_to(root)))), end="")
    print(
        f"# Apply this with `git apply` in {root}. The kernel keeps the old code until it is "
        "restarted, or until `%autograd_fix --apply`."
    )


def _print_side_effects(cell: InsertedCell, replay: Replay, way_to_keep: str = "") -> None:
    """Print what running the inserted cell does besides the fix."""
    if models := cell.models_built(replay.steps):
        print(f"# This builds {listed_code(models)} anew, so the weights start over.{way_to_keep}")
    if calls := cell.saving_again(replay.steps):
        print(f"# This runs {listed_code(calls)} again. Take that out to keep the saved file.")
    for warning in replay.warnings:
        print(f"# {warning}")


def _replace_live_code(source: EditedSource, cells: ShellCells) -> list[str]:
    """Give the live functions their edited code, and return the names of those that differ."""
    edited = _document(source, source.after, cells)
    filename = f"<fixed {source.file}, {next(_NUMBERS)}>"

    def is_original(document: Document | None) -> bool:
        known = (source.file, source.before.rstrip())
        return document is not None and (document.name, document.text.rstrip()) == known

    original = _document(source, source.before, cells)
    found = replacements(original, compile_document(edited, filename), is_original)
    cells.applied[filename] = edited
    linecache.cache[filename] = (0, None, edited.compiled.splitlines(keepends=True), filename)
    for function, code in found:
        function.__code__ = code
    changed = _changed_functions(original, edited)
    names = (new.co_qualname for _, new in found if (new.co_name, new.co_firstlineno) in changed)
    return list(dict.fromkeys(names))


def _document(source: EditedSource, text: str, cells: ShellCells) -> Document:
    return cells.as_cell(source.file, text) if source.is_cell else Document(source.file, text)


def _changed_functions(original: Document, edited: Document) -> set[tuple[str, int]]:
    """Return the name and the first line of code of each function that was edited."""
    before = set(map(ast.dump, original.functions))
    changed = set()
    for node in edited.functions:
        if ast.dump(node) not in before:
            decorators = getattr(node, "decorator_list", None)
            first = decorators[0] if decorators else node
            changed.add((getattr(node, "name", "<lambda>"), first.lineno))
    return changed


def _edits_what_has_run(source: EditedSource, offer: Offer) -> bool:
    before, after = Document(source.file, source.before), Document(source.file, source.after)
    ran = offer.functions_run(source.file)
    return outline(before.tree, ran) != outline(after.tree, ran)
