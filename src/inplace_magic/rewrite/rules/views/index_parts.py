"""Takes the parts of a tensor by indexing: the same views, but ones that may be written to."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from inplace_magic.analysis import torch_facts
from inplace_magic.diagnose.findings.refused import restricting_view
from inplace_magic.model.events import View
from inplace_magic.model.objects import (
    Constant,
)
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import protecting
from inplace_magic.rewrite.rules.views.splits import Split
from inplace_magic.source import expressions
from inplace_magic.source.document import Document


@rule("take the parts by indexing")
def index_parts(case: Case) -> Iterator[Candidate]:
    view = restricting_view(case.bad_write)
    if view is None:
        raise Declined
    try:
        split = Split(case)
    except Declined:
        found = _for_iteration(case, view)
    else:
        found = _for_call(case, split)
    # The write will now go through, so whatever has saved this memory needs its own.
    if not case.bad_write.earlier_write:
        found += protecting(case, case.bad_write.saves, copies_back=True)
    summary = "take the parts by indexing, which gives views that may be written to"
    yield Candidate(found, summary, Standing.SAME_VALUES)


def _for_iteration(case: Case, view: View) -> list[Edit]:
    site = view.visit.site
    node, document, statement, frame = site.node, site.document, site.statement, case.frame(site)
    index = case.program.unused_name("index", frame)
    if isinstance(statement, ast.Assign) and isinstance(node, ast.Tuple):
        whole = _repeatable(document, statement.value)
        parts = ", ".join(f"{whole}[{number}]" for number in range(len(view.results)))
        return [edits.replace(document, statement.value, parts)]
    if isinstance(node, ast.For):
        whole = _repeatable(document, node.iter)
        if expressions.names_read(node.iter) & expressions.names_bound(node):
            raise Declined
        return [
            edits.replace(document, node.target, index),
            edits.replace(document, node.iter, f"range(len({whole}))"),
            edits.insert_before(
                document, node.body[0], f"{document.segment(node.target)} = {whole}[{index}]"
            ),
        ]
    if not (isinstance(node, ast.Call) and frame.refers_to(node.func, *torch_facts.REGROUPING)):
        raise Declined
    # In `zip` and `enumerate`, another of the tensors may be the next one to be written.
    held = {argument: case.names.value(view.visit, argument) for argument in node.args}
    tensors = [
        a
        for a, value in held.items()
        if value and (value.memory == view.source.memory or value.requires_grad)
    ]
    if not tensors:
        raise Declined
    texts = {tensor: _repeatable(document, tensor) for tensor in tensors}
    return [
        edits.replace(document, t, f"[{w}[{index}] for {index} in range(len({w}))]")
        for t, w in texts.items()
    ]


def _for_call(case: Case, split: Split) -> list[Edit]:
    document, call, count = split.frame.document, split.call, len(split.view.results)
    amounts = list(split.frame.resolve(split.amount)) if split.amount else []
    if (
        split.kind == "chunk"
        and amounts == [Constant(2)]
        and split.is_unpacked
        and not expressions.keyword(call, "chunks")
    ) and isinstance(call.func, ast.Attribute):  # the two agree on halves, and only on halves
        end = edits.span(document, call.func)[1]
        return [Edit(document, end - len("chunk"), end, "tensor_split")]
    whole = _repeatable(document, split.whole)
    match list(split.frame.resolve(split.dim)) if split.dim else [Constant(0)]:
        case [Constant(int(dim))] if split.dim is None or not expressions.names_read(split.dim):
            pass
        case _:
            raise Declined

    def part(index: str) -> str:
        before = "..., " if dim < 0 else ":, " * dim
        return f"{whole}[{before}{index}{', :' * (-dim - 1)}]"

    i = case.program.unused_name("index", split.frame)
    if split.amount is None:
        each = f"[{part(i)} for {i} in range({whole}.size({dim}))]"
        return [
            edits.replace(
                document,
                call,
                ", ".join(part(str(n)) for n in range(count)) if split.is_unpacked else each,
            )
        ]
    found, sizes = [], split.amount
    if split.kind == "chunk":
        size = case.program.unused_name("size", split.frame)
        statement = document.statement_of(call)
        if isinstance(statement, ast.While) or any(
            hasattr(n, "generators") for n in document.ancestors(call)
        ):
            raise Declined
        found.append(
            edits.insert_before(
                document, statement, f"{size} = {document.segment(call)}[0].size({dim})"
            )
        )
    elif isinstance(sizes, ast.List | ast.Tuple) or (
        split.is_unpacked and isinstance(sizes, ast.Constant)
    ):
        ends = _running_sums(document, getattr(sizes, "elts", [sizes] * count))
        parts = ", ".join(part(f"{a}:{b}") for a, b in itertools.pairwise(["", *ends[:-1], ""]))
        return [edits.replace(document, call, parts if split.is_unpacked else f"({parts})")]
    elif split.view.operation.startswith("split_with_sizes"):
        listing = _repeatable(document, sizes)
        one = f"{whole}.narrow({dim}, sum({listing}[:{i}]), {listing}[{i}])"
        each = f"[{one} for {i} in range(len({listing}))]"
        return [edits.replace(document, call, each)]
    else:
        size = (
            document.segment(sizes)
            if isinstance(sizes, ast.Constant)
            else edits.as_atom(document, sizes)
        )
    text = f"[{part(f'{i}:{i} + {size}')} for {i} in range(0, {whole}.size({dim}), {size})]"
    return [*found, edits.replace(document, call, text)]


def _running_sums(document: Document, sizes: list[ast.expr]) -> list[str]:
    numbers = [s.value for s in sizes if isinstance(s, ast.Constant) and isinstance(s.value, int)]
    if len(numbers) == len(sizes):
        return [str(total) for total in itertools.accumulate(numbers)]
    if any(isinstance(size, ast.Starred) for size in sizes):
        raise Declined
    texts = [
        edits.as_atom(document, s) if isinstance(s, ast.BinOp | ast.IfExp) else document.segment(s)
        for s in sizes
    ]
    return list(itertools.accumulate(texts, lambda total, text: f"{total} + {text}"))


def _repeatable(document: Document, node: ast.expr) -> str:
    if any(isinstance(part, ast.Call | ast.BinOp) for part in expressions.chain(node)):
        raise Declined  # writing it twice would compute it twice
    return edits.as_atom(document, node)
