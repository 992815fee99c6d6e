"""Finds the calls that a candidate has to trust, by asking its rule again without that trust."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable, Sequence

from inplace_magic.diagnose.places import in_short, place_in
from inplace_magic.rewrite.candidate import Candidate
from inplace_magic.rewrite.case import Case
from inplace_magic.source.document import Document

Asking = Callable[[frozenset[ast.Call]], Sequence[Candidate]]


def with_assumptions(candidate: Candidate, case: Case, suspecting: Asking) -> Candidate:
    """Add a sentence for each trusted call that could make the candidate wrong.

    `suspecting` returns what the rule proposes if the given calls may do anything.
    """

    def needed(calls: list[ast.Call]) -> list[ast.Call]:
        if not calls or any(_is_same(candidate, each) for each in suspecting(frozenset(calls))):
            return []
        half = len(calls) // 2
        return needed(calls[:half]) + needed(calls[half:]) if half else calls

    trusted = case.program.trusted_calls
    calls = needed(sorted(trusted, key=lambda call: (call.lineno, call.col_offset)))
    home = case.where_it_showed.site.document if case.where_it_showed else None
    sentences = dict.fromkeys(_sentence(call, trusted[call].document, home) for call in calls)
    return dataclasses.replace(candidate, assumes=(*candidate.assumes, *sentences))


def _is_same(first: Candidate, second: Candidate) -> bool:
    return first.edits == second.edits and first.is_choice == second.is_choice


def _sentence(call: ast.Call, document: Document, home: Document | None) -> str:
    at = place_in(document, document.typed_line(call.lineno))
    where = f"line {at.line}" if document == home else f"line {at.line} of {at.file}"
    return (
        f"`{in_short(document, call)}` on {where}, which was not seen to run, "
        "changes no weight and uses no gradient."
    )
