"""These helpers copy a tensor that an operation saves, where that cannot change a value."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.calls import is_grad, written_by
from inplace_magic.analysis.effects import locations
from inplace_magic.analysis.frames import Frame, UserCall
from inplace_magic.analysis.tensor_properties import is_always_tensor
from inplace_magic.analysis.treatments import READS
from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.model.objects import Instance, TensorObject
from inplace_magic.model.timeline import Detail, Save, Site, Visit
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.privacy import Privacy
from inplace_magic.rewrite.situations import is_update
from inplace_magic.rewrite.updates import hides_old_weights
from inplace_magic.source import expressions
from inplace_magic.source.names import bindings_of

WRITE_NOT_SEEN = "the line that writes to the tensor was not seen"


def require_every_write_seen(case: Case) -> None:
    if not all(pair.writes for pair in case.overwrite.pairs):
        raise Declined(WRITE_NOT_SEEN)


def require_every_save_seen(case: Case) -> None:
    if not all(pair.stale.save for pair in case.overwrite.pairs):
        raise Declined("the line that saves the tensor for backward was not seen")


def require_no_old_weights(case: Case) -> None:
    if hides_old_weights(case):
        update = next(write for write in case.overwrite.writes if is_update(case, write))
        raise Declined(
            "this line updates weights that backward still needs, and a copy would only hide that",
            at=update.visit.site,
        )


def require_no_unchecked_saves(case: Case) -> None:
    """Decline if PyTorch raised before it came to a `ctx` or checkpoint that the write spoiled."""
    is_overwrite = isinstance(case.fault, Overwrite)
    if is_overwrite and case.overwrite.memories & case.failure.spoiled_unchecked:
        raise Declined(
            "the write also changes a tensor that backward uses without checking it, "
            "such as one kept on `ctx`"
        )


def has_held(case: Case, name: ast.expr | None, *saved: int) -> bool:
    """Tell whether the run saw `name` hold a written memory, or one of the `saved` memories."""
    if name is None:
        return False
    scopes = [case.scope, *(writing.scope for writing in case.writings if writing.scope)]
    memories = {*saved, *(writing.memory for writing in case.writings)}
    path = ast.unparse(name)
    variables = (variable for scope in scopes for variable in scope.tensors)
    return any(holder.path == path and tensor.memory in memories for holder, tensor in variables)


def protect_saves(case: Case, saves: Sequence[Save], *, copies_back: bool) -> list[Edit]:
    """Return the edits that put the tensors of `saves` out of reach of the case's writes.

    `copies_back` allows `x.copy_(x.clone().relu_())`, which is right but hard to read.
    """
    require_no_unchecked_saves(case)
    writers = {level for writing in case.writings for level in writing.visit.chain()}
    return [edit for save in saves for edit in _protect(case, save, writers, copies_back)]


def _protect(case: Case, save: Save, writers: set[Visit], copies_back: bool) -> list[Edit]:
    """Protect one saved tensor. `writers` has the visits during which a write happened."""
    site, example = save.visit.site, case.names.example(save)
    if save.keeper == "checkpoint":
        raise Declined(
            "a checkpoint runs this code again during backward, and would then copy the new values",
            at=site,
        )
    if example is None or (detail := example.visit.detail) is None:
        raise Declined("it was not recorded which tensors this line was given", at=site)
    if save.visit in writers and not detail.direct:
        raise Declined(
            "the write happens inside this call, which also saves the tensor, "
            "so a copy made outside the call may not help",
            at=site,
        )
    if not case.names.is_result(save):
        return _copy_operands(case, example, detail, writers - {save.visit})
    try:
        return _copy_result(case, example, detail)
    except Declined:
        if not copies_back:
            raise
        return _run_on_copy(case, example)


def _copy_operands(case: Case, save: Save, detail: Detail, writers: set[Visit]) -> list[Edit]:
    site = save.visit.site
    frame = case.frame(site)
    written = set(expressions.chain(written_by(site.node, frame)))
    nodes = [node for node in case.names.saved_operands(save) if node not in written]
    if not written:
        _require_never_written_or_returned(case, nodes, save, detail)
    if not nodes or (len(nodes) == 1 and _collections(nodes[0], frame)):
        return _copy_in_collection(case, save, frame)
    return [edit for node in nodes for edit in _copy_operand(case, save.visit, node, writers)]


def _require_never_written_or_returned(
    case: Case, nodes: list[ast.expr], save: Save, own: Detail
) -> None:
    """Look at every recorded run of the saving expression, because an edit changes them all."""
    site = save.visit.site
    for detail in (own, *case.trace.details(like=site)):
        given = {detail.values[node].memory for node in nodes if node in detail.values}
        if detail is own:
            given.add(save.memory)
        if any(write.memory in given for write in detail.writes):
            raise Declined(
                "this line also writes to a tensor that it saves, and would write to the copy",
                at=site,
            )
        if detail.result and detail.result.memory in given:
            raise Declined(
                "the result of this line shares its data with a tensor that the line saves, "
                "and a copy would part them",
                at=site,
            )


def _copy_operand(case: Case, visit: Visit, node: ast.expr, writers: set[Visit]) -> list[Edit]:
    site = visit.site
    frame, operand = case.frame(site), site.document.brief(node)
    _require_only_read(case, site, node)
    _require_no_later_write(case, site, node)
    possible = frame.resolve(node) - {values.FROM_LIBRARY}
    if any(not values.is_tensor(value) and values.is_a(value, object) for value in possible):
        raise Declined(f"`{operand}` may be an array or another object without `.clone()`", at=site)
    was_tensor = {node in run.values for run in case.trace.details(like=site)}
    if was_tensor != {True, False} and is_always_tensor(node, frame):
        return edits.append(site.document, node, ".clone()")
    # Other callers may pass a number or None, so this caller has to make the copy.
    caller = visit.caller
    if caller and caller not in writers and (passed := _passed_as(case, node, frame, caller.site)):
        return _copy_operand(case, caller, passed, writers)
    raise Declined(f"`{operand}` may not be a tensor every time that this line runs", at=site)


def _passed_as(case: Case, node: ast.expr, frame: Frame, caller: Site) -> ast.expr | None:
    """Return the caller's argument for `node`, if that is a parameter which is never assigned."""
    if not isinstance(node, ast.Name) or node.id in bindings_of(frame.body):
        return None
    match arguments_for(case, node.id, frame, caller):
        case [argument] if not isinstance(argument, ast.Starred):
            return argument
    return None


