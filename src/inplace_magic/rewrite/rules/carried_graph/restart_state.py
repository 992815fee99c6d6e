"""State that is set up once before the loop may be meant to start afresh in each iteration."""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Iterator

import torch

from inplace_magic.analysis.frames import Frame
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import without_retain_graph
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import Holder, OldGraph, in_use, old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.attributes import (
    lines_for_all,
    settings_of_holder,
)
from inplace_magic.rewrite.rules.carried_graph.stores import stores_of
from inplace_magic.source.document import Document, Loop
from inplace_magic.source.expressions import start, walk
from inplace_magic.source.names import (
    free_names,
    is_load,
    loads,
    names_bound,
    names_read,
    paths_stored,
)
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
    document, frame, state = site.document, case.frame(site), _state(old, loop)
    earlier = _statements_back_from(loop, document)
    starts = {name: _starting_assignment(name, earlier) for name in state}
    moved = sorted(set(filter(None, starts.values())), key=start)
    for assignment in moved:
        _require_repeatable(case, assignment, list(state), loop, frame)
    others = [holder for name, holder in state.items() if not starts[name]]
    lines = lines_for_all(case, others, functools.partial(_restarting_lines, case, loop))
    indent = edits.indentation(document, loop.body[0])
    text = "".join(edits.reindent(document, [assignment], indent) for assignment in moved)
    text += "".join(indent + line + document.newline for line in lines)
    insertion = edits.insert_lines_before(document, loop.body[0], text)
    yield Candidate(
        (
            insertion,
            *edits.delete(document, _needed_only_in(loop, moved, earlier)),
            *without_retain_graph(case),
        ),
        f"start {listed_code(state)} afresh in each iteration",
        Standing.CHOICE,
        "Nothing carries over from one iteration to the next.",
        "if the iterations are independent of each other",
    )


def _state(old: OldGraph, loop: Loop) -> dict[str, Holder]:
    holders = (holder for entry in old.entries for holder in old.holders(entry, old.level.site))
    state = {ast.unparse(holder.whole): holder for holder in in_use(holders, loop, inclusive=True)}
    if not state:
        raise Declined("no variable was found that carries state into this loop", at=loop)
    return dict(sorted(state.items()))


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


def _needed_only_in(loop: Loop, moved: list[ast.Assign], earlier: list[ast.stmt]) -> list[ast.stmt]:
    """Return the assignments whose value nothing reads on the way to the loop's body."""
    header = loop.test if isinstance(loop, ast.While) else loop.iter
    unneeded: list[ast.stmt] = []
    for assignment in moved:
        between = (each for each in earlier[: earlier.index(assignment)] if each not in moved)
        read = (ast.unparse(node) for node in walk(header, *between) if is_load(node))
        if paths_stored(assignment).isdisjoint(read):
            unneeded.append(assignment)
    return unneeded


def _starting_assignment(name: str, earlier: list[ast.stmt]) -> ast.Assign | None:
    assigning = (each for each in earlier if not isinstance(each, ast.FunctionDef | ast.ClassDef))
    last = next((statement for statement in assigning if name in paths_stored(statement)), None)
    if last is None or isinstance(last, ast.Assign):
        return last
    raise Declined(f"`{name}` is set here, but this line is not a plain assignment", at=last)


def _restarting_lines(case: Case, loop: Loop, text: str, holder: Holder) -> list[str]:
    """Return a line for state that gets its first value in its class, or in another cell."""
    if isinstance(holder.whole, ast.Attribute):
        return [_as_its_class_starts_it(case, text, holder)]
    for cell in case.diagnosis.documents() if holder.frame.is_top_level else ():
        is_other_cell = cell.is_cell and cell != holder.frame.document
        if is_other_cell and (first := _starting_assignment(text, cell.tree.body[::-1])):
            _require_same_start(first, [text], loop)
            return edits.reindent(cell, [first], "").splitlines()
    raise Declined(f"no line above the loop was found that gives `{text}` its first value")


def _as_its_class_starts_it(case: Case, text: str, holder: Holder) -> str:
    """Call a method such as `reset()`, or else repeat what `__init__` assigns."""
    owner, settings = text.rpartition(".")[0], settings_of_holder(holder)
    if resetting := next((each for each in settings if each.is_in_reset_method), None):
        return f"{owner}.{resetting.method_name}()"
    for setting in (each for each in settings if each.method_name == "__init__"):
        value = copy.deepcopy(setting.statement.value)
        sees_its_names = setting.method.namespace == holder.frame.namespace
        if setting.needs_only_its_object and (
            sees_its_names or names_read(value) <= {setting.this}
        ):
            for node in loads(value):
                node.id = owner if node.id == setting.this else node.id
            return f"{text} = {ast.unparse(value)}"
        made_by = getattr(setting.statement.value, "func", None)
        if made_by and case.program.frame_of(setting.method).refers_to(made_by, torch.zeros):
            return f"{text} = {case.torch(holder.frame)[0]}.zeros_like({text})"
    raise Declined(f"no line was found that could give `{text}` its first value again")


def _require_repeatable(
    case: Case, assignment: ast.Assign, state: list[str], loop: Loop, frame: Frame
) -> None:
    _require_same_start(assignment, state, loop)
    made = (d.born for n in ast.walk(assignment) for d in case.program.evidence.details_at(n))
    if not case.program.trained.isdisjoint(set().union(*made)):
        raise Declined("this line makes a parameter, which would never learn", at=assignment)
    if case.effects([assignment], frame).is_unknown:
        raise Declined("this line may do more than give a starting value", at=assignment)


def _require_same_start(assignment: ast.Assign, state: list[str], loop: Loop) -> None:
    if others := sorted(names_bound(*assignment.targets).difference(state)):
        raise Declined(f"this line would start {listed_code(others)} afresh too", at=assignment)
    if changing := sorted(free_names(assignment) & names_bound(loop)):
        raise Declined(
            f"this line uses {listed_code(changing)}, which the loop also sets", at=assignment
        )
