"""A loop whose passes share one graph can be treated as a single batch."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator

from inplace_magic.analysis.effects import Effects
from inplace_magic.analysis.frames import Frame
from inplace_magic.diagnose.places import loop_between
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.reorder.moving import NOT_PLAIN, require_known, require_no_backward
from inplace_magic.source.document import Document, Loop
from inplace_magic.source.names import names_bound, names_read
from inplace_magic.words import listed_code


@rule("run one backward after the loop")
def one_backward(case: Case) -> Iterator[Candidate]:
    """Sum the losses of a loop, and run one backward and one step after it.

    Before:
        total = 0
        for row in x:
            total = total + model(row).sum()
            opt.zero_grad()
            total.backward()
            opt.step()

    After:
        total = 0
        for row in x:
            total = total + model(row).sum()
        opt.zero_grad()
        total.backward()
        opt.step()
    """
    site = case.backward.visit.site
    frame, document, backward = case.frame(site), site.document, statement_of(site)
    loop, is_running_sum = _loop(case)
    if loop is None:
        raise Declined("no loop was seen to repeat this line", at=site)
    loss = edits.as_atom(document, _loss_of(backward, loop))
    clearing, stepping = _training_statements(case, frame, loop, backward)

    if is_running_sum:
        total, leaving = loss, [*clearing, *stepping, backward]
        if len(leaving) == len(loop.body):
            raise Declined("nothing would be left in this loop", at=loop)
        found = edits.delete(document, leaving)
    else:
        total = case.program.unused_name("total_loss", frame)
        found = edits.delete(document, [*clearing, *stepping])
        found.append(edits.insert_before(document, loop, f"{total} = 0"))
        found.append(edits.replace(document, backward, f"{total} = {total} + {loss}"))

    text = _lines_after(document, loop, clearing, f"{total}.backward()", stepping)
    end = edits.line_range(document, loop)[1]
    keeps_last_line = loop.body[-1] is backward and not is_running_sum
    if keeps_last_line and not document.text[:end].endswith(("\n", "\r")):
        text = document.newline + text
    found.append(edits.insert(document, end, text))
    yield Candidate(
        found,
        "sum the losses, and run one backward after the loop",
        Standing.CHOICE,
        "This changes the computation: there is one update for the whole loop.",
        "if the whole loop is one batch",
        is_last_resort=not is_running_sum,
    )


def _loop(case: Case) -> tuple[Loop | None, bool]:
    """Return the loop whose updates come too early, and whether its loss is a running sum."""
    with contextlib.suppress(Declined):
        old = old_graph(case)
        return old.loop, old.is_made_in_loop and old.is_only_summed
    # Each pass has a loss of its own, but all were computed before the first step.
    overwrite, failing = case.overwrite, case.backward.visit
    between = loop_between(overwrite.writes[0].visit, failing) if overwrite.writes else None
    if between is None:
        raise Declined("no step was seen in an earlier iteration than this line", at=failing.site)
    loop = between[0]
    if any(statement_in([loop], save.visit) for save in overwrite.saves):
        raise Declined("this loop also runs the forward pass that a step then spoils", at=loop)
    return loop, False


def _loss_of(backward: ast.stmt, loop: Loop) -> ast.expr:
    if backward not in loop.body:
        raise Declined(
            "this line is in a nested block or function, not in the loop itself", backward
        )
    match backward:
        case ast.Expr(ast.Call(ast.Attribute(loss, "backward"), [])):
            return loss
    raise Declined(NOT_PLAIN, at=backward)


def _training_statements(
    case: Case, frame: Frame, loop: Loop, backward: ast.stmt
) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """Return the statements that have to leave the loop: to precede backward, and to follow it."""
    clearing, stepping = [], []
    for statement in loop.body:
        effects = case.effects([statement], frame)
        if not (effects.touches("gradient") or effects.is_unknown):
            continue
        if effects.clears and not effects.steps:
            clearing.append(statement)
        elif statement is not backward:
            _require_single_step(statement, effects)
            stepping.append(statement)
    for statement in (*clearing, *stepping):
        if names := names_read(statement) & names_bound(loop):
            reason = (
                f"this line would have to leave the loop, but uses {listed_code(sorted(names))}"
            )
            raise Declined(reason, at=statement)
    return clearing, stepping


def _require_single_step(statement: ast.stmt, effects: Effects) -> None:
    require_known(statement, effects)
    require_no_backward(statement, effects)
    if hasattr(statement, "body"):
        reason = "this block may use gradients, and only single lines can be moved out of the loop"
        raise Declined(reason, at=statement)


def _lines_after(
    document: Document,
    loop: Loop,
    clearing: list[ast.stmt],
    backward: str,
    stepping: list[ast.stmt],
) -> str:
    indent = edits.indentation(document, loop)
    lines = [edits.reindent(document, [each], indent) for each in clearing]
    lines.append(indent + backward + document.newline)
    lines += [edits.reindent(document, [each], indent) for each in stepping]
    return "".join(lines)
