"""Computes each time what an object has cached on its first call."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator

from inplace_magic.analysis import values
from inplace_magic.analysis.bindings import own_nodes
from inplace_magic.diagnose.places import listed_code
from inplace_magic.model.events import Visit
from inplace_magic.model.objects import (
    GraphNode,
)
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import (
    without_retain_graph,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import (
    OldGraph,
    old_graph,
)
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.detaching import in_use


@rule("compute the cached result each time")
def drop_cache(case: Case) -> Iterator[Candidate]:
    old = old_graph(case)
    found: list[Edit] = []
    for entry in old.entries:
        if entry.made is None or not old.is_inside(entry.made):
            raise Declined
        direct = _without_guard(entry.made) or _without_decorator(case, entry.made)
        found += direct or _emptied(case, old, entry)
    names = listed_code(old.names) or "it"
    yield Candidate(
        (*found, *without_retain_graph(case)),
        f"compute {names} again after each update",
        Standing.CHOICE,
        "Each iteration uses the parameters as they are then.",
        f"if {old.learners} should keep learning",
    )


def _without_guard(made: Visit) -> list[Edit]:
    """`if self.memo is None: self.memo = ...` loses its `if`."""
    for site in (level.site for level in made.chain()):
        match site.document.parent(statement_of(site)):
            case ast.If(test, body, []) as guard:
                stored = {
                    ast.unparse(t) for s in body if isinstance(s, ast.Assign) for t in s.targets
                }
                is_guard = any(ast.unparse(part) in stored for part in ast.walk(test))
                if (
                    is_guard
                    and body[0].lineno > guard.lineno
                    and guard in site.document.block_of(guard)
                ):
                    text = edits.reindent(
                        site.document, body, edits.indentation(site.document, guard)
                    )
                    return [Edit(site.document, *edits.line_range(site.document, guard), text)]
    return []


def _without_decorator(case: Case, made: Visit) -> list[Edit]:
    """A function that `functools` memoises computes its result at each call."""
    for site in (level.site for level in made.chain()):
        document, frame = site.document, case.frame(site)
        for decorator in getattr(frame.body, "decorator_list", ()):
            if frame.refers_to(decorator, functools.cached_property):
                return [edits.replace(document, decorator, "property")]
            called = getattr(decorator, "func", decorator)
            if frame.refers_to(called, functools.lru_cache, functools.cache):
                first, last = map(document.typed_line, (decorator.lineno, decorator.end_lineno))
                return [
                    Edit(document, document.line_start(first), document.line_start(last + 1), "")
                ]
    return []


def _emptied(case: Case, old: OldGraph, entry: GraphNode) -> list[Edit]:
    """After each backward, so that the code that fills the cache finds it empty."""
    for site in (level.site for level in case.backward.visit.chain()):
        statement = statement_of(site)
        for holder in in_use(old.holders(entry, site), statement):
            text, held = ast.unparse(holder.whole), holder.frame.current(holder.whole)
            if held and values.is_a(held, dict):
                return [edits.insert_after(site.document, statement, f"{text}.clear()")]
            if _is_tested_for_none(case, holder.whole):
                return [edits.insert_after(site.document, statement, f"{text} = None")]
    raise Declined


def _is_tested_for_none(case: Case, holder: ast.expr) -> bool:
    name = getattr(holder, "attr", None) or ast.unparse(holder)
    for frame in case.program.frames:
        for node in own_nodes(*frame.statements):
            match node:
                case ast.Compare(
                    ast.Attribute(attr=tested) | ast.Name(tested), [ast.Is() | ast.IsNot()]
                ):
                    if tested == name:
                        return True
    return False
