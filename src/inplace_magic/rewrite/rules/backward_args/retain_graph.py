"""`retain_graph=True`, where no update can come between the two uses of the graph."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.program import body_of
from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.diagnose.places import loop_passes
from inplace_magic.rewrite.backward_calls import (
    keeping_freed_graphs,
    keeping_graph,
    later_backwards,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import (
    OldGraph,
    old_graph,
)
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.detaching import in_use
from inplace_magic.rewrite.updates import Interruption
from inplace_magic.source import expressions
from inplace_magic.source.expressions import start


@rule("pass `retain_graph=True`")
def retain_graph(case: Case) -> Iterator[Candidate]:
    if isinstance(case.fault, Overwrite):
        raise Declined
    site = case.backward.visit.site
    try:
        old = old_graph(case)
    except Declined:
        found, is_counted_again = _in_one_iteration(case), False
    else:
        is_counted_again = old.is_accumulated and old.is_made_in_loop
        _require_no_update(case, old)
        found = [*keeping_freed_graphs(case), keeping_graph(site.node, case.frame(site))]
    later = later_backwards(case, site)
    if later:  # all but the last of them would free it again
        found += [keeping_graph(call, case.frame(site)) for call in [site.node, *later[:-1]]]
    summary = "keep the graph for the next backward"
    if is_counted_again:
        when = "if each backward should go through the earlier iterations too"
        yield Candidate(found, summary, Standing.CHOICE, "Their gradients count again.", when)
    else:
        yield Candidate(found, summary, Standing.SAME_VALUES)


def _in_one_iteration(case: Case) -> list[Edit]:
    freeing = [backward for _, backward in case.failure.freed]
    if not freeing or any(backward not in case.trace.backwards for backward in freeing):
        raise Declined  # the cell with the backward call was run twice
    if case.backward.leaves & case.failure.written and Interruption(case).updated:
        raise Declined
    return keeping_freed_graphs(case)


def _require_no_update(case: Case, old: OldGraph) -> None:
    """Of the old part's parameters, in any loop that does not make that part afresh."""
    if old.is_left_over or old.leaves & case.program.held_later:
        raise Declined
    learning = old.leaves & case.program.trained
    if not learning:
        if old.is_made_in_loop and case.program.everything.steps:
            raise Declined  # the graph would grow for as long as training runs
        return
    if old.loop is None:
        raise Declined
    for loop, _, level in loop_passes(case.backward.visit):
        frame = case.frame(level.site)
        updates = case.effects([loop], frame).may_write("memory", learning)
        if updates and (loop is old.loop or not _starts_afresh(old, loop)):
            raise Declined


def _starts_afresh(old: OldGraph, outer: ast.stmt) -> bool:
    """Whether each pass of `outer` assigns the holders anew before the inner loop."""
    holders = [holder for entry in old.entries for holder in old.holders(entry, old.level.site)]
    assert old.loop is not None
    inside = (
        set(ast.walk(outer))
        if old.loop in ast.walk(outer)
        else set(ast.walk(body_of(old.level.site)))
    )
    resets = [
        node
        for node in inside - set(ast.walk(old.loop))
        if isinstance(node, ast.Assign) and start(node) < start(old.loop)
    ]
    return bool(holders) and all(
        any(
            name in expressions.names_bound(reset) - expressions.names_read(reset)
            for reset in resets
        )
        for name in (
            ast.unparse(holder.whole) for holder in in_use(holders, old.loop, inclusive=True)
        )
    )
