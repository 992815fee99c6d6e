"""A write can make a new tensor instead, where no other name can lead to the old one."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, Writing, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.out_of_place.rebinding import (
    held_by_others,
    holders_of,
    plain_form,
    seen_writings,
    was_held_only_by,
)
from inplace_magic.source.names import names_in


@rule("compute a new tensor instead of writing in place")
def out_of_place(case: Case) -> Iterator[Candidate]:
    """Compute a new tensor, and give it the name of the one that was written.

    Before:
        y = w.exp()
        y += 1
        y.sum().backward()

    After:
        y = w.exp()
        y = y + 1
        y.sum().backward()
    """
    for write in case.overwrite.writes if isinstance(case.fault, Overwrite) else ():
        if write.route != "counted":
            raise Declined(
                "this line writes in a way that autograd does not track, "
                "such as through `.data`, NumPy or running statistics",
                at=write.visit.site,
            )
    found = [edit for writing in seen_writings(case) for edit in _rebound(case, writing)]
    yield Candidate(found, "compute a new tensor instead of writing in place", Standing.SAME_VALUES)


def _rebound(case: Case, writing: Writing) -> list[Edit]:
    site = writing.visit.site
    found, target, is_assigned = plain_form(case, site)
    aliasing = case.aliasing(case.frame(site))
    if not is_assigned:
        is_private = aliasing.is_private(target)
    elif isinstance(target, ast.Name):
        is_private = aliasing.is_sole_holder(target.id, statement_of(site), inclusive=False)
    else:
        raise Declined(
            f"`{site.document.brief(target)}` is not a plain variable, "
            "so other code may rely on the write",
            at=site,
        )
    holders = holders_of(case, site, names_in(target))
    if not (is_private and was_held_only_by(writing, site, holders)):
        raise held_by_others(writing, site, target)
    return found
