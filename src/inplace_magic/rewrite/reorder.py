"""Puts a backward pass before the write that would spoil it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from inplace_magic.diagnose.faults import Fault
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import calls_of, order_of, statement_in, visits_during
from inplace_magic.rewrite.edits import Candidate
from inplace_magic.source import expressions
from inplace_magic.trace.events import Trace

_RANDOM = re.compile(r"rand|bernoulli|normal|uniform|dropout|sample|multinomial")


def write_last(fault: Fault, trace: Trace) -> Iterator[Candidate]:
    """Right when nothing looks at the write, or at its inputs, before backward has ended."""
    order = order_of(fault)
    block, document = order.block, order.document
    moved, passed = block[order.first : order.last + 1], block[order.last + 1 : order.backward + 1]
    if any(statement_in(moved, b.visit) for b in trace.backwards) or len(moved) > len(fault.writes):
        return
    ours = [visit.detail for visit in visits_during(moved, trace) if visit.detail]
    theirs = [visit.detail for visit in visits_during(passed, trace) if visit.detail]
    written = {write.memory for detail in ours for write in detail.writes} | fault.memories
    read = set().union(*(detail.read for detail in ours))
    holders = {
        name.root
        for name, t in fault.incident.scope.tensors
        if t.memory in written and name.path == name.root
    }
    needed = set().union(*map(expressions.names_read, passed))
    text = " ".join(map(ast.unparse, moved))
    if (
        any(detail.saves for detail in ours)
        or any(d.read & written or {w.memory for w in d.writes} & read for d in theirs)
        or needed & holders.union(*map(expressions.names_bound, moved))
        or any(
            expressions.names_bound(a) & expressions.names_read(b) for a in passed for b in moved
        )
        or "grad" in text.replace("no_grad", "")
    ):
        return
    found = (
        edits.delete(document, moved[0], moved[-1]),
        edits.insert_lines_after(
            document, passed[-1], edits.lines_of(document, moved[0], moved[-1])
        ),
    )
    keeps_draws = len(passed) == 1 or not _RANDOM.search(text)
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
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == ast.unparse(
            total
        ):
            total = statement.value
    between = block[order.first : order.backward]
    if any(calls_of(between, "zero_grad", "step", "backward")):
        return
    bound_later = set().union(*map(expressions.names_bound, between))
    tensors = fault.incident.scope.nearby_tensors
    terms = _terms(total)
    early = [t for t in terms if not expressions.names_read(t) & bound_later]
    early = [
        t
        for t in early
        if any(
            n in tensors and tensors[n].requires_grad
            for n in ast.walk(t)
            if isinstance(n, ast.expr)
        )
    ]
    if not early or len(early) == len(terms):
        return
    parts = " + ".join(document.segment(term) for term in early)
    root = parts if len(early) == 1 and isinstance(early[0], ast.Name) else f"({parts})"
    # The later loss may share a part of this graph, and must not reach the spoiled part.
    spoiling = [statement_in(block[: order.first], save.visit) for save in fault.saves]
    spoiled = set().union(*(expressions.names_bound(s) for s in spoiling if s))
    rest = [s for s in between if total not in ast.walk(s)]
    is_apart = all(spoiling) and not any(expressions.names_read(s) & spoiled for s in rest)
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
