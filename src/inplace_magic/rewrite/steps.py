"""Fixes for an update that comes between a forward pass and its backward."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.faults import Fault
from inplace_magic.events import Backward, BackwardFailure, Scope, Site, Trace
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import (
    backward_call,
    calls_of,
    depending_on,
    details_during,
    name_parameters,
    order_of,
    own_block,
    parameters_of,
    statement_in,
)
from inplace_magic.rewrite.edits import Candidate, Edit
from inplace_magic.source import expressions

_SAME_UPDATES = "Each update uses the same gradients as written."


def is_update(fault: Fault) -> bool:
    """Whether the writes are an optimizer's step, or a hand-written one."""
    return bool(fault.writes) and all(
        (write.library and write.library.is_optimizer)
        or (write.memory in fault.failure.written and _uses_gradient(write.visit.site))
        for write in fault.writes
    )


def _uses_gradient(site: Site) -> bool:
    scope = site.loops[-1] if site.loops and site.function else site.statement
    return scope is not None and expressions.mentions_gradient(scope)


def restrict(failure: BackwardFailure) -> Iterator[Candidate]:
    """Ask only for the gradients that the next step uses, when those avoid the damaged part."""
    if failure.backward is None:
        return
    site, scope = failure.backward.visit.site, failure.scope
    call = backward_call(site)
    steps = _steps_after(site, scope)
    wanted = frozenset().union(*steps.values())
    if len(steps) != 1 or wanted & failure.leaves_below_fault:
        return
    block, index = own_block(site)
    zeroed = [parameters_of(c, scope) for c in calls_of(block[:index], "zero_grad")]
    if not wanted & failure.backward.leaves or not any(z and wanted <= z for z in zeroed):
        return  # gradients that pile up over several passes may be meant to
    inputs = _inputs(next(iter(steps)), wanted, failure.backward, scope)
    yield Candidate(
        (edits.add_argument(site.document, call, f"inputs={inputs}"),),
        "ask backward only for the gradients that the next step uses",
        f"{_SAME_UPDATES} Other parameters no longer collect gradients from this loss.",
        drops_gradients=True,
    )


def _steps_after(site: Site, scope: Scope) -> dict[ast.Call, frozenset[int]]:
    block, index = own_block(site)
    steps = {}
    for statement in block[index + 1 :]:
        if any(calls_of([statement], "backward")):
            break
        for call in calls_of([statement], "step"):
            if parameters := parameters_of(call, scope):
                steps[call] = parameters
    return steps


def _inputs(step: ast.Call, wanted: frozenset[int], backward: Backward, scope: Scope) -> str:
    site = backward.visit.site
    optimizer = next(n for n in expressions.operands(step) if n in scope.nearby_parameters)
    varies = expressions.names_read(optimizer) & expressions.names_bound(*site.loops)
    is_fixed = not varies and (not site.function or ast.unparse(optimizer).startswith("self."))
    if is_fixed and wanted <= backward.leaves and (named := name_parameters(wanted, scope, site)):
        return named
    trained = "" if wanted <= backward.leaves else " if p.requires_grad"
    return (
        f'[p for g in {site.document.brief(optimizer)}.param_groups for p in g["params"]{trained}]'
    )


