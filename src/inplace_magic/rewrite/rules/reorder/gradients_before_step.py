"""A later loss's gradients can be computed early, and handed over where its backward stood.

No line of the user's moves, so this also works across a `continue`, or across a helper that
clears every gradient.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.effects import Effects, commute
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import (
    SAME_UPDATES,
    Demand,
    code_for_inputs,
    demand_of,
    in_words,
    keeping_freed_graphs,
    never_stepped,
)
from inplace_magic.rewrite.blocks import Order
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.reorder.moving import (
    NOT_PLAIN,
    require_known,
    require_not_assigned,
    require_other_weights,
    step_between_backwards,
)
from inplace_magic.source.names import names_read


@rule("compute the later gradients before the step")
def gradients_before_step(case: Case) -> Iterator[Candidate]:
    """Compute the second loss's gradients before the step, and add them to `.grad` after it.

    Before:
        dis_loss, gen_loss = dis(x).sum(), dis(gen(x)).sum()
        dis_loss.backward()
        dis_opt.step()
        gen_loss.backward()
        gen_opt.step()

    After:
        dis_loss, gen_loss = dis(x).sum(), dis(gen(x)).sum()
        dis_loss.backward()
        trained = list(gen.parameters())
        gradients = torch.autograd.grad(gen_loss, trained)
        dis_opt.step()
        torch.autograd.backward(trained, gradients)
        gen_opt.step()
    """
    interruption, backward = step_between_backwards(case), case.backward
    order, site = interruption.order, backward.visit.site
    frame, document, statement = order.frame, site.document, statement_of(site)
    demand = demand_of(case, backward)
    require_other_weights(interruption, demand.leaves)
    loss = _loss_of(statement)
    if demand.frame.body is not frame.body:
        raise Declined("this line is not in the same function as the step", at=site)
    _require_same_before_step(case, order, loss)
    _require_fixed_inputs(case, demand)

    torch, imports = case.torch(frame)
    inputs, gradients = (case.program.unused_name(wish, frame) for wish in ("trained", "gradients"))
    is_needed_again = case.effects(order.between, frame).runs_backward
    keeping = ", retain_graph=True" if is_needed_again else ""
    computing = (
        f"{inputs} = {code_for_inputs(demand)}",
        f"{gradients} = {torch}.autograd.grad({document.brief(loss)}, {inputs}{keeping})",
    )
    adding = f"{torch}.autograd.backward({inputs}, {gradients})"
    yield Candidate(
        (
            *keeping_freed_graphs(case),
            edits.insert_before(document, order.earlier[0], *imports, *computing),
            edits.replace(document, statement, adding),
        ),
        "compute the second loss's gradients before the step, and add them after it",
        Standing.READING,
        f"{SAME_UPDATES} Both losses see the weights from before the step.",
        "if both losses should see the weights from before the step",
        never_stepped(case, backward.leaves - demand.leaves),
        only_drops_unread_gradients=True,
        added_passes=computing[1:],
        handing_over=(adding,),
    )


def _loss_of(statement: ast.stmt) -> ast.expr:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(loss, "backward"), [], [])):
            return loss
    raise Declined(NOT_PLAIN, at=statement)


def _require_same_before_step(case: Case, order: Order, loss: ast.expr) -> None:
    """Decline unless `loss` gives the same value above the step as where it stands."""
    require_not_assigned(names_read(loss), [*order.between, order.last])
    computing = case.effects([loss], order.frame)
    require_known(loss, computing)
    if computing.draws:
        raise Declined("this line may draw random numbers, whose order would change", at=loss)
    for statement in order.between:
        crossed = case.effects([statement], order.frame)
        require_known(statement, crossed)
        # A jump does no harm here: it only leaves the early gradients unused.
        if not commute(computing, Effects(crossed.reads, crossed.writes)):
            code = order.frame.document.brief(loss)
            raise Declined(f"`{code}` may depend on this line", at=statement)


def _require_fixed_inputs(case: Case, demand: Demand) -> None:
    """Decline unless the loss always reaches all the inputs, as `autograd.grad` requires."""
    if unreached := demand.leaves - case.backward.leaves:
        reason = f"this loss did not reach {in_words(case, unreached)}, which a step may update too"
        raise Declined(reason, at=demand.call)
    if demand.optimizer:
        code = demand.frame.document.brief(demand.optimizer)
        raise Declined(f"`{code}` may be a different optimizer each time", at=demand.optimizer)
