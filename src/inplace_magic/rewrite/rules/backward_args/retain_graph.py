"""A graph can serve a second backward as long as none of its weights is updated in between."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator

from inplace_magic.analysis.program import body_of
from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.diagnose.places import loop_passes
from inplace_magic.rewrite.backward_calls import (
    backward_call_at,
    in_words,
    keeping_freed_graphs,
    keeping_graph,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.mistakes import counts_twice, is_repeated_by_caller, repeated_backward
from inplace_magic.rewrite.old_graph import OldGraph, in_use, old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.backward_args.shared_graph import (
    later_backwards,
    require_no_update_between,
)
from inplace_magic.source import expressions
from inplace_magic.source.document import Loop
from inplace_magic.source.names import names_bound, names_read


@rule("pass `retain_graph=True`")
def retain_graph(case: Case) -> Iterator[Candidate]:
    """Keep the graph for the next backward that needs it.

    Before:
        y = w.exp()
        y.sum().backward()
        y.mean().backward()

    After:
        y = w.exp()
        y.sum().backward(retain_graph=True)
        y.mean().backward()
    """
    if isinstance(case.fault, Overwrite):
        raise Declined("keeping the graph does not bring back the values that were overwritten")
    old = None
    with contextlib.suppress(Declined):
        old = old_graph(case)
    if old:
        _require_reusable_across_iterations(case, old)
    else:
        _require_reusable_in_one_iteration(case)

    found = keeping_freed_graphs(case)
    site, later = case.backward.visit.site, later_backwards(case)
    if old or later:  # Every call but the very last would free the graph again.
        calls = [backward_call_at(case, site), *later[:-1]]
        found += [keeping_graph(call, case.frame(site)) for call in calls]
    summary = "keep the graph for the next backward"
    if old and old.is_accumulated and old.is_made_in_loop:
        when = "if each backward should go through the earlier iterations too"
        yield Candidate(found, summary, Standing.CHOICE, "Their gradients count again.", when)
    elif _would_count_twice(case):
        effect = "The first loss then counts twice, since both calls add its gradient."
        yield Candidate(found, summary, Standing.CHOICE, effect, "if it should count twice")
    else:
        yield Candidate(found, summary, Standing.SAME_VALUES)


def _would_count_twice(case: Case) -> bool:
    """Tell whether a gradient is added again. Decline if a trainer repeats the user's backward."""
    first = repeated_backward(case)
    if first is None:
        return False
    if is_repeated_by_caller(case, first):
        reason = "this line runs backward, and the code that calls it then does so again"
        raise Declined(reason, at=first.visit.site)
    return counts_twice(case, first)


def _require_reusable_in_one_iteration(case: Case) -> None:
    freeing = [backward for _, backward in case.failure.freed]
    if not freeing or any(backward not in case.trace.backwards for backward in freeing):
        raise Declined("the graph may be left over from code that ran before this check")
    if case.backward.leaves & case.failure.written:
        require_no_update_between(case)


def _require_reusable_across_iterations(case: Case, old: OldGraph) -> None:
    if old.is_left_over:
        raise Declined("the graph is left over from code that ran before this check")
    if trained_later := old.leaves & case.program.held_later:
        weights = in_words(case, trained_later)
        raise Declined(f"an optimizer may later update {weights}, which would outdate the graph")
    if learning := old.leaves & case.program.trained:
        _require_no_update_in_loops(case, old, learning)
    elif old.is_made_in_loop and case.program.everything.steps:
        raise Declined("the graph would grow for as long as training runs")


def _require_no_update_in_loops(case: Case, old: OldGraph, learning: frozenset[int]) -> None:
    """Decline if a loop updates the old graph's weights, unless it also makes that graph anew."""
    weights = in_words(case, learning)
    if old.loop is None:
        raise Declined(f"{weights} may be updated between two calls, which would outdate the graph")
    for loop, _, level in loop_passes(case.backward.visit):
        updates = case.effects([loop], case.frame(level.site)).may_write("memory", learning)
        if updates and (loop is old.loop or not _starts_afresh(old, old.loop, loop)):
            reason = f"this loop may update {weights}, which would outdate the graph"
            raise Declined(reason, at=loop)


def _starts_afresh(old: OldGraph, inner: Loop, outer: Loop) -> bool:
    """Tell whether each pass of `outer` resets the variables that carry the graph in `inner`."""
    holders = [holder for entry in old.entries for holder in old.holders(entry, old.level.site)]
    if not holders:
        return False
    carriers = {ast.unparse(holder.whole) for holder in in_use(holders, inner, inclusive=True)}
    around = outer if inner in ast.walk(outer) else body_of(old.level.site)
    return carriers <= _reset_before(inner, around)


def _reset_before(loop: Loop, around: ast.AST) -> set[str]:
    """Return the names that get a value above `loop` which does not come from their old one."""
    names: set[str] = set()
    for node in ast.walk(around):
        if isinstance(node, ast.Assign) and expressions.start(node) < expressions.start(loop):
            names |= names_bound(node) - names_read(node)
    return names
