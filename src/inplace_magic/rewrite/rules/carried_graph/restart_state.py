"""State that is set up once before the loop may be meant to start afresh in each iteration."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.frames import Frame
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import without_retain_graph
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import OldGraph, in_use, old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.stores import stores_of
from inplace_magic.source.document import Document, Loop
from inplace_magic.source.expressions import start
from inplace_magic.source.names import names_bound, names_read
from inplace_magic.words import listed_code


@rule("start the state afresh in each iteration")
def restart_state(case: Case) -> Iterator[Candidate]:
    """Move into the loop the assignments that give the state its starting value.

    Before:
        h = torch.zeros(4, 2)
        for i in range(3):
            h = rnn(x, h)
            h.sum().backward()
            rnn_opt.step()

    After:
        for i in range(3):
            h = torch.zeros(4, 2)
            h = rnn(x, h)
            h.sum().backward()
            rnn_opt.step()
    """
    old = old_graph(case)
    loop, site = old.loop, old.level.site
    if loop is None:
        raise Declined("no `for` or `while` block of yours was seen to repeat the backward")
    if stores := stores_of(old):
        addition, _ = stores[0].additions[0]
        raise Declined("the earlier results are in a list that this line adds to", at=addition)
    document, names = site.document, _names_of_state(old, loop)
    earlier = _statements_back_from(loop, document)
    moved = sorted({_starting_assignment(name, earlier) for name in names}, key=start)
    for assignment in moved:
        _require_repeatable(case, assignment, names, loop, case.frame(site))
    indent = edits.indentation(document, loop.body[0])
    text = "".join(edits.reindent(document, [assignment], indent) for assignment in moved)
    insertion = edits.insert_lines_before(document, loop.body[0], text)
    yield Candidate(
        (insertion, *edits.delete(document, moved), *without_retain_graph(case)),
        f"start {listed_code(names)} afresh in each iteration",
        Standing.CHOICE,
        "This changes the computation: nothing carries over.",
        "if the iterations are independent of each other",
    )


def _names_of_state(old: OldGraph, loop: Loop) -> list[str]:
    holders = (holder for entry in old.entries for holder in old.holders(entry, old.level.site))
    names = {ast.unparse(holder.whole) for holder in in_use(holders, loop, inclusive=True)}
    if not names:
        raise Declined("no variable was found that carries state into this loop", at=loop)
    return sorted(names)


def _statements_back_from(loop: Loop, document: Document) -> list[ast.stmt]:
    """Return the statements that lead up to `loop`, nearest first."""
    enclosing = [loop, *(node for node in document.ancestors(loop) if isinstance(node, ast.stmt))]
    return [
        statement
        for outer in enclosing
        if not isinstance(outer, ast.FunctionDef | ast.ClassDef)
        for statement in reversed(document.block_of(outer))
        if start(statement) < start(outer)
    ]


def _starting_assignment(name: str, earlier: list[ast.stmt]) -> ast.Assign:
    if not name.isidentifier():
        raise Declined(f"`{name}` belongs to an object, and is not a plain variable")
    last = next((statement for statement in earlier if name in names_bound(statement)), None)
    if last is None:
        raise Declined(f"no line above the loop was found that gives `{name}` its first value")
    if not isinstance(last, ast.Assign):
        raise Declined(f"`{name}` is set here, but this line is not a plain assignment", at=last)
    return last


def _require_repeatable(
    case: Case, assignment: ast.Assign, state: list[str], loop: Loop, frame: Frame
) -> None:
    if others := sorted(names_bound(assignment).difference(state)):
        raise Declined(f"this line would start {listed_code(others)} afresh too", at=assignment)
    if changing := sorted(names_read(assignment) & names_bound(loop)):
        raise Declined(
            f"this line uses {listed_code(changing)}, which the loop also sets", at=assignment
        )
    if case.effects([assignment], frame).is_unknown:
        raise Declined("this line may do more than give a starting value", at=assignment)
