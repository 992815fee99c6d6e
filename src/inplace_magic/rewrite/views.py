"""Fixes at the place where a view is made: indexing for splitting, and leaving `no_grad`."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from inplace_magic.diagnose.names import Names
from inplace_magic.events import Trace, View
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import details_during
from inplace_magic.rewrite.edits import Candidate, CannotEdit, Edit
from inplace_magic.source import expressions
from inplace_magic.source.document import Document

_SUMMARY = "take the parts by indexing, which gives views that may be written to"
_SPLITTING = ("chunk", "split", "unbind")


def index_instead(view: View, names: Names) -> Iterator[Candidate]:
    site = view.visit.site
    node, document, statement = site.node, site.document, site.statement
    if isinstance(node, ast.Call) and expressions.called_name(node) in _SPLITTING:
        yield Candidate((_replace_splitting(document, node, view),), _SUMMARY)
        return
    iterated: list[ast.expr] = []
    if isinstance(node, ast.Call):  # zip(...) or enumerate(...)
        values = {argument: names.value(view.visit, argument) for argument in node.args}
        iterated = [
            a for a, value in values.items() if value and value.memory == view.source.memory
        ]
    elif isinstance(statement, ast.For):
        iterated = [statement.iter]
    elif isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Tuple):
        whole = _repeatable(document, statement.value)
        parts = ", ".join(f"{whole}[{index}]" for index in range(len(view.results)))
        yield Candidate((edits.replace(document, statement.value, parts),), _SUMMARY)
    index = _unused_name(document)
    for tensor in iterated:
        whole = _repeatable(document, tensor)
        if isinstance(statement, ast.For) and tensor is statement.iter:
            found = [
                edits.replace(document, statement.target, index),
                edits.replace(document, tensor, f"range(len({whole}))"),
                edits.insert_before(
                    document,
                    statement.body[0],
                    f"{document.segment(statement.target)} = {whole}[{index}]",
                ),
            ]
        else:
            parts = f"({whole}[{index}] for {index} in range(len({whole})))"
            found = [edits.replace(document, tensor, parts)]
        yield Candidate(tuple(found), _SUMMARY)


def copy_parts(view: View) -> Iterator[Candidate]:
    """Right only when nothing reads the whole afterwards; the caller knows."""
    site = view.visit.site
    if not isinstance(site.node, ast.Call) or expressions.called_name(site.node) not in _SPLITTING:
        return
    yield Candidate(tuple(clone_each(site.document, site.node)), "work on copies of the parts")


def clone_each(document: Document, parts: ast.expr) -> list[Edit]:
    return edits.surround(document, parts, "[part.clone() for part in ", "]")


def _replace_splitting(document: Document, call: ast.Call, view: View) -> Edit:
    owner = expressions.receiver(call)
    arguments = list(call.args)
    if owner is None or expressions.is_torch_module(owner):
        owner = arguments.pop(0)
    kind, count = expressions.called_name(call), len(view.results)
    if kind == "chunk":
        # The two agree on halves and on equal parts, and `tensor_split` slices one part at a time.
        equal = len({part.layout.shape for part in view.results}) == 1
        if not arguments or not (equal or count == 2) or expressions.keyword(call, "chunks"):
            raise CannotEdit
        end = edits.span(document, call.func)[1]
        return Edit(document, end - len("chunk"), end, "tensor_split")

    position = 0 if kind == "unbind" else 1
    given = expressions.keyword(call, "dim")
    dim_node = given.value if given else arguments[position] if len(arguments) > position else None
    try:
        dim = int(ast.literal_eval(dim_node)) if dim_node else 0
    except ValueError:
        raise CannotEdit from None
    whole = _repeatable(document, owner)

    def part(index: str) -> str:
        before = "..., " if dim < 0 else ":, " * dim
        return f"{whole}[{before}{index}{', :' * (-dim - 1)}]"

    parent = document.parent(call)
    is_unpacked = isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Tuple)
    i = _unused_name(document)
    if kind == "unbind":
        text = f"[{part(i)} for {i} in range({whole}.size({dim}))]"
        return edits.replace(
            document, call, ", ".join(map(part, map(str, range(count)))) if is_unpacked else text
        )
    if not arguments:
        raise CannotEdit
    sizes = arguments[0]
    if isinstance(sizes, ast.List | ast.Tuple):
        ends = _running_sums(document, sizes.elts)
    elif is_unpacked and isinstance(sizes, ast.Constant):
        ends = _running_sums(document, [sizes] * count)
    elif len({p.layout.shape for p in view.results[:-1]}) <= 1 and sizes not in (
        view.visit.detail.containers if view.visit.detail else [sizes]
    ):
        is_number = isinstance(sizes, ast.Constant)
        size = document.segment(sizes) if is_number else edits.as_atom(document, sizes)
        text = f"[{part(f'{i}:{i} + {size}')} for {i} in range(0, {whole}.size({dim}), {size})]"
        return edits.replace(document, call, text)
    else:
        raise CannotEdit
    parts = ", ".join(part(f"{a}:{b}") for a, b in itertools.pairwise(["", *ends[:-1], ""]))
    return edits.replace(document, call, parts if is_unpacked else f"({parts})")


def _running_sums(document: Document, sizes: list[ast.expr]) -> list[str]:
    numbers = [
        size.value
        for size in sizes
        if isinstance(size, ast.Constant) and isinstance(size.value, int)
    ]
    if len(numbers) == len(sizes):
        return [str(total) for total in itertools.accumulate(numbers)]
    texts = [
        edits.as_atom(document, s) if isinstance(s, ast.BinOp | ast.IfExp) else document.segment(s)
        for s in sizes
    ]
    return list(itertools.accumulate(texts, lambda total, text: f"{total} + {text}"))


def _repeatable(document: Document, node: ast.expr) -> str:
    if expressions.has_part(node, ast.Call, ast.BinOp):
        raise CannotEdit  # writing it twice would compute it twice
    return edits.as_atom(document, node)


def _unused_name(document: Document) -> str:
    used = {node.id for node in ast.walk(document.tree) if isinstance(node, ast.Name)}
    names = itertools.chain(["index"], (f"index{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in used)


def drop_decorator(view: View, trace: Trace) -> Iterator[Candidate]:
    """For a helper under `@torch.no_grad()` that does nothing but take views."""
    site = view.visit.site
    function = site.document.scope_of(site.statement) if site.statement else None
    match function:
        case ast.FunctionDef(decorator_list=[ast.Call(args=[]) as decorator]):
            pass
        case _:
            return
    computes = any(d.born or d.writes for d in details_during(function.body, trace))
    if expressions.called_name(decorator) == "no_grad" and not computes:
        line = site.document.typed_line(decorator.lineno)
        edit = Edit(
            site.document, site.document.line_start(line), site.document.line_start(line + 1), ""
        )
        yield Candidate((edit,), "make the view with grad mode on, so that the write is recorded")


def leave_no_grad(view: View) -> Iterator[Candidate]:
    site = view.visit.site
    statement, document = site.statement, site.document
    context = document.parent(statement) if statement else None
    if not isinstance(statement, ast.Assign) or not isinstance(context, ast.With):
        return
    later = context.body[context.body.index(statement) + 1 :]
    bound = expressions.names_bound(statement)
    if expressions.names_bound(*later) & (bound | expressions.names_read(statement)):
        return
    if bound & expressions.names_read(statement) or len(context.items) > 1:
        return
    text = edits.reindent(document, [statement], edits.indentation(document, context))
    if len(context.body) == 1:
        found = [Edit(document, *edits.line_range(document, context), text)]
    else:
        found = [edits.insert_lines_after(document, context, text)]
        if not expressions.names_read(*later) & bound:
            found.append(edits.delete(document, statement))
    yield Candidate(tuple(found), "make the view outside `no_grad`, so that the write is recorded")