def arguments_for(case: Case, parameter: str, frame: Frame, caller: Site) -> list[ast.expr]:
    """Return what `caller` passes for `parameter`, if it can only call the function of `frame`."""
    if isinstance(caller.node, ast.Call):
        match case.frame(caller).callees(caller.node):
            case [UserCall(called, arguments)] if called.body is frame.body:
                return [argument for name, argument in arguments if name == parameter]
    return []


def _require_only_read(case: Case, site: Site, node: ast.expr) -> None:
    call, frame, operand = site.node, case.frame(site), site.document.brief(node)
    if not isinstance(call, ast.Call):
        return
    if any(map(is_grad, frame.callees(call))):
        raise Declined(f"`autograd.grad` may need `{operand}` itself, and not a copy", at=site)
    direct = {expressions.receiver(call), *call.args, *(each.value for each in call.keywords)}
    enclosing = (each for each in (node, *frame.document.ancestors(node)) if each in direct)
    argument = next(enclosing, node)
    assert isinstance(argument, ast.expr)
    treatment = case.aliasing(frame).calls.of_argument(call, argument)
    if treatment.writes:
        raise Declined(f"this call may write to `{operand}`, and would write to the copy", at=site)
    if treatment != READS:
        raise Declined(f"this call may return or store `{operand}`, and not just read it", at=site)


def _require_no_later_write(case: Case, site: Site, node: ast.expr) -> None:
    """In `table @ add_row(x)`, a copy of `table` would be made before the row is added."""
    document = site.document
    end = edits.span(document, node)[1]
    later = [
        each for each in expressions.operands(site.node) if edits.span(document, each)[0] >= end
    ]
    writers = {level.site.node for writing in case.writings for level in writing.visit.chain()}
    was_written = not writers.isdisjoint(expressions.walk(*later))
    held = locations("memory", _possible_memories(case, site, node))
    if was_written or case.effects(later, case.frame(site)).writes & held:
        raise Declined(
            f"a later part of this line may write to `{document.brief(node)}`, "
            "and a copy would miss that",
            at=site,
        )


