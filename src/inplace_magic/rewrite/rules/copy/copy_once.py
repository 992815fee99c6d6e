"""Where many operations save one variable, a single copy can serve them all."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from inplace_magic.analysis.effects import locations
from inplace_magic.analysis.tensor_properties import is_always_tensor
from inplace_magic.model.timeline import Save, Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import around, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import (
    memories_of,
    protect_saves,
    require_every_save_seen,
    require_every_write_seen,
    require_no_old_weights,
)
from inplace_magic.rewrite.rules.copy.costs import copies_to_protect, runs_of, size_in_bytes
from inplace_magic.source import expressions
from inplace_magic.source.names import names_bound


@rule("make one copy for all the operations that keep the tensor")
def copy_once(case: Case) -> Iterator[Candidate]:
    """Clone a variable once, above the line or the loop that would otherwise clone it many times.

    Before:
        y = 0
        for i in range(5):
            y = y + model(x)
        x[0] = 0
        y.sum().backward()

    After:
        y = 0
        x_copy = x.clone()
        for i in range(5):
            y = y + model(x_copy)
        x[0] = 0
        y.sum().backward()
    """
    require_every_write_seen(case)
    require_every_save_seen(case)
    require_no_old_weights(case)
    saves = case.overwrite.saves
    protect_saves(case, saves, copies_back=False)  # Each operation has to be content with a copy.
    site, frame = saves[0].visit.site, case.frame(saves[0].visit.site)
    uses = _uses_of_one_variable(case, saves)
    name, anchor = uses[0].id, _outermost_unchanging(case, site, uses[0])
    runs = runs_of(case, anchor, saves[0].visit)
    tensor = case.names.value((case.names.example(saves[0]) or saves[0]).visit, uses[0])
    if tensor is None or not is_always_tensor(uses[0], frame):
        raise Declined(f"`{name}` may not be a tensor every time that this line runs", at=site)
    size = size_in_bytes(tensor.layout)
    # Two calls of `.clone()` on a line are easier to read than a new variable.
    is_worth_a_name = copies_to_protect(case, saves) > 2 * runs
    if not is_worth_a_name or any(size_in_bytes(save.layout) < size for save in saves):
        raise Declined(f"one copy of `{name}` would save little", at=site)
    copy = case.program.unused_name(f"{name}_copy", frame)
    found = [edits.replace(site.document, use, copy) for use in uses]
    yield Candidate(
        [edits.insert_before(site.document, anchor, f"{copy} = {name}.clone()"), *found],
        f"compute with a copy of `{name}`, made once",
        Standing.SAME_VALUES,
        copied_bytes=size,
        copies_made=runs,
    )


def _uses_of_one_variable(case: Case, saves: list[Save]) -> list[ast.Name]:
    """Return each `x` in the saved operands of one statement, such as `x`, `x.T` and `x.t()`."""
    site = saves[0].visit.site
    operands = [case.names.saved_operands(save) for save in saves]
    roots = [expressions.root(operand) for each in operands for operand in each]
    uses = [root for root in dict.fromkeys(roots) if isinstance(root, ast.Name)]
    is_one_line = all(save.visit.site.statement is site.statement for save in saves)
    is_one_variable = len({ast.unparse(root) for root in roots}) == 1
    if not (is_one_line and all(operands) and is_one_variable and uses):
        raise Declined("the saved tensors do not all come from one variable on one line", at=site)
    return uses


def _outermost_unchanging(case: Case, site: Site, variable: ast.Name) -> ast.stmt:
    """Return the line, or the outermost loop directly around it, that leaves `variable` be."""
    frame, line = case.frame(site), statement_of(site)
    memories = locations("memory", case.overwrite.memories | memories_of(frame.resolve(variable)))

    def leaves_it_alone(statement: ast.stmt) -> bool:
        effects = case.effects([statement], frame)
        return not (
            (statement is not line and not isinstance(statement, ast.For))
            or expressions.has_part(statement, ast.Lambda, ast.Yield)
            or variable.id in names_bound(statement)
            or effects.is_unknown
            or effects.writes & memories
            or any(statement_in([statement], writing.visit) for writing in case.writings)
        )

    unchanging = list(itertools.takewhile(leaves_it_alone, around(site)))
    if not unchanging or hasattr(line, "body"):
        raise Declined(f"`{variable.id}` may change while this line runs", at=site)
    return unchanging[-1]
