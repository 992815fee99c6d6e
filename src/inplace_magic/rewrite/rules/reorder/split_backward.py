"""For `(a + b).backward()`, where computing `b` spoils the graph of `a`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.effects import commute
from inplace_magic.analysis.frames import Frame
from inplace_magic.model.objects import (
    GraphNode,
    TensorObject,
)
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import Order, order_of, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import (
    faulty_and_above,
)
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import require_all_saves_known
from inplace_magic.source import expressions


@rule("run one backward for each term of the sum")
def split_backward(case: Case) -> Iterator[Candidate]:
    require_all_saves_known(case)
    order = order_of(case, [write.visit for write in case.overwrite.writes], case.backward.visit)
    frame, between = order.frame, order.block[order.first : order.last]
    match order.block[order.last]:
        case ast.Expr(ast.Call(ast.Attribute(whole), [], []) as call) if (
            call is case.backward.visit.site.node
        ):
            pass
        case _:
            raise Declined
    if isinstance(whole, ast.Name):
        whole = _only_assignment(whole.id, between, order)
    crossed = case.effects(between, frame)
    if crossed.is_unknown or crossed.may_leave or crossed.touches("gradient"):
        raise Declined

    spoiled = faulty_and_above(case)
    terms = _terms(whole)
    early = [term for term in terms if not spoiled.isdisjoint(_nodes(term, frame))]
    if not early or len(early) == len(terms):
        raise Declined
    if expressions.names_read(*early) & expressions.names_bound(*between):
        raise Declined
    # The terms are computed twice, so they have to be plain arithmetic on what stays as it is.
    own = case.effects(early, frame)
    if any(expressions.has_part(term, ast.Call) for term in early) or not commute(own, crossed):
        raise Declined
    # A term that is computed in the sum itself has no variable to show its graph.
    late = [statement_in(between, node.made) for node in spoiled if node.made and node.saves]
    if any(s and whole not in ast.walk(s) for s in late):
        raise Declined

    document = frame.document
    parts = " + ".join(document.segment(term) for term in early)
    is_name = len(early) == 1 and isinstance(early[0], ast.Name)
    line = f"{parts if is_name else f'({parts})'}.backward(retain_graph=True)"
    found = [edits.insert_before(document, between[0], line)]
    found += [edit for term in early for edit in edits.append(document, term, ".detach()")]
    yield Candidate(
        found,
        f"run the backward of `{parts}` before the write",
        Standing.SAME_VALUES,
        "The gradients of a sum add up.",
        added_passes=(line,),
    )


def _only_assignment(name: str, between: list[ast.stmt], order: Order) -> ast.expr:
    touching = [
        s for s in between if name in expressions.names_bound(s) | expressions.names_read(s)
    ]
    match touching:
        case [ast.Assign([ast.Name()], value)] if name not in expressions.names_read(value):
            return value
    raise Declined


def _terms(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return [*_terms(node.left), *_terms(node.right)]
    return [node]


def _nodes(term: ast.expr, frame: Frame) -> set[GraphNode]:
    held = (frame.current(part) for part in ast.walk(term) if isinstance(part, ast.expr))
    return {value.node for value in held if isinstance(value, TensorObject) and value.node}
