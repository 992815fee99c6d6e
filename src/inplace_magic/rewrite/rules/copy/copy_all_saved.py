"""This is the last resort, for a tensor that is saved in code that the user cannot edit."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.calls import is_backward
from inplace_magic.analysis.dispatch import Operation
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
from inplace_magic.rewrite.rules.copy.costs import size_in_bytes
from inplace_magic.rewrite.situations import is_update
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
    saves = case.overwrite.saves
    when = _condition(case, saves)
    yield Candidate(
        [_under_copying_hooks(case, save) for save in saves],
        "have PyTorch copy every tensor that this line keeps for backward",
        Standing.CHOICE if when else Standing.SAME_VALUES,
        "It copies weights too, and switches PyTorch's check off for this line.",
        when,
        copied_bytes=_size(case, saves),
        is_last_resort=True,
    )


def _condition(case: Case, saves: list[Save]) -> str | None:
    """Hooks are the fix only for code that the user cannot edit, and never for a step's sake."""
    if any(is_update(case, write) for write in case.overwrite.writes):
        return "if backward should use the weights from before the step"
    if any(_is_spelled_out(case, save) for save in saves):
        return "if every value has to stay exactly as it is"
    return None


def _is_spelled_out(case: Case, save: Save) -> bool:
    """Tell whether the saving operation stands in the user's own code, as `*` or `.exp()` does."""
    site = save.visit.site
    callees = case.frame(site).callees(site.node) if isinstance(site.node, ast.Call) else []
    return save.library is None and all(isinstance(callee, Operation) for callee in callees)


def _size(case: Case, saves: list[Save]) -> int | None:
    """Return the size of all that one run of the saving lines saves, if all of it was listed."""
    runs = {save.visit.site.statement: (case.names.example(save) or save).visit for save in saves}
    lines = {(statement, visit.caller, visit.passes) for statement, visit in runs.items()}
    details = [
        visit.detail
        for site in case.trace.sites
        for visit in site.visits
        if visit.detail
        and any((at.site.statement, at.caller, at.passes) in lines for at in visit.chain())
    ]
    if any(detail.hides_saves for detail in details):
        return None
    return sum(size_in_bytes(save.layout) for detail in details for save in detail.saves) or None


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
