"""Detaches a result that was computed once from something that learns."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.model.objects import leaves_below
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
from inplace_magic.rewrite.rules.carried_graph.computed_once import detaching_once
from inplace_magic.rewrite.rules.carried_graph.detaching import cut_off


@rule("detach the result that is computed once from something that learns")
def detach_computed(case: Case) -> Iterator[Candidate]:
    old = old_graph(case)
    if not leaves_below(case.program.surroundings.roots, old.entries):
        raise Declined  # nothing would be left to run backward through
    found, names = detaching_once(case, old)
    yield Candidate(
        (*found, *without_retain_graph(case)),
        "detach it" if len(old.names) < 2 else "detach them",
        Standing.CHOICE,
        "No gradient flows through it.",
        f"if {names} is meant to stay fixed, as a target or an advantage is",
        case.named(cut_off(case, old.entries)),
        is_last_resort=old.is_only_summed,  # a constant term of the loss would do nothing
    )
