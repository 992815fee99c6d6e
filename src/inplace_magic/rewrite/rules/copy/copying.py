"""Edits that give a saving operation memory of its own, where that cannot change a value."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.bindings import bindings_of
from inplace_magic.analysis.callees import UserCall
from inplace_magic.analysis.calls import is_grad, written_by
from inplace_magic.analysis.effects import locations
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.kinds import is_always_tensor
from inplace_magic.analysis.treatments import READS
from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.model.events import Detail, Save, Site, Visit
from inplace_magic.model.objects import Instance, TensorObject
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.source import expressions


def protecting(case: Case, saves: Sequence[Save], *, copies_back: bool) -> list[Edit]:
    """`copies_back` allows `x.copy_(x.clone().relu_())`, which is right but hard to read."""
    require_all_saves_known(case)
    writing = {level for each in case.writings for level in each.visit.chain()}
    found = []
    for save in saves:
        example = case.names.example(save)
        detail = example.visit.detail if example else None
        if example is None or detail is None or save.keeper == "checkpoint":
            raise Declined
        # A write from inside the same call comes too early for a copy made around that call.
        if save.visit in writing and not detail.direct:
            raise Declined
        if not case.names.is_result(save):
            found += _of_operands(case, example, detail, writing - {save.visit})
        elif copy := _of_result(case, example, detail):
            found += copy
        elif copies_back:
            found += _on_copy(case, example)
        else:
            raise Declined
    return found


def require_all_saves_known(case: Case) -> None:
    """PyTorch raised before it came to a `ctx` or a checkpoint that the same write has spoiled."""
    if (
        isinstance(case.fault, Overwrite)
        and case.overwrite.memories & case.failure.spoiled_unchecked
    ):
        raise Declined


def _of_operands(case: Case, save: Save, detail: Detail, writing: Collection[Visit]) -> list[Edit]:
    site = save.visit.site
    frame = case.frame(site)
    written = set(expressions.chain(written_by(site.node, frame)))
    nodes = [node for node in case.names.saved_operands(save) if node not in written]
    if not written and _is_changed_or_returned(case, site, nodes, save, detail):
        raise Declined
    if not nodes or (len(nodes) == 1 and _is_collection(nodes[0], frame)):
        return _of_collections(case, save, frame)
    return [edit for node in nodes for edit in _of_operand(case, save.visit, node, writing)]


def _is_changed_or_returned(
    case: Case, site: Site, nodes: list[ast.expr], save: Save, own: Detail
) -> bool:
    """In any run of this expression."""
    for detail in (own, *case.trace.details(like=site)):
        given = {detail.values[n].memory for n in nodes if n in detail.values}
        given |= {save.memory} if detail is own else set()
        if given & {w.memory for w in detail.writes} or (
            detail.result and detail.result.memory in given
        ):
            return True
    return False


def _of_operand(case: Case, visit: Visit, node: ast.expr, writing: Collection[Visit]) -> list[Edit]:
    site = visit.site
    frame = case.frame(site)
    _require_only_read(case, site.node, node, frame)
    _require_no_later_write(case, site, node)
    runs = [run.values for run in case.trace.details(like=site)]
    was_tensor = all(node in run for run in runs) or not any(node in run for run in runs)
    is_array = any(
        not values.is_tensor(v) and values.is_a(v, object)
        for v in frame.resolve(node) - {values.FROM_LIBRARY}
    )
    if is_array:
        raise Declined  # an array or another object that a custom Function keeps
    if was_tensor and is_always_tensor(node, frame):
        return edits.append(site.document, node, ".clone()")
    # Other callers pass a number or None, so the copy is made by this one.
    caller = visit.caller
    if not isinstance(node, ast.Name) or node.id in bindings_of(frame.body) or caller is None:
        raise Declined
    call = caller.site.node
    callees = case.frame(caller.site).callees(call) if isinstance(call, ast.Call) else []
    match callees:
        case [UserCall(inner, arguments)] if inner.body is frame.body and caller not in writing:
            given = [argument for name, argument in arguments if name == node.id]
            if len(given) == 1 and not isinstance(given[0], ast.Starred):
                return _of_operand(case, caller, given[0], writing)
    raise Declined


def _require_only_read(case: Case, call: ast.AST | None, node: ast.expr, frame: Frame) -> None:
    if not isinstance(call, ast.Call):
        return
    direct = {expressions.receiver(call), *call.args, *(k.value for k in call.keywords)}
    argument = next((n for n in (node, *frame.document.ancestors(node)) if n in direct), node)
    assert isinstance(argument, ast.expr)
    if (
        any(map(is_grad, frame.callees(call)))
        or case.aliasing(frame).calls.of_argument(call, argument) != READS
    ):
        raise Declined


def _require_no_later_write(case: Case, site: Site, node: ast.expr) -> None:
    """In `table @ add_row(x)`, a copy of `table` would be made before the row is added."""
    frame, end = case.frame(site), edits.span(site.document, node)[1]
    operands = expressions.operands(site.node)
    later = [each for each in operands if edits.span(site.document, each)[0] >= end]
    parts = set(expressions.walk(*later))
    was_written = any(level.site.node in parts for w in case.writings for level in w.visit.chain())
    held = {v.info.memory for v in frame.resolve(node) if isinstance(v, TensorObject)}
    held |= {run.values[node].memory for run in case.trace.details(like=site) if node in run.values}
    if was_written or case.effects(later, frame).writes & locations("memory", held):
        raise Declined


def _is_collection(node: ast.expr, frame: Frame) -> bool:
    return any(values.is_a(value, list, tuple) for value in frame.resolve(node))


def _of_collections(case: Case, save: Save, frame: Frame) -> list[Edit]:
    """For a tensor inside a tuple or list that the call is given, such as an LSTM's state."""
    call = save.visit.site.node
    for node in expressions.operands(call):
        inside = values.reachable(v for v in frame.resolve(node) if values.is_a(v, list, tuple))
        if any(isinstance(v, TensorObject) and v.info.memory == save.memory for v in inside):
            _require_only_read(case, call, node, frame)
            _require_no_later_write(case, save.visit.site, node)
            return list(_of_members(node, frame))
    raise Declined


