"""These helpers find the variable behind a write, and spell the write out of place."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from inplace_magic.analysis.calls import written_by
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.tensor_properties import may_promote, promotes, without_grad
from inplace_magic.analysis.treatments import arguments_of
from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.model.objects import Constant, Installed
from inplace_magic.model.timeline import Name, Site, TensorInfo
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.case import Case, Writing, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.next_writes import later_writes
from inplace_magic.rewrite.rules.copy.copying import WRITE_NOT_SEEN
from inplace_magic.source import expressions
from inplace_magic.source.document import Document

NO_VARIABLE = "this line was not seen to write through a plain variable that could be given a copy"
Result = TypeVar("Result")

# Each operator stands with its symbol and its precedence.
_OPERATORS: dict[type, tuple[str, int]] = {
    ast.BitOr: ("|", 1),
    ast.BitXor: ("^", 2),
    ast.BitAnd: ("&", 3),
    ast.LShift: ("<<", 4),
    ast.RShift: (">>", 4),
    ast.Add: ("+", 5),
    ast.Sub: ("-", 5),
    ast.Mult: ("*", 6),
    ast.Div: ("/", 6),
    ast.FloorDiv: ("//", 6),
    ast.Mod: ("%", 6),
    ast.Pow: ("**", 8),
}
# Without their underscore, these mean something else, take other arguments, or give booleans.
_NO_PLAIN_TWIN = ("bernoulli_", "resize_", "resize_as_", "detach_", "set_", "copy_", "float_power_")
_COMPARING = ("eq", "ne_", "lt", "le_", "gt", "ge_", "greater", "less", "not_equal", "logical")


class PlainForm(NamedTuple):
    """A plain form is a write spelled out of place, such as `y = y + 1` for `y += 1`."""

    edits: list[Edit]
    target: ast.expr
    is_assigned: bool  # the new tensor is assigned to `target`, and not used as a value


def seen_writings(case: Case) -> list[Writing]:
    if not case.writings:
        raise Declined(WRITE_NOT_SEEN)
    return case.writings


def for_each_writing(case: Case, mend: Callable[[Writing], Result]) -> list[Result]:
    """Mend the writes by sending them to a new tensor, or decline.

    Only the first write after each save has to be mended, since the others then go to its new
    tensor, as `relu(out)` does after `out = out + x`.
    """
    writings, found = seen_writings(case), []
    pairs = case.overwrite.pairs if isinstance(case.fault, Overwrite) else ()
    first = {min(pair.writes, key=lambda write: write.time).visit for pair in pairs if pair.writes}
    for writing in writings:
        try:
            found.append(mend(writing))
        except Declined:
            if writing.visit in first or not first:
                raise
    return found


def aliases_at(writing: Writing) -> list[tuple[Name, TensorInfo]]:
    """Return the variables that led to the written memory at the time of the write."""
    return writing.scope.aliases(writing.memory) if writing.scope else []


def require_no_recomputation(case: Case) -> None:
    for save in case.overwrite.saves if isinstance(case.fault, Overwrite) else ():
        if save.keeper == "checkpoint":
            raise Declined(
                "a checkpoint runs this code again during backward, and may then read the copy",
                at=save.visit.site,
            )


def require_grad_mode(node: ast.AST, frame: Frame) -> None:
    if switches := without_grad(node, frame):
        switch = frame.document.brief(switches[0])
        raise Declined(
            f"this line is under `{switch}`, where a new tensor may get no gradient", at=node
        )


def written_variable(site: Site, frame: Frame) -> ast.Name | None:
    """Return `x` for `x[0] += 1`, and for `activation(x)`."""
    target = written_by(site.node, frame)
    if target is None and isinstance(site.node, ast.Call) and site.node.args:
        target = site.node.args[0]
    match list(expressions.chain(target)):
        case [*_, ast.Name() as root]:
            return root
    return None


def plain_form(
    case: Case, site: Site, node: ast.AST | None = None, *, spelled: ast.Name | None = None
) -> PlainForm:
    """Spell a write out of place. The caller checks who else holds its target.

    The write is the one at `site`, or else `node`, which is yet to write to the same tensor.
    Where the edits repeat the target, they write `spelled` instead, if that is given.
    """
    node, document, frame = node or site.node, site.document, case.frame(site)
    target = written_by(node, frame)
    if node is None or target is None:
        raise Declined(
            "this line does not spell out the write, as `+=` or `.add_()` would", at=site
        )
    require_grad_mode(node, frame)
    if isinstance(node, ast.AugAssign):
        _require_same_dtype(case, site, [node.value])
        found = _plain_assignment(document, node, spelled or target)
        return PlainForm(found, target, is_assigned=True)
    if not isinstance(node, ast.Call):
        assigned = document.brief(target)
        raise Declined(f"assigning to `{assigned}` has no out-of-place form", at=node)
    if expressions.keyword(node, "out"):
        raise Declined("this call is told where to write, with `out=`", at=node)
    return _plain_calls(case, site, _last_of_chain(node, target, frame), target, spelled or target)


def plain_forms_after(case: Case, site: Site, variable: ast.expr) -> list[Edit]:
    """Spell the next writes to a variable out of place too, as far as they have such a form.

    They would otherwise overwrite the new tensor, which its operation may have saved.
    """
    frame, statement = case.frame(site), statement_of(site)
    block, found = site.document.block_of(statement), list[Edit]()
    writes = {site.document.statement_of(node): node for node, _ in later_writes(statement, frame)}
    for following in block[block.index(statement) + 1 :]:
        if following not in writes:
            break
        try:
            form = plain_form(case, site, writes[following])
        except Declined:
            break
        if ast.unparse(form.target) != ast.unparse(variable) or not form.is_assigned:
            break
        found += form.edits
    return found


def _last_of_chain(call: ast.Call, target: ast.expr, frame: Frame) -> ast.Call:
    """Return the last call of a chain like `x.sub_(a).div_(b)`, in which each writes to `x`."""
    document = frame.document
    while isinstance(outer := document.parent(document.parent(call) or call), ast.Call):
        if expressions.receiver(outer) is not call or written_by(outer, frame) is not target:
            break
        call = outer
    return call


def _plain_calls(
    case: Case, site: Site, last: ast.Call, target: ast.expr, assigned: ast.expr
) -> PlainForm:
    document, frame = site.document, case.frame(site)
    statement = document.statement_of(last)
    calls = [
        part
        for part in expressions.chain(last)
        if isinstance(part, ast.Call) and written_by(part, frame) is target
    ]
    operands = [each for call in calls for each in arguments_of(call) if each is not target]
    _require_same_dtype(case, site, operands)
    _require_contiguous(case, site)
    found = [_plain_call(call, frame) for call in calls]
    if not expressions.is_discarded(statement, last):
        holder = expressions.assigned_name(statement, last)
        is_assigned = holder is not None and ast.unparse(holder) == ast.unparse(target)
        return PlainForm(found, target, is_assigned)
    if not isinstance(assigned, ast.Name | ast.Attribute):
        written = document.brief(target)
        raise Declined(f"`{written}` is not a variable that could take the new tensor", at=last)
    assignment = edits.prefix(document, statement, f"{document.segment(assigned)} = ")
    return PlainForm([assignment, *found], target, is_assigned=True)


def _written_tensors(case: Case, site: Site) -> list[TensorInfo]:
    """Return the tensors of all variables that lie in a memory which `site` writes."""
    writings = (writing for writing in case.writings if writing.visit.site is site)
    return [tensor for writing in writings for _, tensor in aliases_at(writing)]


def _require_same_dtype(case: Case, site: Site, operands: list[ast.expr]) -> None:
    """In place, the result keeps the target's dtype; out of place, an operand may promote it."""
    frame = case.frame(site)
    if all(isinstance(value, Constant) for each in operands for value in frame.resolve(each)):
        return
    dtypes = _written_dtypes(case, site)
    numeric = dtypes - {"torch.bool"}
    if not dtypes or any(_may_widen(case, site, operands, dtype) for dtype in numeric):
        raise Declined("a new tensor may get another dtype than the written one has", at=site)