def delay(fault: Fault, trace: Trace) -> Iterator[Candidate]:
    failure, order = fault.failure, order_of(fault)
    backward, scope, block = failure.backward, failure.scope, order.block
    assert backward is not None
    moved = block[order.first : order.last + 1]
    earlier = [b for b in trace.backwards if b.time < fault.writes[0].time]
    if any(statement_in(moved, b.visit) for b in earlier) or len(moved) > len(fault.writes):
        return
    stepped = _written_during(trace, moved) | fault.memories
    for statement in block[order.last + 1 : order.backward]:
        zeroing = next(calls_of([statement], "zero_grad"), None)
        zeroed = parameters_of(zeroing, scope) if zeroing else None
        if zeroed and zeroed & stepped and statement is block[order.first + len(moved)]:
            moved.append(statement)  # `step(); zero_grad()` belong together
        elif _depends_on_step(statement, stepped, scope, trace):
            return

    site, document = backward.visit.site, order.document
    found: list[Edit] = []
    steps = _steps_after(site, scope)
    saved_at = min((save.time for save in fault.saves), default=0)
    has_own_gradients = any(b.time > saved_at and b.leaves & stepped for b in earlier)
    if any(parameters & stepped for parameters in steps.values()):
        return  # a second step on the same parameters needs the first to have happened
    if has_own_gradients and backward.leaves & stepped:
        others = backward.leaves - stepped
        inputs: str | None
        match list(steps.items()):
            case [(step, wanted)] if wanted >= others:
                inputs = _inputs(step, wanted, backward, scope)
            case _:
                inputs = name_parameters(others, scope, site)
        if inputs is None or site.statement is not block[order.backward]:
            return
        found.append(edits.add_argument(site.document, backward_call(site), f"inputs={inputs}"))
    for freeing in {used_by.visit.site for _, used_by in failure.freed}:
        found.append(
            edits.add_argument(freeing.document, backward_call(freeing), "retain_graph=True")
        )
    found += edits.move_after(document, moved, block[order.backward])
    if has_own_gradients:
        effect = f"{_SAME_UPDATES} Both losses see the weights from before the step."
        summary = (
            "take the step after both backward passes, and keep each loss to its own parameters"
        )
        yield Candidate(tuple(found), summary, effect, drops_gradients=True)
    else:
        effect = "This changes the computation: the step now uses the gradient of this loss."
        yield Candidate(tuple(found), "take the step after backward", effect, keeps_values=False)


def _written_during(trace: Trace, statements: list[ast.stmt]) -> set[int]:
    written = {w.memory for detail in details_during(statements, trace) for w in detail.writes}
    return written & trace.stepped


def _depends_on_step(statement: ast.stmt, stepped: set[int], scope: Scope, trace: Trace) -> bool:
    reads_gradient = expressions.mentions_attribute(statement, "grad")
    if reads_gradient or any(calls_of([statement], "step", "backward")):
        return True
    for call in calls_of([statement], "zero_grad"):
        parameters = parameters_of(call, scope)
        if parameters is None or parameters & stepped:
            return True
    return any(detail.read & stepped for detail in details_during([statement], trace))


def recompute(fault: Fault, *, is_other_choice: bool) -> Iterator[Candidate]:
    """Run the spoiled part of the forward pass after the step."""
    order = order_of(fault)
    before, document = order.block[: order.first], order.document
    spoiled = {statement_in(before, save.visit) for save in fault.saves}
    if None in spoiled or not spoiled:
        return
    needed = expressions.names_read(*order.block[order.last + 1 : order.backward + 1])
    again: list[ast.stmt] = []
    for statement in reversed(depending_on(spoiled, before)):
        if expressions.names_bound(statement) & needed:
            needed |= expressions.names_read(statement)
            again.insert(0, statement)
    if not spoiled <= set(again) or not all(_can_repeat(s, before, again) for s in again):
        return

    found = [
        edits.insert_lines_after(
            document, order.block[order.last], "".join(edits.lines_of(document, s) for s in again)
        )
    ]
    staying = [statement for statement in order.block[: order.last + 1] if statement not in again]
    for statement in reversed(again):
        if expressions.names_bound(statement) & expressions.names_read(*staying):
            staying.append(statement)
        else:
            found.append(edits.delete(document, statement))
    yield Candidate(
        tuple(found),
        "compute the second loss after the step",
        "This changes the computation: the second loss sees the updated weights.",
        keeps_values=False,
        is_other_choice=is_other_choice,
    )


def _can_repeat(statement: ast.stmt, before: list[ast.stmt], again: list[ast.stmt]) -> bool:
    """A plain assignment whose inputs still hold what they held the first time."""
    if not isinstance(statement, ast.Assign):
        return False
    position = before.index(statement)
    remade = expressions.names_bound(*again[: again.index(statement)])
    rebound = expressions.names_bound(*before[position:])
    return not (expressions.names_read(statement) - remade) & rebound
