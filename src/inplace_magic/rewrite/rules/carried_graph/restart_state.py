"""Sets carried state to its starting value in each iteration, not just before the first."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.places import listed_code
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import (
    without_retain_graph,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import (
    old_graph,
)
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.detaching import in_use
from inplace_magic.rewrite.rules.carried_graph.stores import stores_of
from inplace_magic.source import expressions
from inplace_magic.source.expressions import start


@rule("start the state afresh in each iteration")
def restart_state(case: Case) -> Iterator[Candidate]:
    old = old_graph(case)
    loop, site = old.loop, old.level.site
    if loop is None or stores_of(old):
        raise Declined
    frame, document = case.frame(site), site.document
    holders = in_use(
        (h for entry in old.entries for h in old.holders(entry, site)), loop, inclusive=True
    )
    names = {ast.unparse(holder.whole) for holder in holders}
    outside = [loop, *(s for s in document.ancestors(loop) if isinstance(s, ast.stmt))]
    earlier = [
        s
        for each in outside
        if not isinstance(each, ast.FunctionDef | ast.ClassDef)
        for s in reversed(document.block_of(each))
        if start(s) < start(each)
    ]
    starts = {
        next((s for s in earlier if name in expressions.names_bound(s)), None) for name in names
    }
    ordered = sorted((s for s in starts if isinstance(s, ast.Assign)), key=start)
    if not names or len(ordered) != len(starts) or expressions.names_bound(*ordered) != names:
        raise Declined
    if (
        expressions.names_read(*ordered) & expressions.names_bound(loop)
        or case.effects(ordered, frame).is_unknown
    ):
        raise Declined
    indent = edits.indentation(document, loop.body[0])
    text = "".join(edits.reindent(document, [statement], indent) for statement in ordered)
    found = [edits.insert_lines_before(document, loop.body[0], text)]
    found += edits.delete(document, ordered)
    yield Candidate(
        (*found, *without_retain_graph(case)),
        f"start {listed_code(sorted(names))} afresh in each iteration",
        Standing.CHOICE,
        "This changes the computation: nothing carries over.",
        "if the iterations are independent of each other",
    )
