"""Sums the losses of a loop, and runs one backward and one step after it."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator

from inplace_magic.diagnose.places import loop_between
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import (
    old_graph,
)
from inplace_magic.rewrite.rule import rule
from inplace_magic.source import expressions
from inplace_magic.source.document import Loop


@rule("run one backward after the loop")
def one_backward(case: Case) -> Iterator[Candidate]:
    site = case.backward.visit.site
    (loop, is_running_sum), statement = _loop(case), statement_of(site)
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(loss, "backward"), [])) if (
            loop and statement in loop.body
        ):
            pass
        case _:
            raise Declined
    frame, document = case.frame(site), site.document
    effects = {each: case.effects([each], frame) for each in loop.body}
    training = [each for each, own in effects.items() if own.touches("gradient") or own.is_unknown]
    clearing = [each for each in training if effects[each].clears and not effects[each].steps]
    rest = [each for each in training if each is not statement and each not in clearing]
    if any(
        hasattr(each, "body") or effects[each].runs_backward or effects[each].is_unknown
        for each in rest
    ):
        raise Declined
    if expressions.names_read(*clearing, *rest) & expressions.names_bound(loop):
        raise Declined

    if is_running_sum and len(loop.body) == len(training):
        raise Declined  # the loop would be empty

    indent = edits.indentation(document, loop)
    name = (
        edits.as_atom(document, loss)
        if is_running_sum
        else case.program.unused_name("total_loss", frame)
    )
    after = [edits.reindent(document, [each], indent) for each in clearing]
    after += [f"{indent}{name}.backward(){document.newline}"]
    after += [edits.reindent(document, [each], indent) for each in rest]
    found = edits.delete(document, [*clearing, *rest, *[statement] * is_running_sum])
    if not is_running_sum:
        found.append(edits.insert_before(document, loop, f"{name} = 0"))
        found.append(
            edits.replace(document, statement, f"{name} = {name} + {edits.as_atom(document, loss)}")
        )
    end = edits.line_range(document, loop)[1]
    is_open = (
        not document.text[:end].endswith(("\n", "\r"))
        and loop.body[-1] is statement
        and not is_running_sum
    )
    found.append(edits.insert(document, end, document.newline * is_open + "".join(after)))
    yield Candidate(
        found,
        "sum the losses, and run one backward after the loop",
        Standing.CHOICE,
        "This changes the computation: there is one update for the whole loop.",
        "if the whole loop is one batch",
        is_last_resort=not is_running_sum,
    )


def _loop(case: Case) -> tuple[Loop | None, bool]:
    """The one whose updates come too early, and whether its loss is a running sum already."""
    with contextlib.suppress(Declined):
        old = old_graph(case)
        return old.loop, old.is_made_in_loop and old.is_only_summed
    # Each pass has a loss of its own, but all were computed before the first step.
    overwrite, failing = case.overwrite, case.backward.visit
    between = loop_between(overwrite.writes[0].visit, failing) if overwrite.writes else None
    if between is None or any(statement_in([between[0]], save.visit) for save in overwrite.saves):
        raise Declined
    return between[0], False
