"""`y += x` becomes `y = y + x`, where no other name can lead to `y`'s memory."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, Writing, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.out_of_place.rebinding import plain_form, was_held_only_by
from inplace_magic.source import expressions


@rule("compute a new tensor instead of writing in place")
def out_of_place(case: Case) -> Iterator[Candidate]:
    if isinstance(case.fault, Overwrite) and any(
        w.route != "counted" for w in case.overwrite.writes
    ):
        raise Declined
    found: list[Edit] = []
    for writing in case.writings:
        found += _rebound(case, writing)
    if found:
        yield Candidate(
            found, "compute a new tensor instead of writing in place", Standing.SAME_VALUES
        )


def _rebound(case: Case, writing: Writing) -> list[Edit]:
    site = writing.visit.site
    changes, target, is_assigned = plain_form(case, site)
    aliasing, statement = case.aliasing(case.frame(site)), statement_of(site)
    if is_assigned:
        if not isinstance(target, ast.Name) or not aliasing.is_sole_holder(
            target.id, statement, inclusive=False
        ):
            raise Declined
    elif not aliasing.is_private(target):
        raise Declined
    holders = (aliasing.holders(name, statement) or () for name in expressions.names_in(target))
    if not was_held_only_by(writing, site, set().union(*holders)):
        raise Declined
    return changes