def _possible_memories(case: Case, site: Site, node: ast.expr) -> set[int]:
    runs = case.trace.details(like=site)
    recorded = {run.values[node].memory for run in runs if node in run.values}
    return recorded | memories_of(case.frame(site).resolve(node))


def memories_of(possible: Iterable[values.Value]) -> set[int]:
    return {value.info.memory for value in possible if isinstance(value, TensorObject)}


def _collections(node: ast.expr, frame: Frame) -> list[values.Value]:
    return [value for value in frame.resolve(node) if values.is_a(value, list, tuple)]


def _copy_in_collection(case: Case, save: Save, frame: Frame) -> list[Edit]:
    """Copy the tensors in a tuple or list that the call is given, such as an LSTM's state."""
    site = save.visit.site
    for node in expressions.operands(site.node):
        if save.memory in memories_of(values.reachable(_collections(node, frame))):
            _require_only_read(case, site, node)
            _require_no_later_write(case, site, node)
            return _copy_members(node, frame)
    raise Declined(
        "the saved tensor was not found among the values that this line passes, "
        "so there is no place for a `.clone()`",
        at=site,
    )


def _copy_members(node: ast.expr, frame: Frame) -> list[Edit]:
    document = frame.document
    match node:
        case ast.Call(func, [inner]) if frame.refers_to(func, tuple, list):
            return _copy_members(inner, frame)
        case ast.GeneratorExp(member) | ast.ListComp(member) if is_always_tensor(member, frame):
            return edits.append(document, member, ".clone()")
        case ast.Name() | ast.Attribute() if is_always_tensor(node, frame):
            whole = frame.current(node)
            if isinstance(whole, Instance) and _holds_only_tensors(whole):
                opening, closing = ("[", "]") if whole.is_a(list) else ("tuple(", ")")
                return edits.surround(
                    document, node, f"{opening}part.clone() for part in ", closing
                )
    raise Declined(f"`{document.brief(node)}` may not be a plain list or tuple of tensors", at=node)


def _holds_only_tensors(collection: Instance) -> bool:
    """A named tuple does not count, because a plain tuple of copies would lack its fields."""
    return not collection.fields and all(map(values.is_tensor, collection.items.values()))


def _copy_result(case: Case, save: Save, detail: Detail) -> list[Edit]:
    site = save.visit.site
    node, statement = site.node, statement_of(site)
    if not isinstance(node, ast.expr) or expressions.is_discarded(statement, node):
        raise Declined(
            "this line saves its own result, and has no place where a `.clone()` of that could go",
            at=site,
        )
    result = site.document.brief(node)
    if not Privacy(case).is_private(node, case.frame(site)):
        raise Declined(
            f"other code may hold the result of `{result}`, and would not get the copy", at=site
        )
    name = expressions.assigned_name(statement, node)
    if not (detail.result_is_value or has_held(case, name, save.memory)):
        raise Declined(f"`{result}` may return something other than the saved tensor", at=site)
    return edits.append(site.document, node, ".clone()")


def _run_on_copy(case: Case, save: Save) -> list[Edit]:
    """Run an in-place operation on a copy, and copy the result back so that aliases see it."""
    site = save.visit.site
    call, document, frame = site.node, site.document, case.frame(site)
    target = written_by(call, frame) or _input_of_in_place_layer(save, frame)
    if not isinstance(call, ast.Call) or target is None:
        raise Declined(
            "this line saves its own result, "
            "and is not a call like `.relu_()` that could run on a copy",
            at=site,
        )
    if expressions.has_part(target, ast.Call):
        raise Declined(f"the rewrite would run `{document.brief(target)}` twice", at=site)
    copying_back = f"{edits.as_atom(document, target)}.copy_("
    opening, closing = edits.surround(document, call, copying_back, ")")
    return [opening, *edits.append(document, target, ".clone()"), closing]


def _input_of_in_place_layer(save: Save, frame: Frame) -> ast.expr | None:
    call = save.visit.site.node
    module = save.library.module if save.library else None
    if not (isinstance(call, ast.Call) and len(call.args) == 1 and module and module.in_place):
        return None
    called = (value for value in frame.resolve(call.func) if isinstance(value, Instance))
    return call.args[0] if all(map(torch_facts.is_in_place_layer, called)) else None
