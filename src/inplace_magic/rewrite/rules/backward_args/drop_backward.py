"""A loss may be run backward twice, as by a `training_step` and then by the trainer around it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.mistakes import (
    counts_twice,
    is_repeated_by_caller,
    outcomes_of,
    repeated_backward,
)
from inplace_magic.rewrite.rule import rule


@rule("remove the first of two backward calls for one loss")
def drop_backward(case: Case) -> Iterator[Candidate]:
    """Delete a backward whose loss the failing backward differentiates again.

    Before:
        def training_step():
            loss = model(x).sum()
            loss.backward()
            return loss
        training_step().backward()
        opt.step()

    After:
        def training_step():
            loss = model(x).sum()
            return loss
        training_step().backward()
        opt.step()
    """
    first = repeated_backward(case)
    if first is None:
        raise Declined("the failing backward was not seen to repeat an earlier one")
    site = first.visit.site
    statement = statement_of(site)
    is_whole = isinstance(statement, ast.Expr) and statement.value is site.node
    if not is_whole or site.document.block_of(statement) == [statement]:
        raise Declined("this line cannot simply be deleted", at=site)
    outcomes, is_trainers = outcomes_of(case, first), is_repeated_by_caller(case, first)
    if any(each.read_by for each in outcomes) or not (is_trainers or counts_twice(case, first)):
        raise Declined("other code may need the gradients from this line", at=site)
    is_in_vain = bool(outcomes) and all(each.fate == "cleared" for each in outcomes)
    code = site.document.brief(statement)
    yield Candidate(
        edits.delete(site.document, [statement]),
        f"remove `{code}`, since the later backward covers the same loss",
        Standing.READING if is_in_vain else Standing.CHOICE,
        "The trainer runs backward itself." if is_trainers else "The loss counts once.",
        "if this loss should count once",
    )
