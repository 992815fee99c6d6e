"""This is the last resort, for a tensor that is saved where no `.clone()` can be put."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.calls import is_backward
from inplace_magic.model.timeline import Save, Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import (
    require_every_save_seen,
    require_every_write_seen,
    require_no_old_weights,
    require_no_unchecked_saves,
)
from inplace_magic.source import expressions


@rule("copy everything that the line keeps for backward")
def copy_all_saved(case: Case) -> Iterator[Candidate]:
    """Put the saving line under hooks that copy each tensor as it is saved.

    Before:
        y = model(x)
        model[2].weight.data.mul_(2)
        y.sum().backward()

    After:
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):
            y = model(x)
        model[2].weight.data.mul_(2)
        y.sum().backward()
    """
    require_every_write_seen(case)
    require_every_save_seen(case)
    require_no_old_weights(case)
    require_no_unchecked_saves(case)
    yield Candidate(
        [_under_copying_hooks(case, save) for save in case.overwrite.saves],
        "have autograd copy each tensor that it saves there",
        Standing.SAME_VALUES,
        "The copies cost memory, those of weights too.",
        is_last_resort=True,
    )


def _under_copying_hooks(case: Case, save: Save) -> Edit:
    site, backward = save.visit.site, case.failure.backward
    if save.keeper != "node":
        raise Declined(
            "this line keeps the tensor through `ctx`, a checkpoint or hooks, "
            "where autograd may not copy it",
            at=site,
        )
    _require_saving_at_once(site)
    line = edits.on_its_line(site.document, statement_of(site))
    if backward and statement_in(line, backward.visit) and not _shows_backward_call(line, case):
        raise Declined(
            "backward also runs inside a call on this line, "
            "and PyTorch's check would be off for all that the call does",
            at=site,
        )
    name, imports = case.torch(case.frame(site))
    header = f"with {name}.autograd.graph.saved_tensors_hooks({name}.clone, lambda t: t):"
    return edits.put_under(site.document, line, *imports, header)


def _require_saving_at_once(site: Site) -> None:
    """Decline unless a block around the statement would cover the save, and little else."""
    statement = statement_of(site)
    if hasattr(statement, "body"):
        raise Declined("this line opens a block, so it cannot go under a `with` alone", at=site)
    if site.function.endswith(("<lambda>", "<genexpr>")):
        raise Declined(
            "the tensor is saved in a lambda or a generator, which may run after this line", at=site
        )
    if expressions.has_part(statement, ast.Yield, ast.YieldFrom, ast.Await):
        raise Declined("other code may run while this line waits at `yield` or `await`", at=site)


def _shows_backward_call(line: list[ast.stmt], case: Case) -> bool:
    """`model(x).sum().backward()` shows its backward call, and `trainer.fit()` does not."""
    site = case.backward.visit.site
    if site.statement not in line or not isinstance(site.node, ast.Call):
        return False
    return all(map(is_backward, case.frame(site).callees(site.node)))
