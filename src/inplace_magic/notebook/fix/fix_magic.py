"""What `%autograd_fix` does: prints and inserts a rewrite, or puts it into the live functions."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import linecache
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError

from inplace_magic.diagnose.places import listed, listed_code
from inplace_magic.notebook.cells import ShellCells
from inplace_magic.notebook.fix.offer import Offer, Recipe, outline
from inplace_magic.notebook.fix.replay import Replay
from inplace_magic.render.layout import visible
from inplace_magic.render.unified_diff import unified_diff
from inplace_magic.report import EditedSource, Fix, Report
from inplace_magic.source.document import Document
from inplace_magic.source.files import patch_root
from inplace_magic.verify.live_code import compile_document, replacements

_NUMBERS = itertools.count(1)


def chosen(report: Report, number: int | None) -> Fix:
    count = len(report.alternatives)
    if number is None and report.fix:
        return report.fix
    if number is not None and 1 <= number <= count:
        return report.alternatives[number - 1]
    if count:
        numbers = " or ".join(f"`%autograd_fix {each}`" for each in range(1, count + 1))
        lead = "The last check left a choice" if number is None else f"There is no choice {number}"
        raise UsageError(f"{lead}: use {numbers}.")
    if report.fix:
        raise UsageError(f"There is no choice {number}, only a fix: use `%autograd_fix`.")
    if report.is_light and report.findings:
        raise UsageError(
            f"The light check gives no rewrite: run {report.file} again with `%%autograd_check` "
            "as its first line."
        )
    reason = "has advice but no certain rewrite" if report.findings else "found nothing to fix"
    raise UsageError(f"The last check {reason}.")


def insert(offer: Offer, fix: Fix, cells: ShellCells) -> None:
    files = [change for change in fix.sources if not change.is_cell]
    if files:
        _print_patch(files)
    recipe = Recipe(offer, fix.sources, cells)
    replay = recipe.replay()
    if recipe.is_changed or recipe.needs_more_than_the_cell(replay.steps):
        _hand_over(recipe.text(replay.steps), cells.shell)
    would_keep = not recipe.models_built(recipe.replay(is_applied=True).steps)
    _warn(recipe, replay, " To keep them, use `--apply`." * would_keep)


def apply(offer: Offer, fix: Fix, cells: ShellCells) -> None:
    recipe = Recipe(offer, fix.sources, cells)
    for change in fix.sources:
        if change.file != offer.report.file and (names := _put_in(change, cells)):
            holder = "cell" if change.is_cell else "file"
            print(
                f"Changed {listed_code(names)} in the live objects. The {holder} {change.file} "
                "still holds the old text: `%autograd_fix` prints the new one."
            )
    replay = recipe.replay(is_applied=True)
    steps = replay.steps
    unreached = [step.cell.name for step in steps if step in recipe.edited]
    unreached += [c.file for c in fix.sources if not c.is_cell and _edits_what_has_run(c, offer)]
    if unreached:
        again = dict.fromkeys([*(step.cell.name for step in steps), offer.report.file])
        print(
            f"The edit in {listed(list(dict.fromkeys(unreached)))} is in code that has already "
            f"run, so what it built stays as it is. With that edit, run again: {', '.join(again)}."
        )
    if recipe.is_changed or recipe.needs_more_than_the_cell(steps):
        print("Run this cell next:")
        _hand_over(recipe.text(steps), cells.shell)
    elif not unreached:
        print(f"Run {offer.report.file} again.")
    _warn(recipe, replay)


def _hand_over(text: str, shell: Any) -> None:
    """Printed as well, since not every front end takes a new cell."""
    print(*(visible(line, tab="\t") for line in text.splitlines()), sep="\n")
    shell.set_next_input(text)


def _print_patch(changes: list[EditedSource]) -> None:
    paths = [Path(change.file).resolve() for change in changes]
    root = patch_root(paths, Path.cwd())
    for change, path in zip(changes, paths, strict=True):
        print(unified_diff(dataclasses.replace(change, file=str(path.relative_to(root)))), end="")
    print(
        f"# Apply this with `git apply` in {root}. The kernel keeps the old code until it is "
        "restarted, or until `%autograd_fix --apply`."
    )


def _warn(recipe: Recipe, replay: Replay, way_to_keep: str = "") -> None:
    """Of all that the inserted cell does besides the fix."""
    if models := recipe.models_built(replay.steps):
        print(f"# This builds {listed_code(models)} anew, so the weights start over.{way_to_keep}")
    if calls := recipe.saving_again(replay.steps):
        print(f"# This runs {listed_code(calls)} again. Take that out to keep the saved file.")
    for warning in replay.warnings:
        print(f"# {warning}")


def _put_in(change: EditedSource, cells: ShellCells) -> list[str]:
    """Returns the names of the functions that now run other code."""
    edited = _document(change, change.after, cells)
    filename = f"<fixed {change.file}, {next(_NUMBERS)}>"

    def is_original(document: Document | None) -> bool:
        known = (change.file, change.before.rstrip())
        return document is not None and (document.name, document.text.rstrip()) == known

    original = _document(change, change.before, cells)
    found = replacements(original, compile_document(edited, filename), is_original)
    cells.applied[filename] = edited
    linecache.cache[filename] = (0, None, edited.compiled.splitlines(keepends=True), filename)
    for function, code in found:
        function.__code__ = code
    changed = _changed_functions(original, edited)
    return list(
        dict.fromkeys(c.co_qualname for _, c in found if (c.co_name, c.co_firstlineno) in changed)
    )


def _document(change: EditedSource, text: str, cells: ShellCells) -> Document:
    return cells.as_cell(change.file, text) if change.is_cell else Document(change.file, text)


def _changed_functions(original: Document, edited: Document) -> set[tuple[str, int]]:
    """Each by its name and the line that its code starts on."""
    before = set(map(ast.dump, original.functions))
    return {
        (getattr(node, "name", "<lambda>"), [*getattr(node, "decorator_list", ()), node][0].lineno)
        for node in edited.functions
        if ast.dump(node) not in before
    }


def _edits_what_has_run(change: EditedSource, offer: Offer) -> bool:
    before, after = Document(change.file, change.before), Document(change.file, change.after)
    ran = offer.functions_run(change.file)
    return outline(before.tree, ran) != outline(after.tree, ran)
