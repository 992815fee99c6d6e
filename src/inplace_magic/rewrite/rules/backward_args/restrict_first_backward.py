"""The first backward went further than any step needed, as with a fake that is not detached."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.rewrite.backward_calls import (
    SAME_UPDATES,
    demand_of,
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
from inplace_magic.rewrite.updates import Interruption


@rule("pass `inputs=` to the first backward")
def restrict_first_backward(case: Case) -> Iterator[Candidate]:
    found, dropped = [], frozenset[int]()
    for earlier in {freeing.visit.site: freeing for _, freeing in case.failure.freed}.values():
        demand = demand_of(case, earlier)
        if demand.leaves & spoiled_leaves(case) or not demand.leaves & earlier.leaves:
            raise Declined
        found.append(restriction(demand))
        dropped |= earlier.leaves - demand.leaves
    if not found or Interruption(case).updated:
        raise Declined
    yield Candidate(
        found,
        "stop the first backward at the parameters that its step uses",
        Standing.READING,
        f"{SAME_UPDATES} The first loss no longer reaches the part that the second needs.",
        "if the first loss should train only what its own step updates",
        never_stepped(case, dropped),
        only_drops_unread_gradients=True,
    )
