"""A write that is a part of the forward pass should not change the leaf."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
from collections.abc import Iterator

from inplace_magic.analysis.program import body_of
from inplace_magic.diagnose.places import loop_passes
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import around
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.privacy import Privacy
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.costs import size_in_bytes
from inplace_magic.rewrite.rules.leaves.leaf_writes import LeafWrite, for_each_leaf
from inplace_magic.rewrite.rules.out_of_place.rebinding import plain_form, plain_forms_after
from inplace_magic.source import expressions
from inplace_magic.source.document import Loop
from inplace_magic.source.names import (
    is_local,
    names_bound,
    names_read,
    names_rebound,
)


@rule("compute a new tensor and leave the original as it is")
def leave_leaf(case: Case) -> Iterator[Candidate]:
    """Send a write that is a part of the forward pass to a new tensor.

    Before:
        h = w
        h += model(x).sum()
        h.sum().backward()

    After:
        h = w
        h = h + model(x).sum()
        h.sum().backward()
    """
    yield for_each_leaf(case, _as_new_tensor)


def _as_new_tensor(write: LeafWrite) -> Candidate:
    holder = _holder_to_rebind(write)
    redirected = _redirect_write(write, holder)
    if _is_temporary(write):
        return redirected
    is_meant = write.is_trained_through or write.is_filled_with_results or write.gives_result
    if loop := _loop_that_keeps_result(write, holder):
        raise Declined(
            f"the next iteration of this loop may start from the new {write.words}, "
            "and not from the original",
            at=loop,
        )
    if write.is_trained and not (is_meant or _may_be_forward(write)):
        raise Declined(
            f"{write.words} is trained, and this line does not seem to be part of a forward pass",
            at=write.site,
        )
    return dataclasses.replace(
        redirected,
        standing=Standing.READING if is_meant else Standing.CHOICE,
        effect="The original tensor keeps its values, and gradients flow through the change.",
        when="if the change is a part of the forward pass",
    )


def _holder_to_rebind(write: LeafWrite) -> ast.expr:
    holder, name, site = write.holder, write.words, write.site
    if holder is None:
        raise Declined("this line has no variable that a new tensor could take", at=site)
    if not write.can_rebind:
        if isinstance(holder, ast.Attribute):
            raise Declined(
                f"{name} is a parameter, so this line cannot give it a new tensor", at=site
            )
        raise Declined(f"nothing after this line would use a new {name}", at=site)
    if isinstance(holder, ast.Name) and not is_local(holder.id, write.frame.body):
        raise Declined(f"{name} is defined outside the function that this line is in", at=site)
    if write.is_gradient_step and not (write.is_trained_through or write.is_inner_step):
        raise Declined(
            f"this line seems to update {name} by a gradient, "
            "and a new tensor would get no `.grad`",
            at=site,
        )
    return holder


def _redirect_write(write: LeafWrite, holder: ast.expr) -> Candidate:
    """Send the write to a new tensor, as if nothing else could see the leaf."""
    with contextlib.suppress(Declined):
        found, target, is_assigned = plain_form(write.case, write.site)
        if target is holder:
            if is_assigned:
                found += plain_forms_after(write.case, write.site, holder)
            summary = "compute a new tensor instead of writing in place"
            return Candidate(found, summary, Standing.SAME_VALUES)
    document = write.site.document
    name = document.segment(holder)
    if _is_input_of_layer(write, holder):
        # The variable can go on holding the leaf, and its `.grad`.
        found = edits.append(document, holder, ".clone()")
    else:
        point = _where_to_copy(write, holder)
        found = [edits.insert_before(document, point, f"{name} = {name}.clone()")]
    size = size_in_bytes(write.target.layout)
    return Candidate(found, f"write to a copy of `{name}`", Standing.SAME_VALUES, copied_bytes=size)


def _is_input_of_layer(write: LeafWrite, holder: ast.expr) -> bool:
    library, call = write.case.bad_write.library, write.site.node
    if not (library and library.module) or expressions.is_discarded(write.statement, call):
        return False
    return isinstance(call, ast.Call) and holder in call.args


def _where_to_copy(write: LeafWrite, holder: ast.expr) -> ast.stmt:
    """Return the outermost statement that one copy can serve, which may be a whole loop."""
    point = write.statement
    for loop in around(write.site):
        if not isinstance(loop, ast.For | ast.While):
            continue
        is_rebound = names_read(holder) & names_rebound(loop)
        if is_rebound or write.case.effects([loop], write.frame).runs_backward:
            break
        point = loop
    return point


def _is_temporary(write: LeafWrite) -> bool:
    """Say whether a function made the leaf for itself, so that nobody can see it or its `.grad`."""
    case, holder, frame = write.case, write.holder, write.frame
    if frame.is_top_level or not isinstance(holder, ast.Name) or write.gradient_reader:
        return False
    is_alone = case.aliasing(frame).is_sole_holder(holder.id, write.statement, inclusive=False)
    is_shared = Privacy(case).other_holders(case.writings[0], write.site, holder)
    is_unused = write.target.memory not in case.program.held and not case.bad_write.has_gradient
    return is_alone and is_unused and not is_shared


def _may_be_forward(write: LeafWrite) -> bool:
    call = write.site.node
    if isinstance(call, ast.Call) and not expressions.is_discarded(write.statement, call):
        return True
    return write.is_in_forward or write.is_inner_step or write.is_before_backward_in_loop


def _loop_that_keeps_result(write: LeafWrite, holder: ast.expr) -> Loop | None:
    """Return a training loop that would go on from the new tensor, and from its freed graph."""
    case = write.case
    *_, root = expressions.chain(holder)
    for loop, _, level in loop_passes(case.bad_write.visit):
        if not case.effects([loop], case.frame(level.site)).accumulates:
            continue
        if body_of(level.site) is write.frame.body:
            starts_afresh = _is_assigned_in(loop, root)
        else:  # A variable of the function lasts for only one call.
            starts_afresh = root is holder or _is_assigned_in(write.frame.body, root)
        if not starts_afresh:
            return loop
    return None


def _is_assigned_in(tree: ast.AST, variable: ast.expr) -> bool:
    targets: list[ast.expr] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            targets += node.targets
        elif isinstance(node, ast.For):
            targets.append(node.target)
    return isinstance(variable, ast.Name) and variable.id in names_bound(*targets)