def _may_widen(case: Case, site: Site, operands: list[ast.expr], dtype: str) -> bool:
    """The run decides for what it computed. For all else, any dtype in the program counts."""
    has_run = all(site.document.statement_of(each) is site.statement for each in operands)
    if has_run and not any(expressions.has_part(each, ast.IfExp) for each in operands):
        return promotes(case.program, site, operands, dtype)
    return may_promote(case.program, dtype)


def _written_dtypes(case: Case, site: Site) -> set[str]:
    if tensors := _written_tensors(case, site):
        return {tensor.dtype for tensor in tensors}
    # A temporary has no name to ask, but one that takes part in a graph is of floating point.
    return {tensor.info.dtype for tensor in case.program.tensors if tensor.info.requires_grad}


def _require_contiguous(case: Case, site: Site) -> None:
    """Some plain forms lay their result out anew, and a later `view` may depend on the strides."""
    for tensor in _written_tensors(case, site):
        dimensions = zip(tensor.layout.shape, tensor.layout.stride, strict=True)
        strides = [stride for size, stride in dimensions if size > 1 and stride]
        if strides != sorted(strides, reverse=True):
            raise Declined(
                "the tensor or a view of it is not contiguous, "
                "and a new tensor may be laid out differently",
                at=site,
            )


def _plain_call(call: ast.Call, frame: Frame) -> Edit:
    document = frame.document
    if flag := expressions.keyword(call, "inplace"):
        return edits.remove_argument(document, call, flag)
    name, owner = expressions.called_name(call) or "", expressions.receiver(call)
    if owner is None:
        function = document.brief(call.func)
        raise Declined(f"the out-of-place form of `{function}` may not be imported", at=call)
    if not _has_plain_twin(name, owner, frame):
        raise Declined(f"`{name}` has no out-of-place form that is sure to do the same", at=call)
    end = edits.span(document, call.func)[1]
    return Edit(document, end - 1, end, "")


