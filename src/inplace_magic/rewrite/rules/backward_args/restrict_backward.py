"""A backward need not enter the spoiled part of its graph if no step reads what lies behind it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from inplace_magic.model.objects import nodes_below
from inplace_magic.rewrite.backward_calls import (
    GRADIENTS_UNUSED,
    SAME_UPDATES,
    demand_at,
    demand_of,
    in_words,
    never_stepped,
    passing_inputs,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import spoiled_leaves
from inplace_magic.rewrite.retaining import without_needless_retaining
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.backward_args.shared_graph import later_backwards, leading_to


@rule("pass `inputs=` to the failing backward")
def restrict_backward(case: Case) -> Iterator[Candidate]:
    """Ask the failing backward only for the gradients that a step uses.

    Before:
        features = gen(x)
        features.sum().backward(retain_graph=True)
        gen_opt.step()
        dis(features).sum().backward()
        dis_opt.step()

    After:
        features = gen(x)
        features.sum().backward(retain_graph=True)
        gen_opt.step()
        dis(features).sum().backward(inputs=list(dis.parameters()))
        dis_opt.step()
    """
    backward, spoiled = case.backward, spoiled_leaves(case)
    demand = demand_of(case, backward)
    if needed := demand.leaves & spoiled:
        reason = (
            f"the gradient that this line gives {in_words(case, needed)} may be used later, "
            "and computing it is what fails"
        )
        raise Declined(reason, at=demand.call)
    if not demand.leaves & backward.leaves:
        raise Declined(GRADIENTS_UNUSED, at=demand.call)
    found = [passing_inputs(demand)]
    for call in later_backwards(case):  # These would fail next.
        with contextlib.suppress(Declined):
            later = demand_at(case, call, demand.frame, case.program.leaves)
            if not later.leaves & spoiled:
                found.append(passing_inputs(later))
    graph = nodes_below(case.surroundings.roots)
    running = leading_to({node for node in graph if node.leaf in demand.leaves}, graph)
    yield Candidate(
        (*found, *without_needless_retaining(case, running)),
        "ask backward only for the gradients that a step uses",
        Standing.READING,
        f"{SAME_UPDATES} Other parameters no longer collect gradients from this loss.",
        "if this loss should train only what its own step updates",
        never_stepped(case, backward.leaves - demand.leaves),
        only_drops_unread_gradients=True,
    )
