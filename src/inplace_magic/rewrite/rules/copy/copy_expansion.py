"""The repeats of an expanded tensor share their storage, so PyTorch refuses to write to them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis import torch_facts
from inplace_magic.analysis.dispatch import Operation
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.liveness import is_read
from inplace_magic.analysis.tensor_properties import without_grad
from inplace_magic.diagnose.targets import expansion, target_chain
from inplace_magic.model.events import BadWrite
from inplace_magic.model.timeline import TensorInfo, Visit
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.next_writes import with_next_writes
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import has_held, protect_saves
from inplace_magic.rewrite.rules.copy.costs import bytes_to_protect, size_in_bytes
from inplace_magic.source import expressions
from inplace_magic.source.document import Loop
from inplace_magic.source.names import names_bound


@rule("give each repeat of the expanded tensor its own storage")
def copy_expansion(case: Case) -> Iterator[Candidate]:
    """Clone an expanded tensor where it is made.

    Before:
        y = torch.zeros(1).expand(6)
        y += w

    After:
        y = torch.zeros(1).expand(6).clone()
        y += w
    """
    yield with_next_writes(case, _cloned, _has_repeats)


def _has_repeats(tensor: TensorInfo) -> bool:
    axes = zip(tensor.layout.shape, tensor.layout.stride, strict=True)
    return any(size > 1 and stride == 0 for size, stride in axes)


def _cloned(case: Case) -> Candidate:
    found = expansion(case.bad_write, case.diagnosis.documents())
    if found is None:
        raise Declined("the call that repeats the elements, such as `expand`, was not found")
    document, call = found
    if not isinstance(call, ast.Call):
        raise Declined("this line repeats the elements without a call such as `expand`", at=call)
    ran = next((site for site in case.trace.sites if site.node is call), None)
    frame = case.frame(ran) if ran else next(case.program.top_levels([document]))
    copying = _copying(case, call, frame, has_run=ran is not None)
    copying += protect_saves(case, case.bad_write.saves, copies_back=True)
    summary = "give each repeat its own memory"
    effect = "The repeats start with the same values, and a write changes only its own."
    if _would_pile_up(case, call, frame):
        standing, when = Standing.CHOICE, "if each write should build on the one before"
    else:
        standing, when = Standing.READING, "if the repeats should be able to differ"
    return Candidate(copying, summary, standing, effect, when, copied_bytes=_size(case, call))


def _size(case: Case, call: ast.Call) -> int | None:
    """Return the size of the copies. The written tensor stands in for a call that was not seen."""
    bad_write = case.bad_write
    views = (view for view in target_chain(bad_write) if view.visit.site.node is call)
    expanded = next((view.results[0] for view in views), bad_write.target)
    if expanded is None:
        return None
    return size_in_bytes(expanded.layout) + bytes_to_protect(case, bad_write.saves)


def _copying(case: Case, call: ast.Call, frame: Frame, *, has_run: bool) -> list[Edit]:
    document, callees = frame.document, frame.callees(call)
    operations = {callee.name for callee in callees if isinstance(callee, Operation)}
    if operations & torch_facts.EXPANDING_SEVERAL:
        return edits.surround(document, call, "[part.clone() for part in ", "]")
    name = expressions.assigned_name(document.statement_of(call), call)
    if has_run and not operations and not has_held(case, name):
        raise Declined(
            "this call may return the repeats inside an object, such as a distribution, "
            "that has no `.clone()`",
            at=call,
        )
    return edits.append(document, call, ".clone()")


def _would_pile_up(case: Case, call: ast.Call, frame: Frame) -> bool:
    """Tell whether writes would add up in a copy that is made only once.

    In `mask = causal; mask |= padding`, `mask` may be a working variable that should start afresh.
    """
    site, target = case.bad_write.visit.site, case.bad_write.target
    statement, writer = statement_of(site), case.frame(site)
    if not (isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name)):
        return False
    if target is None or target.is_parameter or without_grad(statement, writer):
        return False
    name = statement.target.id
    if _is_assigned_to(name, writer, call, frame) or _is_made_for_each_write(case.bad_write, call):
        return False
    return is_read(name, writer.body, statement)


def _is_assigned_to(name: str, writer: Frame, call: ast.Call, frame: Frame) -> bool:
    """Tell whether the statement of `call` binds the very variable that `writer` writes to."""
    is_same_scope = frame.body is writer.body or (frame.is_top_level and writer.is_top_level)
    return is_same_scope and name in names_bound(frame.document.statement_of(call))


def _is_made_for_each_write(bad_write: BadWrite, call: ast.Call) -> bool:
    view = next((view for view in target_chain(bad_write) if view.visit.site.node is call), None)
    return view is not None and _loops_around(bad_write.visit) <= _loops_around(view.visit)


def _loops_around(visit: Visit) -> set[Loop]:
    return {loop for level in visit.chain() for loop in level.site.loops}
