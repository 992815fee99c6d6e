"""Sends a write that is part of the forward pass to a new tensor, and leaves the leaf as it is."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.bindings import is_local
from inplace_magic.analysis.program import body_of
from inplace_magic.diagnose.places import loop_passes
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.leaves.leaf_writes import LeafWrite
from inplace_magic.rewrite.rules.out_of_place.rebinding import plain_form, was_held_only_by
from inplace_magic.source import expressions


@rule("compute a new tensor and leave the leaf as it is")
def leave_leaf(case: Case) -> Iterator[Candidate]:
    write = LeafWrite(case)
    holder, site, frame = write.holder, write.site, write.frame
    if holder is None or not write.can_rebind:
        raise Declined
    if isinstance(holder, ast.Name) and not is_local(holder.id, frame.body):
        raise Declined
    if write.is_gradient_step and not (write.is_trained_through or write.is_inner_step):
        raise Declined  # the new tensor would be no leaf, and get no `.grad`
    name = site.document.segment(holder)
    try:
        found, target, _ = plain_form(case, site)
        if target is not holder:
            raise Declined
        summary = "compute a new tensor instead of writing in place"
    except Declined:
        summary = f"write to a copy of `{name}`"
        if _is_input_of_layer(case, holder):
            found = edits.append(site.document, holder, ".clone()")
        else:
            point = write.outermost_copy_point
            found = [edits.insert_before(site.document, point, f"{name} = {name}.clone()")]
    if _is_temporary(case, write):
        yield Candidate(found, summary, Standing.SAME_VALUES)
        return
    is_meant = write.is_trained_through or write.is_filled_with_results
    is_forward = (
        is_meant or write.is_in_forward or write.is_inner_step or write.is_before_backward_in_loop
    )
    if _stays_rebound(case, write) or (
        write.target.memory in case.program.trained and not is_forward
    ):
        raise Declined  # training would go on from a result, and not from the parameter
    yield Candidate(
        found,
        summary,
        Standing.READING if is_meant else Standing.CHOICE,
        "The leaf keeps its values, and gradients flow through the change.",
        "if the change is a part of the forward pass",
    )


def _is_input_of_layer(case: Case, holder: ast.expr) -> bool:
    """Then the variable can go on holding the leaf, and its `.grad`."""
    library, site = case.bad_write.library, case.bad_write.visit.site
    if not (library and library.module) or expressions.is_discarded(site.statement, site.node):
        return False
    return holder in getattr(site.node, "args", ())


def _is_temporary(case: Case, write: LeafWrite) -> bool:
    """A leaf that a function made for itself: nobody can look at it, or at its gradient."""
    holder, frame = write.holder, write.frame
    if frame.is_top_level or not isinstance(holder, ast.Name) or write.has_read_gradient:
        return False
    aliasing = case.aliasing(frame)
    holders = aliasing.holders(holder.id, write.statement) or ()
    is_alone = aliasing.is_sole_holder(holder.id, write.statement, inclusive=False)
    is_unused = write.target.memory not in case.program.held and not case.bad_write.has_gradient
    return is_alone and is_unused and was_held_only_by(case.writings[0], write.site, holders)


def _stays_rebound(case: Case, write: LeafWrite) -> bool:
    """Whether the next training step would start from the new tensor, and its spent graph."""
    assert write.holder is not None
    root = list(expressions.chain(write.holder))[-1]
    for loop, _, level in loop_passes(case.bad_write.visit):
        if not case.effects([loop], case.frame(level.site)).accumulates:
            continue
        is_own_frame = body_of(level.site) is write.frame.body
        scope = loop if is_own_frame else write.frame.body
        assigned = (n for n in ast.walk(scope) if isinstance(n, ast.Assign | ast.For))
        is_fresh = any(
            getattr(root, "id", "")
            in expressions.names_bound(*getattr(n, "targets", [getattr(n, "target", n)]))
            for n in assigned
        )
        if not (is_fresh or (not is_own_frame and root is write.holder)):
            return True
    return False
