"""A cache that is filled on the first call keeps a graph, and misses what is learned later."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator

from inplace_magic.analysis import values
from inplace_magic.model.objects import GraphNode
from inplace_magic.model.timeline import Visit
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import without_retain_graph
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import OldGraph, in_use, old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.detaching import last_name
from inplace_magic.source.names import own_nodes
from inplace_magic.words import listed_code


@rule("compute the cached result each time")
def drop_cache(case: Case) -> Iterator[Candidate]:
    """Compute each time a result that the first iteration has cached.

    Before:
        table = None
        for i in range(3):
            if table is None:
                table = w.exp()
            (table * w).sum().backward()
            w_opt.step()

    After:
        table = None
        for i in range(3):
            table = w.exp()
            (table * w).sum().backward()
            w_opt.step()
    """
    old = old_graph(case)
    found: list[Edit] = []
    for entry in old.entries:
        if entry.made is None:
            raise Declined(
                "the result was not seen being computed, and may be from an earlier cell"
            )
        if not old.is_inside(entry.made):
            raise Declined(
                "this line computes the result outside the code that repeats", at=entry.made.site
            )
        uncached = _remove_guard(entry.made) or _remove_decorator(case, entry.made)
        found.append(uncached or _empty_after_backward(old, entry))
    names = listed_code(old.names) or "it"
    yield Candidate(
        (*found, *without_retain_graph(case)),
        f"compute {names} again after each update",
        Standing.CHOICE,
        "Each iteration uses the parameters as they are then.",
        f"if {old.learners} should keep learning",
    )


def _remove_guard(made: Visit) -> Edit | None:
    """Take the `if` off `if self.memo is None: self.memo = ...`."""
    for level in made.chain():
        document = level.site.document
        guard = document.parent(statement_of(level.site))
        if not (isinstance(guard, ast.If) and _tests_what_it_assigns(guard)):
            continue
        if not guard.orelse and guard.body[0].lineno > guard.lineno:
            text = edits.reindent(document, guard.body, edits.indentation(document, guard))
            return Edit(document, *edits.line_range(document, guard), text)
    return None


def _tests_what_it_assigns(guard: ast.If) -> bool:
    assignments = (statement for statement in guard.body if isinstance(statement, ast.Assign))
    assigned = {ast.unparse(target) for each in assignments for target in each.targets}
    return not assigned.isdisjoint(map(ast.unparse, ast.walk(guard.test)))


def _remove_decorator(case: Case, made: Visit) -> Edit | None:
    """Make a function that `functools` caches compute its result at each call."""
    for level in made.chain():
        document, frame = level.site.document, case.frame(level.site)
        for decorator in getattr(frame.body, "decorator_list", ()):
            if frame.refers_to(decorator, functools.cached_property):
                return edits.replace(document, decorator, "property")
            called = decorator.func if isinstance(decorator, ast.Call) else decorator
            if frame.refers_to(called, functools.lru_cache, functools.cache):
                first, last = map(document.typed_line, (decorator.lineno, decorator.end_lineno))
                return Edit(document, document.line_start(first), document.line_start(last + 1), "")
    return None


def _empty_after_backward(old: OldGraph, entry: GraphNode) -> Edit:
    """Empty the cache after each backward, so that the code that fills it runs again."""
    for level in old.case.backward.visit.chain():
        site, statement = level.site, statement_of(level.site)
        for holder in in_use(old.holders(entry, site), statement):
            text, held = ast.unparse(holder.whole), holder.frame.current(holder.whole)
            if held and values.is_a(held, dict):
                return edits.insert_after(site.document, statement, f"{text}.clear()")
            if _is_tested_for_none(old.case, last_name(holder.whole)):
                return edits.insert_after(site.document, statement, f"{text} = None")
    raise Declined(
        "no cache was found that could be emptied to make this line compute the result again",
        at=entry.made.site if entry.made else None,
    )


def _is_tested_for_none(case: Case, name: str) -> bool:
    for frame in case.program.frames:
        for node in own_nodes(*frame.statements):
            match node:
                case ast.Compare(
                    ast.Attribute(attr=tested) | ast.Name(tested), [ast.Is() | ast.IsNot()]
                ) if tested == name:
                    return True
    return False
