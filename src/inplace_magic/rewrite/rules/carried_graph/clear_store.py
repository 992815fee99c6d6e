"""A list of results, such as the log-probabilities of an episode, may be meant for one update."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.model.objects import Instance
from inplace_magic.model.timeline import Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import without_retain_graph
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.stores import growing_lists, require_stores
from inplace_magic.source.names import own_nodes
from inplace_magic.words import listed_code


@rule("empty the list of earlier results after each update")
def clear_store(case: Case) -> Iterator[Candidate]:
    """Empty the list of earlier results at the end of each iteration.

    Before:
        scores = []
        for i in range(3):
            scores.append(model(x).sum())
            sum(scores).backward()
            opt.step()

    After:
        scores = []
        for i in range(3):
            scores.append(model(x).sum())
            sum(scores).backward()
            opt.step()
            scores.clear()
    """
    site, names = _where_named(case, _lists_to_clear(case))
    block = site.document.block_of(statement_of(site))
    exits = ast.Return | ast.Break | ast.Continue
    last = next(statement for statement in reversed(block) if not isinstance(statement, exits))
    clearing = edits.insert_after(site.document, last, *(f"{name}.clear()" for name in names))
    yield Candidate(
        (clearing, *without_retain_graph(case)),
        f"clear {listed_code(names)} after each update",
        Standing.CHOICE,
        "Earlier results no longer count in the loss.",
        "if each update should use only its own results",
    )


def _lists_to_clear(case: Case) -> list[Instance]:
    """Return the stores, and the lists that have grown along with them, such as of rewards."""
    stores = [store.held for store in require_stores(old_graph(case))]
    lengths = {len(store.items) for store in stores}
    as_long = [store.held for store in growing_lists(case) if len(store.held.items) in lengths]
    return list(dict.fromkeys([*stores, *as_long]))


def _where_named(case: Case, lists: list[Instance]) -> tuple[Site, list[str]]:
    """Return the innermost call of the backward whose frame names all `lists`, and those names."""
    for level in case.backward.visit.chain():
        frame = case.frame(level.site)
        names = {
            frame.current(node): level.site.document.brief(node)
            for node in own_nodes(*frame.statements)
            if isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
        }
        returns = isinstance(level.site.statement, ast.Return)  # No line can follow it.
        if not returns and all(held in names for held in lists):
            return level.site, [names[held] for held in lists]
    raise Declined(
        "the code around this line does not name every list that would have to be emptied",
        at=case.backward.visit.site,
    )
