"""A first backward may free more than its step needs, as when a GAN's fake is not detached."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.rewrite.backward_calls import (
    GRADIENTS_UNUSED,
    SAME_UPDATES,
    demand_of,
    in_words,
    never_stepped,
    passing_inputs,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import spoiled_leaves
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.backward_args.shared_graph import require_no_update_between


@rule("pass `inputs=` to the first backward")
def restrict_first_backward(case: Case) -> Iterator[Candidate]:
    """Stop the first backward before it frees the part of the graph that the second one needs.

    Before:
        fake = gen(x)
        dis(fake).sum().backward()
        dis_opt.step()
        gen_opt.zero_grad()
        dis(fake).mean().backward()
        gen_opt.step()

    After:
        fake = gen(x)
        dis(fake).sum().backward(inputs=list(dis.parameters()))
        dis_opt.step()
        gen_opt.zero_grad()
        dis(fake).mean().backward()
        gen_opt.step()
    """
    freeing = {backward.visit.site: backward for _, backward in case.failure.freed}
    if not freeing:
        raise Declined("the graph may be left over from code that ran before this check")
    found, dropped = [], frozenset[int]()
    for backward in freeing.values():
        demand = demand_of(case, backward)
        if needed := demand.leaves & spoiled_leaves(case):
            reason = (
                f"the gradient that this line gives {in_words(case, needed)} may be used later, "
                "and computing it frees what the second backward needs"
            )
            raise Declined(reason, at=demand.call)
        if not demand.leaves & backward.leaves:
            raise Declined(GRADIENTS_UNUSED, at=demand.call)
        found.append(passing_inputs(demand))
        dropped |= backward.leaves - demand.leaves
    require_no_update_between(case)
    yield Candidate(
        found,
        "stop the first backward at the parameters that its step uses",
        Standing.READING,
        f"{SAME_UPDATES} The first loss no longer reaches the part that the second needs.",
        "if the first loss should train only what its own step updates",
        never_stepped(case, dropped),
        only_drops_unread_gradients=True,
    )
