"""Moves the write behind the backward pass, across statements that do not depend on it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.calls import is_backward, is_grad
from inplace_magic.analysis.effects import Effects, Location, locations
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import deferred, order_of
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule


@rule("make the write after backward")
def write_after_backward(case: Case) -> Iterator[Candidate]:
    overwrite, backward = case.overwrite, case.backward
    order = order_of(case, [write.visit for write in overwrite.writes], backward.visit)
    call = backward.visit.site.node
    if not isinstance(call, ast.Call) or not all(pair.writes for pair in overwrite.pairs):
        raise Declined
    callees = case.frame(backward.visit.site).callees(call)
    if not all(is_backward(callee) or is_grad(callee) for callee in callees):
        raise Declined  # installed code that does more than run backward
    # The failing backward is to see the old values, so it does not depend on the write.
    gradients = locations("gradient", [None] * backward.accumulates)
    reader = case.program.reading_backwards({call: Effects(writes=gradients | {Location("graph")})})
    statements = order.block[order.first : order.last + 1]
    written = Effects(writes=locations("memory", overwrite.memories))
    found = [reader.of([statement], order.frame) for statement in statements]
    effects = [
        own | written if i in order.earlier else own for i, own in enumerate(found, order.first)
    ]

    moved = edits.move_after(order.frame.document, deferred(order, effects), statements[-1])
    yield Candidate(moved, "make the write after backward", Standing.SAME_VALUES)
