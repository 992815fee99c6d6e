"""Assigns the result of a call in place of `out=`."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from inplace_magic.diagnose.places import loop_passes
from inplace_magic.events import Site
from inplace_magic.objects import (
    TensorObject,
)
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.analysis import values
from inplace_magic.rewrite.analysis.bindings import is_local, own_nodes
from inplace_magic.rewrite.analysis.frames import Frame
from inplace_magic.rewrite.analysis.liveness import is_live
from inplace_magic.rewrite.blocks import around, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.copying import protecting
from inplace_magic.rewrite.edits import Declined
from inplace_magic.rewrite.rebinding import was_held_only_by
from inplace_magic.source import expressions
from inplace_magic.source.document import Document


def assign_result(case: Case) -> Iterator[Candidate]:
    refusal = case.refusal
    site = refusal.visit.site
    call, document, statement, frame = (
        site.node,
        site.document,
        statement_of(site),
        case.frame(site),
    )
    out = expressions.keyword(call, "out")
    if out is None or not isinstance(call, ast.Call) or isinstance(out.value, ast.Tuple | ast.List):
        raise Declined
    if refusal.target is None or refusal.target.is_parameter or refusal.is_leaf:
        raise Declined
    target, found = out.value, [edits.remove_argument(document, call, out)]
    text, is_statement = edits.as_atom(document, target), expressions.is_discarded(statement, call)
    summary = "assign the result instead of using `out=`"
    sharing = case.sharing(frame)
    if (
        isinstance(target, ast.Name)
        and sharing.is_sole_holder(target.id, statement, inclusive=False)
        and was_held_only_by(case.writings[0], site, sharing.holders(target.id, statement) or ())
    ):
        binding = (
            [edits.prefix(document, call, f"{text} = ")]
            if is_statement
            else edits.surround(document, call, f"({text} := ", ")")
        )
        is_bound = is_statement or is_live(target.id, frame.body, statement)
        yield Candidate([*found, *(binding if is_bound else ())], summary, Standing.SAME_VALUES)
        return
    if _outlives_backward(case, target, frame):
        # A buffer that got a graph in one iteration would hand it to the next.
        is_read_elsewhere = _is_read_elsewhere(case, target)
        can_assign = isinstance(target, ast.Attribute) or is_local(
            getattr(target, "id", "."), frame.body
        )
        if is_statement and not (can_assign and not isinstance(target, ast.Subscript)):
            found.append(
                edits.insert_before(
                    document,
                    _before_inner_loops(case, site),
                    f"{_whole(document, target)}.detach_()",
                )
            )
        elif is_statement or not is_read_elsewhere:
            found += [edits.prefix(document, call, f"{text} = ")] if is_statement else []
            is_own_input = text in map(ast.unparse, call.args)
            yield Candidate(
                found,
                summary,
                Standing.CHOICE if is_own_input else Standing.READING,
                f"The result is a new tensor, and the old memory of `{text}` is not written.",
                "if gradients should flow through the result",
            )
            return
    for operand in call.args:  # the call may save the very tensor that is about to be written
        value = case.names.value(refusal.visit, operand)
        found += (
            edits.append(document, operand, ".clone()")
            if value and value.memory == refusal.target.memory
            else []
        )
    if is_statement:
        found.append(
            edits.prefix(
                document,
                call,
                f"{text} = "
                if isinstance(target, ast.Subscript) and not _is_item(target, frame)
                else f"{text}[...] = ",
            )
        )
    else:
        found += edits.surround(document, call, f"{text}.copy_(", ")")
    yield Candidate(
        [*found, *protecting(case, refusal.saves, copies_back=True)], summary, Standing.SAME_VALUES
    )


def _is_item(target: ast.Subscript, frame: Frame) -> bool:
    return not all(map(values.is_tensor, frame.resolve(target.value)))


def _whole(document: Document, target: ast.expr) -> str:
    return document.segment(
        next(p for p in expressions.chain(target) if not isinstance(p, ast.Subscript))
    )


def _before_inner_loops(case: Case, site: Site) -> ast.stmt:
    frame = case.frame(site)
    inner = itertools.takewhile(lambda s: not case.effects([s], frame).runs_backward, around(site))
    return [statement_of(site), *inner][-1]


def _outlives_backward(case: Case, target: ast.expr, frame: Frame) -> bool:
    born = case.refusal.born
    loops = [(loop, case.frame(level.site)) for loop, _, level in loop_passes(case.refusal.visit)]
    training = [loop for loop, where in loops if case.effects([loop], where).runs_backward]
    is_made_inside = (
        born is not None and bool(training) and statement_in(training[-1:], born) is not None
    )
    return not is_made_inside and (bool(training) or isinstance(target, ast.Attribute))


def _is_read_elsewhere(case: Case, target: ast.expr) -> bool:
    memory = case.writings[0].memory
    for frame in case.program.frames:
        for node in own_nodes(*frame.statements):
            if (
                isinstance(node, ast.Name | ast.Attribute)
                and isinstance(node.ctx, ast.Load)
                and node not in ast.walk(target)
            ) and any(
                isinstance(v, TensorObject) and v.info.memory == memory for v in frame.resolve(node)
            ):
                return True
    return False
