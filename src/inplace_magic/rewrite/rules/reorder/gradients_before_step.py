"""Computes the later gradients before the step, and adds them where the backward stood.

Nothing else moves, so it also serves across a `continue` or a helper that clears everything.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.effects import Effects, commute
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import (
    SAME_UPDATES,
    as_list,
    demand_of,
    keeping_freed_graphs,
    never_stepped,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.updates import Interruption
from inplace_magic.source import expressions


@rule("compute the later gradients before the step")
def gradients_before_step(case: Case) -> Iterator[Candidate]:
    interruption, backward = Interruption(case), case.backward
    order, site = interruption.order, backward.visit.site
    demand = demand_of(case, backward)
    if (
        not (order.earlier and interruption.has_own_gradients)
        or demand.leaves & interruption.updated
    ):
        raise Declined
    match statement_of(site):
        case ast.Expr(ast.Call(ast.Attribute(loss, "backward"), [], [])) if (
            demand.frame.body is order.frame.body
        ):
            pass
        case _:
            raise Declined
    between = order.block[order.first : order.last + 1]
    crossed = case.effects(between[:-1], order.frame)
    own = case.effects([loss], order.frame)
    is_stable = not expressions.names_read(loss) & expressions.names_bound(*between)
    stays = commute(own, Effects(crossed.reads, crossed.writes)) and not (
        own.draws or crossed.is_unknown
    )
    if not (is_stable and stays and demand.leaves <= backward.leaves) or demand.optimizer:
        raise Declined

    document, frame = site.document, order.frame
    name, imports = case.torch(frame)
    inputs, gradients = (case.program.unused_name(wish, frame) for wish in ("trained", "gradients"))
    keeping = ", retain_graph=True" * crossed.runs_backward
    adding = f"{name}.autograd.backward({inputs}, {gradients})"
    lines = (
        f"{inputs} = {as_list(demand)}",
        f"{gradients} = {name}.autograd.grad({document.brief(loss)}, {inputs}{keeping})",
    )
    yield Candidate(
        (
            *keeping_freed_graphs(case),
            edits.insert_before(document, between[0], *imports, *lines),
            edits.replace(document, statement_of(site), adding),
        ),
        "compute the second loss's gradients before the step, and add them after it",
        Standing.READING,
        f"{SAME_UPDATES} Both losses see the weights from before the step.",
        "if both losses should see the weights from before the step",
        never_stepped(case, backward.leaves - demand.leaves),
        only_drops_unread_gradients=True,
        added_passes=(adding,),
    )
