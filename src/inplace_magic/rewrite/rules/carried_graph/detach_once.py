"""Two rules detach a result that is computed once and used in every iteration."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.places import loop_passes
from inplace_magic.model.objects import GraphNode, TensorObject
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import SAME_UPDATES, demand_of, without_retain_graph
from inplace_magic.rewrite.blocks import statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import OldGraph, in_use, old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.detaching import (
    cut_off,
    detaching_lines,
    require_gradient_left,
)
from inplace_magic.words import listed_code

_DETACH = ".detach()"


@rule("detach the result that is computed once, as a constant")
def detach_constant(case: Case) -> Iterator[Candidate]:
    """Detach a result that is computed once from tensors that are not trained.

    Before:
        teacher = nn.Linear(2, 2)
        target = teacher(x)
        for i in range(3):
            F.mse_loss(model(x), target).backward()
            opt.step()

    After:
        teacher = nn.Linear(2, 2)
        target = teacher(x).detach()
        for i in range(3):
            F.mse_loss(model(x), target).backward()
            opt.step()
    """
    old = old_graph(case)
    names = listed_code(old.names) or "it"
    demanded = demand_of(case, case.backward).leaves
    if old.leaves & case.program.trained:
        raise Declined(f"the result comes from {old.learners}, which training may change")
    if read := old.leaves & demanded:
        sources = listed_code(case.named(read), 2)
        raise Declined(f"the result comes from {sources}, whose gradient the code may read")
    if not demanded:
        raise Declined(
            "nothing was seen to use the gradients from this line, so any of them may be wanted",
            at=case.backward.visit.site,
        )
    yield Candidate(
        (*_detaching(old), *without_retain_graph(case)),
        f"detach {names}, which {old.verb('is', 'are')} computed once",
        Standing.READING,
        f"{SAME_UPDATES} No optimizer trains what it was computed from.",
        f"if {names} {old.verb('is a constant', 'are constants')}",
        only_drops_unread_gradients=True,
    )


@rule("detach the result that is computed once, so that it stays fixed")
def detach_computed(case: Case) -> Iterator[Candidate]:
    """Detach a result that is computed once, even if it comes from something that learns.

    Before:
        scale = w.exp()
        for i in range(3):
            (scale * w).sum().backward()
            w_opt.step()

    After:
        scale = w.exp().detach()
        for i in range(3):
            (scale * w).sum().backward()
            w_opt.step()
    """
    old = old_graph(case)
    names = listed_code(old.names) or "it"
    require_gradient_left(case, old.entries)
    yield Candidate(
        (*_detaching(old), *without_retain_graph(case)),
        old.verb("detach it", "detach them"),
        Standing.CHOICE,
        "Backward then treats it as a constant.",
        f"if {names} {old.verb('is', 'are')} meant to stay fixed",
        stops_gradients=case.named(cut_off(case, old.entries)),
        is_last_resort=old.is_only_summed,  # A constant term of the loss would do nothing.
    )


def _detaching(old: OldGraph) -> list[Edit]:
    found: list[Edit] = []
    for entry in old.entries:
        found += _detach_where_made(old, entry) or _detach_before_loop(old, entry)
    return found


def _suffix(old: OldGraph) -> str:
    """`autograd.grad` may ask for the gradient at the constant, as it does in a physics loss."""
    asks_for_gradients = any(not each.accumulates for each in old.case.trace.backwards)
    return f"{_DETACH}.requires_grad_()" if asks_for_gradients else _DETACH


def _detach_where_made(old: OldGraph, entry: GraphNode) -> list[Edit]:
    """Detach it at its outermost assignment, so that other calls of a helper keep their graph."""
    if entry.made is None:
        return []
    levels = list(entry.made.chain())
    *_, outermost = (level for level in levels if level is entry.made or not old.is_inside(level))
    for level in (outermost, *levels):
        match level.site.statement:
            case ast.Assign([ast.Name()]) if level is not outermost:
                pass  # Every call of that function would be cut off.
            case ast.Assign([ast.Name() | ast.Attribute() as target], value):
                held = old.case.frame(level.site).resolve(target)
                if any(isinstance(each, TensorObject) and each.node is entry for each in held):
                    return edits.append(level.site.document, value, _suffix(old))
    return []


def _detach_before_loop(old: OldGraph, entry: GraphNode) -> list[Edit]:
    for loop, _, level in loop_passes(old.case.backward.visit):
        if entry.made and statement_in([loop], entry.made):
            continue
        if holders := in_use(old.holders(entry, level.site), loop, inclusive=True):
            lines = detaching_lines(old.case, holders)
            lines = [line.replace(_DETACH, _suffix(old)) for line in lines]
            return [edits.insert_before(level.site.document, loop, *lines)]
    names = listed_code(old.names) or "the result"
    raise Declined(f"no place was found to detach {names} before its first use")
