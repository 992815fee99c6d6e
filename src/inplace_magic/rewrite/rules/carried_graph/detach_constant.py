"""Detaches a result that was computed once from tensors whose gradient nothing reads."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.rewrite.backward_calls import (
    SAME_UPDATES,
    demand_of,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import (
    old_graph,
)
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.computed_once import detaching_once


@rule("detach the result that is computed once from constants")
def detach_constant(case: Case) -> Iterator[Candidate]:
    old = old_graph(case)
    demand = demand_of(case, case.backward)
    if old.leaves & (demand.leaves | case.program.trained) or not demand.leaves:
        raise Declined
    found, names = detaching_once(case, old)
    yield Candidate(
        found,
        f"detach {names}, which is computed once",
        Standing.READING,
        f"{SAME_UPDATES} Its inputs are not trained, and get no gradient from it now.",
        f"if {names} is a constant",
        only_drops_unread_gradients=True,
    )
