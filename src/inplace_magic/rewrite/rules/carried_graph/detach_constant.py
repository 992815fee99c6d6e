"""A result that is computed once from tensors whose gradient nothing reads is a constant."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.diagnose.places import listed_code
from inplace_magic.rewrite.backward_calls import SAME_UPDATES, demand_of
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.computed_once import detach_once


@rule("detach the result that is computed once, as a constant")
def detach_constant(case: Case) -> Iterator[Candidate]:
    """Detach a result that is computed once from tensors that are not trained.

    Before:
        teacher = nn.Linear(2, 2)
        target = teacher(x)
        for i in range(3):
            F.mse_loss(model(x), target).backward()
            opt.step()

    After:
        teacher = nn.Linear(2, 2)
        target = teacher(x).detach()
        for i in range(3):
            F.mse_loss(model(x), target).backward()
            opt.step()
    """
    old = old_graph(case)
    names = listed_code(old.names) or "it"
    demanded = demand_of(case, case.backward).leaves
    if old.leaves & case.program.trained:
        raise Declined(f"the result comes from {old.learners}, which training may change")
    if read := old.leaves & demanded:
        sources = listed_code(case.named(read), 2)
        raise Declined(f"the result comes from {sources}, whose gradient the code may read")
    if not demanded:
        raise Declined(
            "nothing was seen to use the gradients from this line, so any of them may be wanted",
            at=case.backward.visit.site,
        )
    yield Candidate(
        detach_once(old),
        f"detach {names}, which is computed once",
        Standing.READING,
        f"{SAME_UPDATES} Its inputs are not trained, and get no gradient from it now.",
        f"if {names} is a constant",
        only_drops_unread_gradients=True,
    )
