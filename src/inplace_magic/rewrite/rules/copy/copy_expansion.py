"""Gives each repeat of an expanded tensor memory of its own."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis import torch_facts
from inplace_magic.analysis.callees import Operation
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.kinds import without_grad
from inplace_magic.analysis.liveness import is_read
from inplace_magic.diagnose.findings.origins import expansion
from inplace_magic.diagnose.findings.refused import target_chain
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import has_held, protecting
from inplace_magic.source import expressions


@rule("give each repeat of the expanded tensor its own storage")
def copy_expansion(case: Case) -> Iterator[Candidate]:
    found = expansion(case.bad_write, case.diagnosis.documents())
    if found is None or not isinstance(call := found[1], ast.Call):
        raise Declined
    ran = next((site for site in case.trace.sites if site.node is call), None)
    frame = case.frame(ran) if ran else next(case.program.top_levels([found[0]]))
    copying = _copying(case, call, frame, has_run=ran is not None)
    copying += protecting(case, case.bad_write.saves, copies_back=True)
    summary = "give each repeat its own memory"
    effect = "The repeats start with the same values, and a write changes only its own."
    if _would_pile_up(case, call, frame):
        when = "if each write should build on the one before"
        yield Candidate(copying, summary, Standing.CHOICE, effect, when)
    else:
        when = "if the repeats should be able to differ"
        yield Candidate(copying, summary, Standing.READING, effect, when)


def _copying(case: Case, call: ast.Call, frame: Frame, *, has_run: bool) -> list[Edit]:
    document, callees = frame.document, frame.callees(call)
    operations = {callee.name for callee in callees if isinstance(callee, Operation)}
    if operations & torch_facts.EXPANDING_SEVERAL:
        return edits.surround(document, call, "[part.clone() for part in ", "]")
    # A library may return the repeats inside an object, such as a distribution.
    name = expressions.assigned_name(document.statement_of(call), call)
    if has_run and not operations and not has_held(case, name):
        raise Declined
    return edits.append(document, call, ".clone()")


def _would_pile_up(case: Case, call: ast.Call, frame: Frame) -> bool:
    """`mask = causal; mask |= padding`: a working variable, over a tensor that is made once."""
    site, target = case.bad_write.visit.site, case.bad_write.target
    statement, writer = statement_of(site), case.frame(site)
    if not (isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name)):
        return False
    name, made_by = statement.target.id, frame.document.statement_of(call)
    if target is None or target.is_parameter or without_grad(statement, writer):
        return False
    is_same_scope = frame.body is writer.body or (frame.is_top_level and writer.is_top_level)
    if is_same_scope and name in expressions.names_bound(made_by):
        return False
    view = next(
        (view for view in target_chain(case.bad_write) if view.visit.site.node is call), None
    )
    if view:
        around = {loop for level in view.visit.chain() for loop in level.site.loops}
        if all(
            loop in around for level in case.bad_write.visit.chain() for loop in level.site.loops
        ):
            return False
    return is_read(name, writer.body, statement)
