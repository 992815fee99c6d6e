"""Fixes for a graph that is built once before a loop and used in every iteration."""

from __future__ import annotations

import ast
import builtins
import dataclasses
from collections.abc import Iterator

from inplace_magic.diagnose.places import listed_code
from inplace_magic.diagnose.reuse import carriers
from inplace_magic.events import BackwardFailure, Trace, Visit
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import (
    statement_in,
)
from inplace_magic.rewrite.edits import Candidate
from inplace_magic.rewrite.old_graphs import (
    drop_retain_graph,
    is_inside,
    keep_graph,
    repeating_loop,
)
from inplace_magic.source import expressions
from inplace_magic.source.document import Loop


def cached_before_loop(failure: BackwardFailure, trace: Trace) -> Iterator[Candidate]:
    found = repeating_loop(failure)
    if found is None or any(is_inside(join, found[0]) for join in failure.joins):
        return
    loop, level = found
    trained = failure.leaves_below_fault & failure.written
    if not failure.written:
        yield from keep_graph(failure)
    elif not trained:
        yield from _detach_cached(failure, loop, level)
    # A target is an old result of something that the loop computes afresh for its own loss.
    elif trained <= failure.leaves_above_joins and _is_computed_again(failure, loop, level):
        yield from _detach_cached(failure, loop, level)
        for other in _move_into_loop(failure, trace, loop, level):
            yield dataclasses.replace(other, is_other_choice=True)
    else:
        yield from _move_into_loop(failure, trace, loop, level)


def _is_computed_again(failure: BackwardFailure, loop: Loop, level: Visit) -> bool:
    """Whether the loop calls a model or helper that the cached part came from."""
    block = level.site.document.block_of(loop)
    cached = {statement_in(block, visit) for visit, _ in failure.freed}
    cached |= {statement_in(block, stale.save.visit) for stale in failure.stale if stale.save}

    def called(node: ast.AST) -> set[str]:
        functions = (call.func for call in ast.walk(node) if isinstance(call, ast.Call))
        models = failure.scope.nearby_parameters
        return {
            ast.unparse(function)
            for function in functions
            if isinstance(function, ast.Name)
            or function in models
            or ast.unparse(function).startswith("self.")
        } - set(dir(builtins))

    return any(called(s) & called(loop) for s in cached if s is not None and s is not loop)


def _detach_cached(failure: BackwardFailure, loop: Loop, level: Visit) -> Iterator[Candidate]:
    document = level.site.document
    names = {n.code for join in failure.joins for n in carriers(join) if n.visible_from(level.site)}
    used = {name for name in names if name.isidentifier() and name in expressions.names_read(loop)}
    if not all({name.code for name in carriers(join)} & used for join in failure.joins):
        return
    found = []
    block = document.block_of(loop)
    for name in sorted(used):
        earlier = [s for s in block[: block.index(loop)] if name in expressions.names_bound(s)]
        last = earlier[-1] if earlier else None
        if isinstance(last, ast.Assign) and [ast.unparse(t) for t in last.targets] == [name]:
            found += edits.append(document, last.value, ".detach()")
        else:
            found.append(edits.insert_before(document, loop, f"{name} = {name}.detach()"))
    yield Candidate(
        tuple(found),
        f"detach {listed_code(sorted(used))}, computed once before the loop",
        "This changes the computation: it counts as a constant, and no gradient flows through it.",
        keeps_values=False,
    )


def _move_into_loop(
    failure: BackwardFailure, trace: Trace, loop: Loop, level: Visit
) -> Iterator[Candidate]:
    document = level.site.document
    block = document.block_of(loop)
    before = block[: block.index(loop)]
    ends = {statement_in(before, join.made) for join in failure.joins}
    if None in ends:
        return
    tensors = {
        n.root: t
        for n, t in failure.scope.tensors
        if n.path == n.root and n.visible_from(level.site)
    }
    moved: list[ast.stmt] = []
    needed: set[str] = set()
    for statement in reversed(before):
        bound = expressions.names_bound(statement)
        has_graph = any(
            n in tensors and tensors[n].requires_grad and not tensors[n].is_plain_leaf
            for n in bound & needed
        )
        if statement in ends or has_graph:
            if not isinstance(statement, ast.Assign):
                return
            needed = (needed - bound) | expressions.names_read(statement)
            moved.insert(0, statement)
    staying = [s for s in before[before.index(moved[0]) :] if s not in moved]
    made = expressions.names_bound(*moved)
    if needed & (made | expressions.names_bound(loop)) or made & expressions.names_bound(loop):
        return
    indent = edits.indentation(document, loop.body[0])
    text = "".join(edits.reindent(document, [statement], indent) for statement in moved)
    start = edits.line_range(document, loop.body[0])[0]
    found = [edits.insert(document, start, text), *drop_retain_graph(trace)]
    if not expressions.names_read(*staying) & made:
        found += [edits.delete(document, statement) for statement in moved]
    yield Candidate(
        tuple(found),
        f"compute {listed_code(sorted(made))} inside the loop",
        "This changes the computation: each iteration uses the parameters as they are then.",
        keeps_values=False,
    )
