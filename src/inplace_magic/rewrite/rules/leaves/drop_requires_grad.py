"""A tensor that is filled with results needs no `requires_grad=True`: it gets that from them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.places import listed_code, loop_passes
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.leaves.leaf_writes import LeafWrite
from inplace_magic.source import expressions


@rule("drop `requires_grad=True`")
def drop_requires_grad(case: Case) -> Iterator[Candidate]:
    write, born = LeafWrite(case), case.bad_write.born
    flag = expressions.keyword(born.site.node, "requires_grad") if born else None
    if born is None or flag is None or not isinstance(born.site.node, ast.Call):
        raise Declined
    if not write.is_filled_with_results or write.has_read_gradient or write.is_gradient_step:
        raise Declined
    if write.target.memory in case.program.held | case.trace.stepped:
        raise Declined
    for loop, _, level in loop_passes(case.bad_write.visit):
        if case.effects([loop], case.frame(level.site)).runs_backward and not statement_in(
            [loop], born
        ):
            raise Declined  # it would carry one iteration's graph into the next
    name = listed_code(case.named([write.target.memory]))
    yield Candidate(
        [edits.remove_argument(born.site.document, born.site.node, flag)],
        f"make {name} without `requires_grad`",
        Standing.READING,
        "Gradients flow through it to what is written; it collects none of its own.",
        f"if {name} only holds results",
    )
