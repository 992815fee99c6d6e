"""Chooses the fix for a write that PyTorch refuses."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable, Iterator

from inplace_magic.diagnose.origins import EXPANDING, EXPANDING_SEVERAL, expansion
from inplace_magic.diagnose.refused import is_splitting, overlaps_source, restricting_view
from inplace_magic.diagnose.summary import Diagnosis
from inplace_magic.events import Refusal
from inplace_magic.rewrite import edits, inplace_flag, leaves, views
from inplace_magic.rewrite.edits import Candidate, CannotEdit
from inplace_magic.rewrite.liveness import Need, can_rebind, need_for_write
from inplace_magic.rewrite.out_of_place import plain_form
from inplace_magic.source import expressions

Family = Callable[[], Iterator[Candidate]]


def families(refusal: Refusal, diagnosis: Diagnosis) -> list[Family]:
    def flag() -> Iterator[Candidate]:
        writers = [(refusal.visit, refusal.library)]
        trace = diagnosis.names.trace
        for found in inplace_flag.switch_off(writers, refusal.scope, trace, diagnosis.documents()):
            is_sure = found.is_sure and (refusal.is_leaf or _need(refusal, None) != "yes")
            yield dataclasses.replace(found, is_sure=is_sure)

    def new_tensor() -> Iterator[Candidate]:
        return _new_tensor(refusal)

    if refusal.target is None:
        return []
    if leaves.is_outside_forward(refusal) and refusal.kind != "overlap-write":
        return [flag, lambda: leaves.no_grad(refusal)]
    if refusal.kind == "out-argument":
        return [lambda: _assign_result(refusal)]
    if refusal.kind == "overlap-write":
        if overlaps_source(refusal):
            return [lambda: _copy_source(refusal, diagnosis)]
        return [lambda: _copy_expansion(refusal, diagnosis)]
    view = restricting_view(refusal) if refusal.kind == "view-write" else None
    if view is None or view.by_function:
        return [flag, new_tensor] if refusal.earlier_write is None else []
    if not is_splitting(view):
        return [
            lambda: views.leave_no_grad(view),
            lambda: views.drop_decorator(view, diagnosis.names.trace),
        ]
    found: list[Family] = [lambda: views.index_instead(view, diagnosis.names)]
    target = expressions.write_target(refusal.visit.site.node)
    need = _need(refusal, _holder(refusal, target)) if refusal.earlier_write is None else "yes"
    # With views, a part that is already saved would trade this error for the version one.
    if need == "no" or (need == "later cells" and refusal.is_saved):
        found.insert(0, lambda: views.copy_parts(view))
    return [*found, flag]


def _need(refusal: Refusal, rebound: ast.expr | None) -> Need:
    target = refusal.target
    assert target is not None
    return need_for_write(refusal.visit, refusal.scope, target.memory, target.layout, rebound)


def _holder(refusal: Refusal, target: ast.expr | None) -> ast.expr | None:
    """The variable, attribute or container item through which the write goes."""
    values = refusal.visit.detail.values if refusal.visit.detail else {}
    return next((part for part in expressions.chain(target) if part in values), None)


def _new_tensor(refusal: Refusal) -> Iterator[Candidate]:
    site, tensor = refusal.visit.site, refusal.target
    target = expressions.write_target(site.node)
    holder = _holder(refusal, target)
    if tensor is None or site.statement is None or target is None:
        return
    if isinstance(holder, ast.Name) and not can_rebind(site, holder, refusal.scope):
        return
    name = site.document.segment(holder) if holder else ""
    if refusal.is_leaf:
        # The leaf itself must stay as it is, so its other names cannot be meant to see the write.
        is_asked_for = bool(name) and f"{name}.grad" in site.document.text
        is_constraint = tensor.is_parameter and not leaves.has_graph_operand(refusal)
        is_on_module = tensor.is_parameter and isinstance(holder, ast.Attribute)
        if is_asked_for or is_constraint or is_on_module:
            return
    elif "custom Function" not in refusal.message and _need(refusal, holder) == "yes":
        return
    if holder is None or holder is target:
        try:
            yield Candidate(
                tuple(plain_form(site)[0]), "compute a new tensor instead of writing in place"
            )
            return
        except CannotEdit:
            pass
    if holder is not None:
        statement = site.statement
        for loop in reversed(site.loops):  # one copy serves the whole loop
            if not expressions.names_read(holder) & expressions.names_bound(loop):
                statement = loop
        edit = edits.insert_before(site.document, statement, f"{name} = {name}.clone()")
        yield Candidate((edit,), f"write to a copy of `{name}`")


def _assign_result(refusal: Refusal) -> Iterator[Candidate]:
    site = refusal.visit.site
    call, document, statement = site.node, site.document, site.statement
    out = expressions.keyword(call, "out")
    if out is None or not isinstance(call, ast.Call) or isinstance(out.value, ast.Tuple | ast.List):
        return
    target = out.value
    found = [edits.remove_argument(document, call, out)]
    holder = _holder(refusal, target)
    is_own = (
        holder is target
        and can_rebind(site, target, refusal.scope)
        and _need(refusal, target) == "no"
    )
    is_slice = isinstance(target, ast.Subscript) and holder is not target
    text = edits.as_atom(document, target)
    if expressions.is_discarded(statement, call):
        assignment = f"{text} = " if is_own or is_slice else f"{text}[...] = "
        found.append(edits.prefix(document, call, assignment))
    else:
        found += edits.surround(document, call, f"{text}.copy_(", ")")
    yield Candidate(tuple(found), "assign the result instead of using `out=`")


def _copy_source(refusal: Refusal, diagnosis: Diagnosis) -> Iterator[Candidate]:
    site, target = refusal.visit.site, refusal.target
    written = set(expressions.chain(expressions.write_target(site.node)))
    sources = expressions.operands(site.node)
    if isinstance(site.statement, ast.Assign) and site.node in site.statement.targets:
        sources = [site.statement.value]
    values = {n: diagnosis.names.value(refusal.visit, n) for n in sources if n not in written}
    shared = [
        node for node, value in values.items() if value and target and value.memory == target.memory
    ]
    if shared:
        found = [edit for node in shared for edit in edits.append(site.document, node, ".clone()")]
        yield Candidate(tuple(found), "read from a copy")


def _copy_expansion(refusal: Refusal, diagnosis: Diagnosis) -> Iterator[Candidate]:
    found = expansion(refusal, diagnosis.documents())
    called = expressions.called_name(found[1]) if found else None
    if found and called in EXPANDING:
        is_several = called in EXPANDING_SEVERAL
        copying = views.clone_each(*found) if is_several else edits.append(*found, ".clone()")
        effect = "The starting values stay the same."
        yield Candidate(tuple(copying), "give each repeat its own memory", effect)
