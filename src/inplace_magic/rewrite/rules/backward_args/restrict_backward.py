"""`inputs=` on the failing backward, when the gradients that are read avoid the spoiled part."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from inplace_magic.rewrite.backward_calls import (
    SAME_UPDATES,
    demand_at,
    demand_of,
    later_backwards,
    never_stepped,
    restriction,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import (
    spoiled_leaves,
)
from inplace_magic.rewrite.rule import rule


@rule("pass `inputs=` to the failing backward")
def restrict_backward(case: Case) -> Iterator[Candidate]:
    backward, spoiled = case.backward, spoiled_leaves(case)
    demand = demand_of(case, backward)
    if demand.leaves & spoiled or not demand.leaves & backward.leaves:
        raise Declined
    found = [restriction(demand)]
    for call in later_backwards(case, backward.visit.site):  # they would fail next
        with contextlib.suppress(Declined):
            later = demand_at(case, call, demand.frame, case.program.leaves)
            found += [] if later.leaves & spoiled else [restriction(later)]
    yield Candidate(
        found,
        "ask backward only for the gradients that a step uses",
        Standing.READING,
        f"{SAME_UPDATES} Other parameters no longer collect gradients from this loss.",
        "if this loss should train only what its own step updates",
        never_stepped(case, backward.leaves - demand.leaves),
        only_drops_unread_gradients=True,
    )