def _of_members(node: ast.expr, frame: Frame) -> Iterator[Edit]:
    match node:
        case ast.Call(func, [inner]) if frame.refers_to(func, tuple, list):
            yield from _of_members(inner, frame)
        case ast.GeneratorExp(member) | ast.ListComp(member) if is_always_tensor(member, frame):
            yield from edits.append(frame.document, member, ".clone()")
        case ast.Name() | ast.Attribute() if is_always_tensor(node, frame):
            match frame.current(node):
                case Instance(fields=()) as whole if all(
                    map(values.is_tensor, whole.items.values())
                ):
                    opening, closing = ("[", "]") if whole.is_a(list) else ("tuple(", ")")
                    yield from edits.surround(
                        frame.document, node, f"{opening}part.clone() for part in ", closing
                    )
                case _:
                    raise Declined
        case _:
            raise Declined


def _of_result(case: Case, save: Save, detail: Detail) -> list[Edit] | None:
    site = save.visit.site
    node, statement, frame = site.node, statement_of(site), case.frame(site)
    if not isinstance(node, ast.expr) or expressions.is_discarded(statement, node):
        return None
    if not case.aliasing(frame).is_private(node):
        return None
    name = expressions.assigned_name(statement, node)
    is_tensor = detail.result_is_value or has_held(case, name, save.memory)
    return edits.append(site.document, node, ".clone()") if is_tensor else None


def has_held(case: Case, name: ast.expr | None, *saved: int) -> bool:
    """Whether the run saw `name` hold a written memory, or one of those that were `saved`."""
    if name is None:
        return False
    scopes = [case.scope, *(each.scope for each in case.writings if each.scope)]
    memories, path = {*saved, *(each.memory for each in case.writings)}, ast.unparse(name)
    return any(n.path == path and t.memory in memories for s in scopes for n, t in s.tensors)


def _on_copy(case: Case, save: Save) -> list[Edit]:
    """Runs an in-place operation on a copy and copies the result back, so that aliases see it."""
    site = save.visit.site
    node, frame = site.node, case.frame(site)
    target = written_by(node, frame)
    module = save.library.module if save.library else None
    if target is None and isinstance(node, ast.Call) and module and module.in_place:
        is_that_module = all(
            torch_facts.is_in_place_layer(v)
            for v in frame.resolve(node.func)
            if isinstance(v, Instance)
        )
        target = node.args[0] if is_that_module and len(node.args) == 1 else None
    if not isinstance(node, ast.Call) or target is None or expressions.has_part(target, ast.Call):
        raise Declined
    back = edits.surround(
        site.document, node, f"{edits.as_atom(site.document, target)}.copy_(", ")"
    )
    return [back[0], *edits.append(site.document, target, ".clone()"), back[1]]
