"""Puts a backward pass before the write that would spoil it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from inplace_magic.diagnose.faults import Fault
from inplace_magic.events import Trace
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import (
    calls_of,
    depending_on,
    details_during,
    order_of,
    statement_in,
)
from inplace_magic.rewrite.edits import Candidate
from inplace_magic.source import expressions

_RANDOM = re.compile(r"rand|bernoulli|normal|uniform|dropout|sample|multinomial")


def write_last(fault: Fault, trace: Trace) -> Iterator[Candidate]:
    """Right when nothing looks at the write, or at its inputs, before backward has ended."""
    order = order_of(fault)
    block, document = order.block, order.document
    moved, passed = block[order.first : order.last + 1], block[order.last + 1 : order.backward + 1]
    if any(statement_in(moved, b.visit) for b in trace.backwards) or len(moved) > len(fault.writes):
        return
    ours, theirs = details_during(moved, trace), details_during(passed, trace)
    written = {write.memory for detail in ours for write in detail.writes} | fault.memories
    read = set().union(*(detail.read for detail in ours))
    holders = {
        name.root
        for name, t in fault.failure.scope.tensors
        if t.memory in written and name.path == name.root
    }
    if (
        any(detail.saves for detail in ours)
        or any(d.read & written or {w.memory for w in d.writes} & read for d in theirs)
        or expressions.names_read(*passed) & (holders | expressions.names_bound(*moved))
        or expressions.names_bound(*passed) & expressions.names_read(*moved)
        or expressions.mentions_gradient(*moved)
    ):
        return
    found = tuple(edits.move_after(document, moved, passed[-1]))
    keeps_draws = len(passed) == 1 or not _RANDOM.search(" ".join(map(ast.unparse, moved)))
    yield Candidate(found, "make the write after backward", is_sure=keeps_draws)


def backward_first(fault: Fault) -> Iterator[Candidate]:
    """For `total = a + b; total.backward()`, where computing `b` spoils the graph of `a`."""
    order = order_of(fault)
    block, document = order.block, order.document
    match block[order.backward]:
        case ast.Expr(ast.Call(ast.Attribute(total, "backward"), [], [])):
            pass
        case _:
            return
    for statement in block[order.last + 1 : order.backward]:
        name = ast.unparse(total)
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
            total = statement.value
    between = block[order.first : order.backward]
    if any(calls_of(between, "zero_grad", "step", "backward")):
        return
    bound_later = expressions.names_bound(*between)
    with_graph = {n for n, t in fault.failure.scope.nearby_tensors.items() if t.requires_grad}
    terms = _terms(total)
    early = [
        term
        for term in terms
        if with_graph.intersection(ast.walk(term))
        and not expressions.names_read(term) & bound_later
    ]
    # The later loss may share a part of this graph, and must not reach the spoiled part.
    before = block[: order.first]
    spoiling = [statement_in(before, save.visit) for save in fault.saves]
    spoiled = expressions.names_bound(*depending_on(spoiling, before))
    late = [term for term in terms if term not in early]
    if not early or not late or expressions.names_read(*late) & (spoiled - bound_later):
        return
    rest = [s for s in between if total not in ast.walk(s)]
    is_apart = all(spoiling) and not expressions.names_read(*rest) & spoiled
    parts = " + ".join(document.segment(term) for term in early)
    root = parts if len(early) == 1 and isinstance(early[0], ast.Name) else f"({parts})"
    found = [
        edits.insert_before(document, block[order.first], f"{root}.backward(retain_graph=True)")
    ]
    found += [edit for term in early for edit in edits.append(document, term, ".detach()")]
    yield Candidate(
        tuple(found),
        f"run the backward of `{parts}` before the write",
        "Values stay the same: the gradients of a sum add up.",
        is_sure=is_apart,
    )


def _terms(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return [*_terms(node.left), *_terms(node.right)]
    return [node]
