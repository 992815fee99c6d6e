"""Two losses that train different weights can both run backward before either step is taken."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.rewrite.backward_calls import (
    SAME_UPDATES,
    demand_of,
    keeping_freed_graphs,
    never_stepped,
    passing_inputs,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.reorder.moving import (
    effects_until_backward,
    move_below_backward,
    require_other_weights,
    step_between_backwards,
)


@rule("move the step below the last backward")
def steps_last(case: Case) -> Iterator[Candidate]:
    """Move a step below the later backward that still needs the old weights.

    Before:
        dis_loss, gen_loss = dis(x).sum(), dis(gen(x)).sum()
        dis_loss.backward()
        dis_opt.step()
        gen_loss.backward()
        gen_opt.step()

    After:
        dis_loss, gen_loss = dis(x).sum(), dis(gen(x)).sum()
        dis_loss.backward()
        gen_loss.backward(inputs=list(gen.parameters()))
        dis_opt.step()
        gen_opt.step()
    """
    interruption, backward = step_between_backwards(case), case.backward
    order, site = interruption.order, backward.visit.site
    if site.node is None:
        raise Declined("the backward call on this line could not be found", at=site)
    found = keeping_freed_graphs(case)
    needs_inputs = backward.accumulates and not backward.restricted
    reached = frozenset[int]()
    if backward.accumulates:
        demand = demand_of(case, backward)
        reached = demand.leaves if needs_inputs else backward.leaves
        require_other_weights(interruption, reached)
        if needs_inputs:
            found.append(passing_inputs(demand))
    effects = effects_until_backward(case, order, site.node, reached)
    found += move_below_backward(order, effects, "the step")

    summary = "take the step after both backward passes"
    if not needs_inputs:
        yield Candidate(found, summary, Standing.SAME_VALUES)
        return
    yield Candidate(
        found,
        f"{summary}, and keep each loss to its own parameters",
        Standing.READING,
        f"{SAME_UPDATES} Both losses see the weights from before the step.",
        "if both losses should see the weights from before the step",
        never_stepped(case, backward.leaves - reached),
        only_drops_unread_gradients=True,
    )
