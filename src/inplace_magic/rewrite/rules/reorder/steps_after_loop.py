"""A loop over several optimizers and their losses can leave its steps to a second loop."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from torch.optim import Optimizer

from inplace_magic.analysis import values
from inplace_magic.analysis.frames import Frame
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import (
    SAME_UPDATES,
    Demand,
    code_for_inputs,
    passing_inputs,
)
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.source import expressions
from inplace_magic.source.names import names_bound, names_read

_NO_TURNS = "this line is not in a loop that clears and steps one optimizer after another"


@rule("take the steps after the loop over the optimizers")
def steps_after_loop(case: Case) -> Iterator[Candidate]:
    """Run every backward first, each for its own optimizer, and then take the steps.

    Before:
        losses = dis(x).sum() + dis(gen(x)).sum(), dis(gen(x)).mean()
        for optimizer, loss in zip((dis_opt, gen_opt), losses):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    After:
        losses = dis(x).sum() + dis(gen(x)).sum(), dis(gen(x)).mean()
        for optimizer, loss in zip((dis_opt, gen_opt), losses):
            optimizer.zero_grad()
            loss.backward(inputs=[p for g in optimizer.param_groups for p in g["params"]])
        for optimizer, loss in zip((dis_opt, gen_opt), losses):
            optimizer.step()
    """
    site = case.backward.visit.site
    frame, document, backward = case.frame(site), site.document, statement_of(site)
    loop, call = document.parent(backward), site.node
    if not isinstance(loop, ast.For) or not isinstance(call, ast.Call) or loop.orelse:
        raise Declined(_NO_TURNS, at=site)
    optimizer, stepping = _turn(loop, backward)
    leaves = _own_leaves(case, frame, optimizer)
    _require_splittable(case, frame, loop, stepping)

    demand = Demand(call, frame, leaves, case.program.freezes, optimizer)
    arguments = passing_inputs(demand)
    if case.failure.raised == "freed":
        inputs = code_for_inputs(demand)
        arguments = edits.add_arguments(document, call, retain_graph="True", inputs=inputs)
    header = f"for {document.segment(loop.target)} in {document.segment(loop.iter)}:"
    line = edits.indentation(document, loop) + header + document.newline
    yield Candidate(
        (arguments, edits.insert_lines_before(document, stepping, line)),
        "take the steps after all the backward passes, and keep each loss to its own parameters",
        Standing.READING,
        f"{SAME_UPDATES} All losses see the weights from before the steps.",
        "if all losses should see the weights from before the steps",
        only_drops_unread_gradients=True,
    )


def _turn(loop: ast.For, backward: ast.stmt) -> tuple[ast.expr, ast.stmt]:
    """Return the optimizer whose turn it is, and the loop's last line, which steps it."""
    match loop.body[-1]:
        case ast.Expr(ast.Call(ast.Attribute(optimizer, "step"), [], [])) as stepping:
            key = optimizer.slice if isinstance(optimizer, ast.Subscript) else optimizer
            is_in_turn = expressions.root_name(key) in names_bound(loop.target)
            above = map(ast.unparse, loop.body[: loop.body.index(backward)])
            is_cleared = any(
                each.startswith(f"{ast.unparse(optimizer)}.zero_grad(") for each in above
            )
            if is_in_turn and is_cleared and stepping.lineno > (loop.body[-2].end_lineno or 0):
                return optimizer, stepping
    raise Declined(_NO_TURNS, at=backward)


def _own_leaves(case: Case, frame: Frame, optimizer: ast.expr) -> frozenset[int]:
    """Return the present optimizer's parameters, if the loop's optimizers share out all of them."""
    options = [each for each in frame.resolve(optimizer) if values.is_a(each, Optimizer)]
    held, present = list(map(values.parameters, options)), frame.current(optimizer)
    if len(options) < 2 or present not in options:
        raise Declined(_NO_TURNS, at=optimizer)
    if any(first & second for first, second in itertools.combinations(held, 2)):
        raise Declined("two of the optimizers in this loop share parameters", at=optimizer)
    if (case.backward.leaves & case.program.trained).difference(*held):
        raise Declined("these losses also reach parameters that are updated elsewhere", optimizer)
    return values.parameters(present)


def _require_splittable(case: Case, frame: Frame, loop: ast.For, stepping: ast.stmt) -> None:
    for statement in loop.body[:-1]:
        effects = case.effects([statement], frame)
        if effects.may_leave or effects.forwards:
            reason = "this line may need the step before it, or skip its own"
            raise Declined(reason, at=statement)
    source = case.effects([loop.iter], frame)
    parts = (part for part in ast.walk(loop.iter) if isinstance(part, ast.Name))
    is_used_up = any(values.is_a(each, Iterator) for part in parts for each in frame.resolve(part))
    is_changed = names_read(loop.iter, stepping) & names_bound(*loop.body)
    if is_used_up or is_changed or source.forwards or source.draws:
        raise Declined("this loop may not give the same items a second time", at=loop)
