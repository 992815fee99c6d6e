"""Joins one candidate for each finding into a rewrite of whole cells and files."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from inplace_magic.diagnose.summary import Diagnosis
from inplace_magic.report import EditedSource
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Rewrite
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.source.document import Document, Function


def join_each(rows: Iterable[Sequence[Candidate]], diagnosis: Diagnosis) -> list[Rewrite]:
    """Return a rewrite for each row whose edits go together, and each resulting text once."""
    rewrites: dict[tuple[EditedSource, ...], Rewrite] = {}
    for row in rows:
        try:
            rewrite = _join(row, diagnosis)
        except Declined:
            continue
        rewrites.setdefault(rewrite.sources, rewrite)
    return list(rewrites.values())


def _join(row: Sequence[Candidate], diagnosis: Diagnosis) -> Rewrite:
    parts = list({part.edits: part for part in reversed(row)}.values())[::-1]
    all_edits = [edit for part in parts for edit in part.edits]
    deletions = [edit for edit in all_edits if not edit.text]
    if len(set(deletions)) < len(deletions):
        raise Declined("two rewrites would move the same statement")
    without_edits = tuple(dataclasses.replace(part, edits=()) for part in parts)
    return Rewrite(tuple(edits.apply(all_edits)), without_edits, _already_ran(all_edits, diagnosis))


def _already_ran(all_edits: Iterable[Edit], diagnosis: Diagnosis) -> tuple[str, ...]:
    """Name the sources in which these edits touch code that the check did not run."""
    running = _functions_that_ran(diagnosis)
    names = (
        edit.document.name
        for edit in all_edits
        if edit.document.name != diagnosis.home
        and not any(_lies_in(edit, function) for function in running.get(edit.document, ()))
    )
    return tuple(dict.fromkeys(names))


def _functions_that_ran(diagnosis: Diagnosis) -> dict[Document, set[Function]]:
    functions: dict[Document, set[Function]] = {}
    for site in diagnosis.names.trace.sites:
        for ancestor in site.document.ancestors(site.node) if site.node else ():
            if isinstance(ancestor, Function):
                functions.setdefault(site.document, set()).add(ancestor)
    return functions


def _lies_in(edit: Edit, function: Function) -> bool:
    document = edit.document
    span = document.span(function)
    end = document.line_start(document.typed_line(function.end_lineno or 0) + 1)
    return span is not None and span[0] <= edit.start and edit.end <= end
