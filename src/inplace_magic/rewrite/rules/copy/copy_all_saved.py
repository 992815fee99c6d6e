"""The last resort, for a tensor that is saved where no `.clone()` can be put."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.calls import is_backward
from inplace_magic.model.events import Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import require_all_saves_known
from inplace_magic.rewrite.updates import hides_old_weights
from inplace_magic.source import expressions


@rule("copy everything that the line keeps for backward")
def copy_all_saved(case: Case) -> Iterator[Candidate]:
    overwrite, backward = case.overwrite, case.failure.backward
    if not all(pair.stale.save and pair.writes for pair in overwrite.pairs) or hides_old_weights(
        case
    ):
        raise Declined
    require_all_saves_known(case)
    found = []
    for save in overwrite.saves:
        site = save.visit.site
        statement = statement_of(site)
        if save.keeper != "node" or hasattr(statement, "body") or _runs_later(site):
            raise Declined
        line = edits.on_its_line(site.document, statement)
        if backward and statement_in(line, backward.visit) and not _is_typed_on(line, case):
            raise Declined  # `trainer.fit()`: PyTorch's check would be off for all of training
        name, imports = case.torch(case.frame(site))
        header = f"with {name}.autograd.graph.saved_tensors_hooks({name}.clone, lambda t: t):"
        found.append(edits.put_under(site.document, line, *imports, header))
    yield Candidate(
        found,
        "have autograd copy each tensor that it saves there",
        Standing.SAME_VALUES,
        "The copies cost memory, those of weights too.",
        is_last_resort=True,
    )


def _is_typed_on(line: list[ast.stmt], case: Case) -> bool:
    """As in `model(x).sum().backward()`."""
    site = case.backward.visit.site
    if site.statement not in line or not isinstance(site.node, ast.Call):
        return False
    return all(map(is_backward, case.frame(site).callees(site.node)))


def _runs_later(site: Site) -> bool:
    """Whether the saving expression may run outside a block that is put around its statement."""
    is_deferred = site.function.endswith(("<lambda>", "<genexpr>"))
    return is_deferred or expressions.has_part(
        statement_of(site), ast.Yield, ast.YieldFrom, ast.Await
    )
