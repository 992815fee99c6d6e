"""Computes again, in each iteration, what was computed once before the loop."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.places import listed_code
from inplace_magic.model.objects import (
    TensorObject,
    nodes_below,
)
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import (
    without_retain_graph,
)
from inplace_magic.rewrite.blocks import around, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import (
    OldGraph,
    old_graph,
)
from inplace_magic.rewrite.rule import rule
from inplace_magic.source import expressions
from inplace_magic.source.document import Document
from inplace_magic.source.expressions import start


@rule("compute the result again in each iteration")
def compute_in_loop(case: Case) -> Iterator[Candidate]:
    old = old_graph(case)
    loop, site = old.loop, old.level.site
    if loop is None or any(old.is_inside(entry.made) for entry in old.entries):
        raise Declined
    frame, document = case.frame(site), site.document
    before = [
        s
        for each in reversed(list(around(site)))
        if start(each) <= start(loop)
        for s in document.block_of(each)
        if start(s) < start(each)
    ]
    indent = edits.indentation(document, loop.body[0])
    made = {statement_in(before, node.made) for node in nodes_below(old.entries) if node.made}
    making = [statement for statement in before if statement in made]
    moved = _with_links(making, before, loop, case.backward.visit.site.torch_names)
    text = "".join(
        edits.reindent(where, [each], indent)
        for where, each in _in_earlier_cells(case, old, before)
    )
    if any(case.effects([each], frame).runs_backward for each in moved) or not (moved or text):
        raise Declined

    staying = [s for s in before if moved and start(s) > start(moved[0]) and s not in moved]
    results = expressions.names_bound(*moved)
    if results & expressions.names_bound(loop):
        raise Declined
    # An input that is assigned again before the loop's end keeps its first value under a new name.
    inputs = _inputs(moved) & (expressions.names_bound(*staying, loop) | results)
    renamed = {name: case.program.unused_name(f"{name}_before", frame) for name in sorted(inputs)}
    text += _renamed(document, moved, renamed, indent)
    found = [edits.insert_lines_before(document, loop.body[0], text)]
    if renamed:
        kept = "".join(
            f"{edits.indentation(document, moved[0])}{new} = {name}{document.newline}"
            for name, new in renamed.items()
        )
        found.append(edits.insert(document, edits.line_range(document, moved[0])[0], kept))
    if not expressions.names_read(*staying, getattr(loop, "iter", None) or ast.Pass()) & results:
        found += edits.delete(document, moved)
    names = listed_code(old.names) or "it"
    yield Candidate(
        (*found, *without_retain_graph(case)),
        f"compute {names} in each iteration",
        Standing.CHOICE,
        "Each iteration uses the parameters as they are then.",
        f"if {old.learners} should learn through {names}",
    )


def _with_links(
    made: list[ast.stmt], before: list[ast.stmt], loop: ast.stmt, modules: frozenset[str]
) -> list[ast.stmt]:
    """Adds what makes no graph node but belongs to it: views, and the tensor or list it fills."""
    found = list(made)
    for statement in reversed(before):
        later = [each for each in found if start(each) > start(statement)]
        changed = (_filled(node, modules) for node in expressions.walk(*later))
        filled = expressions.names_read(*filter(None, changed)) | expressions.names_bound(
            *(n.target for n in expressions.walk(*later) if isinstance(n, ast.AugAssign))
        )
        is_last = not expressions.names_bound(statement) & expressions.names_bound(
            *(s for s in later if isinstance(s, ast.Assign))
        )
        if (
            statement not in found
            and isinstance(statement, ast.Assign)
            and is_last
            and expressions.names_bound(statement) & filled
        ):
            found.append(statement)
    for statement in before:
        earlier = expressions.names_bound(
            *(each for each in found if start(each) < start(statement))
        )
        is_derived = (
            isinstance(statement, ast.Assign) and expressions.names_read(statement) & earlier
        )
        is_cut = expressions.mentions_attribute(
            statement, "detach", "item", "data", "shape", "size"
        )
        if (
            statement not in found
            and is_derived
            and not is_cut
            and expressions.names_bound(statement) & expressions.names_read(loop, *found)
        ):
            found.append(statement)
    return sorted(found, key=start)


def _filled(node: ast.AST, modules: frozenset[str]) -> ast.expr | None:
    is_adding = expressions.called_name(node) == "append"
    return expressions.receiver(node) if is_adding else expressions.write_target(node, modules)


def _inputs(statements: list[ast.stmt]) -> set[str]:
    found: set[str] = set()
    for index, statement in enumerate(statements):
        own = (
            expressions.names_bound(statement)
            if not isinstance(statement, ast.Assign | ast.AugAssign)
            else set()
        )
        inner = (g.target for g in ast.walk(statement) if isinstance(g, ast.comprehension))
        found |= (
            expressions.names_read(statement)
            - expressions.names_bound(*statements[:index], *inner)
            - own
        )
    return found


def _renamed(document: Document, moved: list[ast.stmt], names: dict[str, str], indent: str) -> str:
    if not names:
        return "".join(edits.reindent(document, [statement], indent) for statement in moved)
    lines, left = [], dict(names)
    for statement in moved:
        copy = ast.parse(ast.unparse(statement))
        for node in ast.walk(copy):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                node.id = left.get(node.id, node.id)
        lines += ast.unparse(copy).splitlines()
        left = {
            old: new for old, new in left.items() if old not in expressions.names_bound(statement)
        }
    return "".join(indent + line + document.newline for line in lines)


def _in_earlier_cells(
    case: Case, old: OldGraph, before: list[ast.stmt]
) -> list[tuple[Document, ast.stmt]]:
    """The assignments, in other cells, of the variables that hold a piece of the old graph."""
    frame = case.frame(old.level.site)
    pieces = {n for n in nodes_below(old.entries) if not (n.made and statement_in(before, n.made))}
    holders = {
        name
        for name, v in frame.globals.items()
        if isinstance(v, TensorObject) and v.node in pieces
    }
    holders -= expressions.names_bound(*before)
    found: list[tuple[Document, ast.stmt]] = []
    for document in (
        d for d in case.diagnosis.documents() if d.is_cell and d is not frame.document
    ):
        assigning = [
            s
            for s in document.tree.body
            if expressions.names_bound(s) & holders
            and not isinstance(s, ast.FunctionDef | ast.ClassDef)
        ]
        if not all(isinstance(statement, ast.Assign | ast.AugAssign) for statement in assigning):
            raise Declined
        found[:0] = [(document, statement) for statement in assigning]
        holders -= expressions.names_bound(*assigning)
    if holders or (found and not frame.is_top_level):
        raise Declined
    return found
