"""In `(a + b).backward()`, computing `b` may spoil the graph of `a`. Each can have its own call."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.effects import commute
from inplace_magic.analysis.frames import Frame
from inplace_magic.model.objects import GraphNode, TensorObject
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import Order, order_of, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import faulty_and_above
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import require_no_unchecked_saves
from inplace_magic.rewrite.rules.reorder.moving import (
    NOT_PLAIN,
    require_known,
    require_no_jump,
    require_not_assigned,
    this,
)
from inplace_magic.source import expressions
from inplace_magic.source.names import names_in, names_read


@rule("run the backward of part of the loss before the write")
def split_backward(case: Case) -> Iterator[Candidate]:
    """Give the terms of a sum that need the old values a backward of their own, before the write.

    Before:
        scale = torch.ones(6)
        first = (w * scale).sum()
        scale += 1
        second = (w * scale).sum()
        (first + second).backward()

    After:
        scale = torch.ones(6)
        first = (w * scale).sum()
        first.backward(retain_graph=True)
        scale += 1
        second = (w * scale).sum()
        (first.detach() + second).backward()
    """
    require_no_unchecked_saves(case)
    writes = [write.visit for write in case.overwrite.writes]
    order = order_of(case, writes, case.backward.visit, "the write")
    loss, spoiled = _loss(case, order), faulty_and_above(case)
    early = _spoiled_terms(loss, spoiled, order.frame)
    _require_same_before_write(case, order, early)
    _require_made_before_write(order, spoiled, loss)

    document = order.frame.document
    code = " + ".join(document.segment(term) for term in early)
    is_name = len(early) == 1 and isinstance(early[0], ast.Name)
    receiver = code if is_name else f"({code})"
    line = f"{receiver}.backward(retain_graph=True)"
    found = [edits.insert_before(document, order.earlier[0], line)]
    for term in early:
        found += edits.append(document, term, ".detach()")
    yield Candidate(
        found,
        f"run the backward of `{code}` before the write",
        Standing.SAME_VALUES,
        "The gradients of a sum add up.",
        added_passes=(line,),
    )


def _loss(case: Case, order: Order) -> ast.expr:
    """Return the expression that computes the loss, looking through one variable."""
    site = case.backward.visit.site
    match order.last:
        case ast.Expr(ast.Call(ast.Attribute(loss), [], []) as call) if call is site.node:
            return _only_value(loss.id, order.between) if isinstance(loss, ast.Name) else loss
    raise Declined(NOT_PLAIN, at=order.last)


def _only_value(name: str, between: list[ast.stmt]) -> ast.expr:
    match [statement for statement in between if name in names_in(statement)]:
        case [ast.Assign([ast.Name()], value)] if name not in names_read(value):
            return value
        case [_, other, *_]:
            raise Declined(f"{this(other)} also uses or changes `{name}`", at=other)
    raise Declined(f"`{name}` is not added up from separate terms after the write")


def _spoiled_terms(loss: ast.expr, spoiled: set[GraphNode], frame: Frame) -> list[ast.expr]:
    terms = _terms(loss)
    if len(terms) == 1:
        raise Declined("the loss on this line is not written as a sum, like `a + b`", at=loss)
    found = [term for term in terms if spoiled & _graph_nodes(term, frame)]
    if not found:
        raise Declined("it is not known which term of this sum needs the old values", at=loss)
    if len(found) == len(terms):
        raise Declined("every term of this sum needs the old values", at=loss)
    return found


def _terms(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return [*_terms(node.left), *_terms(node.right)]
    return [node]


def _graph_nodes(term: ast.expr, frame: Frame) -> set[GraphNode]:
    held = (frame.current(part) for part in ast.walk(term) if isinstance(part, ast.expr))
    return {value.node for value in held if isinstance(value, TensorObject) and value.node}


def _require_same_before_write(case: Case, order: Order, terms: list[ast.expr]) -> None:
    """Decline unless the terms, and their backward, do the same above the write as below it."""
    require_not_assigned(names_read(*terms), order.between)
    for term in terms:
        if expressions.has_part(term, ast.Call):
            code = order.frame.document.brief(term)
            raise Declined(f"`{code}` makes a call, which would run twice", at=term)
    computing = case.effects(terms, order.frame)
    for statement in order.between:
        crossed = case.effects([statement], order.frame)
        require_known(statement, crossed)
        require_no_jump(statement, crossed)
        if crossed.touches("gradient"):
            raise Declined(f"{this(statement)} may use or change gradients", at=statement)
        if not commute(computing, crossed):
            raise Declined("the terms that need the old values may depend on this line", statement)


def _require_made_before_write(order: Order, spoiled: set[GraphNode], loss: ast.expr) -> None:
    """Decline if a spoiled node is made after the early backward, other than by the sum itself."""
    between = order.between
    making = {statement_in(between, node.made) for node in spoiled if node.made and node.saves}
    for statement in between:
        if statement in making and loss not in ast.walk(statement):
            reason = "this line needs the old values too, and does not come before the write"
            raise Declined(reason, at=statement)
