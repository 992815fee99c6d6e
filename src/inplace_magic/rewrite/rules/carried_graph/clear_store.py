"""Empties a list of results after each update, such as the log-probabilities of an episode."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.bindings import own_nodes
from inplace_magic.diagnose.places import listed_code
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import (
    without_retain_graph,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.old_graph import (
    old_graph,
)
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.stores import additions, stores_of


@rule("empty the list of earlier results after each update")
def clear_store(case: Case) -> Iterator[Candidate]:
    old = old_graph(case)
    stores = [store.held for store in stores_of(old)]
    # A list that has grown in step with these, of rewards say, has to be cleared with them.
    lengths = {len(store.items) for store in stores}
    stores += [s for s in additions(case.program) if len(s.items) in lengths and s not in stores]
    for level in case.backward.visit.chain() if stores else ():
        site = level.site
        frame, block = case.frame(site), site.document.block_of(statement_of(site))
        parts = (
            n
            for n in own_nodes(*frame.statements)
            if isinstance(n, ast.Name | ast.Attribute | ast.Subscript)
        )
        paths = {frame.current(node): site.document.brief(node) for node in parts}
        if not all(store in paths for store in stores):
            continue
        last = next(
            s for s in reversed(block) if not isinstance(s, ast.Return | ast.Break | ast.Continue)
        )
        names = [paths[store] for store in stores]
        yield Candidate(
            (
                edits.insert_after(site.document, last, *(f"{name}.clear()" for name in names)),
                *without_retain_graph(case),
            ),
            f"clear {listed_code(names)} after each update",
            Standing.CHOICE,
            "This changes the computation: each update uses only the results since the last one.",
            "if each update should use only its own results",
        )
        return
