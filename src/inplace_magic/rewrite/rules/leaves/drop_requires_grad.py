"""A tensor that is filled with results needs no `requires_grad=True`: it gets that from them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.places import loop_passes
from inplace_magic.model.timeline import Visit
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.leaves.leaf_writes import LeafWrite, for_each_leaf
from inplace_magic.source import expressions


@rule("drop `requires_grad=True`")
def drop_requires_grad(case: Case) -> Iterator[Candidate]:
    """Make a tensor without `requires_grad=True` if it only collects results.

    Before:
        total = torch.zeros(6, requires_grad=True)
        total += w.exp()
        total.sum().backward()

    After:
        total = torch.zeros(6)
        total += w.exp()
        total.sum().backward()
    """
    yield for_each_leaf(case, _without_flag)


def _without_flag(write: LeafWrite) -> Candidate:
    origin = write.case.bad_write.origin
    if origin is None:
        raise Declined(f"{write.words} was not seen being made, and may be from an earlier cell")
    call = origin.site.node
    flag = expressions.keyword(call, "requires_grad")
    if flag is None or not isinstance(call, ast.Call):
        raise Declined(
            f"this line, where {write.words} comes from, has no `requires_grad=True`",
            at=origin.site,
        )
    _require_only_results(write)
    _require_new_for_each_backward(write, origin)
    name = write.words
    return Candidate(
        [edits.remove_argument(origin.site.document, call, flag)],
        f"make {name} without `requires_grad`",
        Standing.READING,
        "Gradients flow through it to what is written; it collects none of its own.",
        f"if {name} only holds results",
    )


def _require_only_results(write: LeafWrite) -> None:
    case = write.case
    if write.is_gradient_step:
        raise Declined(f"this line seems to update {write.words} by a gradient", at=write.site)
    if write.target.memory in case.program.held | case.trace.stepped:
        raise Declined(f"{write.words} is given to an optimizer, so it needs its gradient")
    if not write.is_filled_with_results:
        raise Declined(
            f"this line was not seen to fill {write.words} with results that a backward needs",
            at=write.site,
        )
    if reader := write.gradient_reader:
        raise Declined(f"this line may use the gradient of {write.words}", at=reader)


def _require_new_for_each_backward(write: LeafWrite, origin: Visit) -> None:
    case = write.case
    for loop, _, level in loop_passes(case.bad_write.visit):
        runs_backward = case.effects([loop], case.frame(level.site)).runs_backward
        if runs_backward and not statement_in([loop], origin):
            raise Declined(
                f"{write.words} is made before this loop, so it would carry the graph of one "
                "iteration into the next",
                at=loop,
            )
