"""A refused write ends the run. This finds the writes after it, which would be refused next."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from inplace_magic.analysis import values
from inplace_magic.analysis.calls import written_by
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.tensor_properties import without_grad
from inplace_magic.model.objects import TensorObject
from inplace_magic.model.timeline import Detail, TensorInfo, Visit
from inplace_magic.rewrite.candidate import Candidate
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.source import expressions
from inplace_magic.source.document import Located
from inplace_magic.source.names import bindings_of, own_nodes, parameters_of


def later_writes(statement: ast.stmt, frame: Frame) -> Iterator[tuple[Located, ast.expr]]:
    """Yield each write that autograd will record further down in the function, with its target."""
    for node in own_nodes(*frame.statements):
        if not isinstance(node, ast.AugAssign | ast.Call | ast.Subscript):
            continue
        own, target = frame.document.statement_of(node), written_by(node, frame)
        is_repeated = isinstance(own, ast.AugAssign) and own.target is node
        if target is None or is_repeated or expressions.start(own) <= expressions.start(statement):
            continue
        if not (without_grad(node, frame) or _bypasses_graph(target)):
            yield node, target


def _bypasses_graph(target: ast.expr) -> bool:
    """Say whether a write goes through `.data`, `.detach()` or the like."""
    steps = (getattr(part, "func", part) for part in expressions.chain(target))
    return any(getattr(step, "attr", "") in ("data", "detach", "grad", "numpy") for step in steps)


def held_by(target: ast.expr, frame: Frame) -> values.Values:
    """Return what `target` may be. The run shows what the one assignment to a variable gave."""
    held = frame.resolve(target)
    name = expressions.root_name(target)
    assignments = sum(not each.is_update for each in bindings_of(frame.body).get(name, []))
    is_assigned_once = assignments + parameters_of(frame.body).count(name) == 1
    was_seen = any(isinstance(value, TensorObject) for value in held)
    return held - {values.COMPUTED} if is_assigned_once and was_seen else held


def with_next_writes(
    case: Case, mend: Callable[[Case], Candidate], is_refused: Callable[[TensorInfo], bool]
) -> Candidate:
    """Mend the refused write, and in the same way its function's next ones to other tensors."""
    whole = mend(case)
    for following in _next_cases(case, is_refused):
        with contextlib.suppress(Declined):
            part = mend(following)
            # A fix must not come to hold an edit that would be only a choice.
            if whole.is_choice or not part.is_choice:
                whole = dataclasses.replace(
                    max(whole, part, key=lambda each: each.standing),
                    edits=(*whole.edits, *part.edits),
                    summary="; ".join(dict.fromkeys((*whole.summary.split("; "), part.summary))),
                    copied_bytes=(whole.copied_bytes or 0) + (part.copied_bytes or 0) or None,
                )
    return whole


def _next_cases(case: Case, is_refused: Callable[[TensorInfo], bool]) -> Iterator[Case]:
    site = case.bad_write.visit.site
    frame, statement = case.frame(site), statement_of(site)
    seen = {case.writings[0].memory}
    for node, target in later_writes(statement, frame):
        match list(held_by(target, frame)):
            case [TensorObject(tensor)] if is_refused(tensor) and tensor.memory not in seen:
                seen.add(tensor.memory)
                yield _as_refused(case, node, target, tensor)


def _as_refused(case: Case, node: Located, target: ast.expr, tensor: TensorInfo) -> Case:
    """Return the case that there would be if PyTorch had refused the write at `node`."""
    first = case.bad_write.visit
    frame, document = case.frame(first.site), first.site.document
    statement, held = document.statement_of(node), held_by(target, frame)
    *_, holder = (part for part in expressions.chain(target) if held_by(part, frame) == held)
    line = document.typed_line(statement.lineno)
    loops = document.loops_around(statement)
    site = dataclasses.replace(
        first.site, line=line, node=node, statement=statement, loops=loops, visits=[]
    )
    passes = dict(zip(first.site.loops, first.passes, strict=False))
    visit = Visit(site, first.caller, first.time, tuple(passes.get(loop, 1) for loop in loops))
    visit.detail = Detail({holder: tensor}, None)
    visits = (seen for each in case.trace.sites for seen in each.visits)
    views = (view for detail in case.trace.details() for view in detail.views)
    refused = dataclasses.replace(
        case.bad_write,
        visit=visit,
        target=tensor,
        origin=next((each for each in visits if _has_made(each, tensor.memory)), None),
        has_gradient=tensor.memory in case.trace.accumulated,
        saves=[],
        views=[view for view in views if view.source.memory == tensor.memory],
    )
    return Case(refused, case.diagnosis, case.program)


def _has_made(visit: Visit, memory: int) -> bool:
    result = visit.detail.result if visit.detail and memory in visit.detail.born else None
    return result is not None and result.memory == memory
