"""A result that is computed once from something that learns may be meant to stay fixed."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.diagnose.places import listed_code
from inplace_magic.model.objects import leaves_below
from inplace_magic.rewrite.backward_calls import without_retain_graph
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.computed_once import detach_once
from inplace_magic.rewrite.rules.carried_graph.detaching import cut_off


@rule("detach the result that is computed once, so that it stays fixed")
def detach_computed(case: Case) -> Iterator[Candidate]:
    """Detach a result that is computed once, even if it comes from something that learns.

    Before:
        scale = w.exp()
        for i in range(3):
            (scale * w).sum().backward()
            w_opt.step()

    After:
        scale = w.exp().detach()
        for i in range(3):
            (scale * w).sum().backward()
            w_opt.step()
    """
    old = old_graph(case)
    names = listed_code(old.names) or "it"
    if not leaves_below(case.surroundings.roots, stop_at=old.entries):
        raise Declined(
            "the backward on this line would have no gradient left to compute",
            at=case.backward.visit.site,
        )
    yield Candidate(
        (*detach_once(old), *without_retain_graph(case)),
        "detach it" if len(old.names) < 2 else "detach them",
        Standing.CHOICE,
        "No gradient flows through it.",
        f"if {names} is meant to stay fixed, as a target or an advantage is",
        stops_gradients=case.named(cut_off(case, old.entries)),
        is_last_resort=old.is_only_summed,  # A constant term of the loss would do nothing.
    )