def _has_plain_twin(name: str, owner: ast.expr, frame: Frame) -> bool:
    if name in _NO_PLAIN_TWIN or name.startswith(_COMPARING):
        return False
    homes = (v.value if isinstance(v, Installed) else torch.Tensor for v in frame.resolve(owner))
    return all(hasattr(home, name[:-1]) and home is not torch.nn.init for home in homes)


def _plain_assignment(document: Document, node: ast.AugAssign, operand: ast.expr) -> list[Edit]:
    """Turn `y += 1` into `y = operand + 1`."""
    if type(node.op) not in _OPERATORS:
        raise Declined("inplace_magic does not rewrite `@=`", at=node)
    if expressions.has_part(node.target, ast.Call, ast.NamedExpr):
        raise Declined(f"the rewrite would run `{document.brief(node.target)}` twice", at=node)
    symbol, precedence = _OPERATORS[type(node.op)]
    target_end = edits.span(document, node.target)[1]
    value_start = edits.span(document, node.value)[0]
    sign = document.text.index(f"{symbol}=", target_end)
    after_sign = sign + len(symbol) + 1
    gap = " " if sign > target_end else ""
    plain = gap.join(["=", document.segment(operand), symbol])
    found = [Edit(document, sign, after_sign, plain)]
    is_wrapped = "(" in document.text[after_sign:value_start]
    if _precedence(node.value) <= precedence and not is_wrapped:
        found += edits.surround(document, node.value, "(", ")")
    return found


def _precedence(node: ast.expr) -> int:
    match node:
        case ast.BinOp(op=ast.MatMult()):
            return 6
        case ast.BinOp(op=op):
            return _OPERATORS[type(op)][1]
        case ast.UnaryOp(op=op):
            return 0 if isinstance(op, ast.Not) else 9
        case ast.Name() | ast.Attribute() | ast.Subscript() | ast.Call() | ast.Constant():
            return 9
    return 0
