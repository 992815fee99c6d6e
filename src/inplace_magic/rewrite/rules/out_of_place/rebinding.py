"""Edits that send a write to a new tensor, and the evidence that nobody would miss it."""

from __future__ import annotations

import ast
from collections.abc import Collection

import torch

from inplace_magic.analysis.calls import written_by
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.kinds import may_promote, without_grad
from inplace_magic.analysis.treatments import arguments_of
from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.model.events import Site
from inplace_magic.model.objects import Constant, Installed
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.case import Case, Writing, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.source import expressions
from inplace_magic.source.document import Document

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
# Their plain forms mean something else, take other arguments, or give booleans.
_NO_PLAIN_TWIN = ("bernoulli_", "resize_", "resize_as_", "detach_", "set_", "copy_", "float_power_")
_COMPARING = ("eq", "ne_", "lt", "le_", "gt", "ge_", "greater", "less", "not_equal", "logical")


def was_held_only_by(writing: Writing, site: Site, holders: Collection[str]) -> bool:
    """Whether the run agrees: no other name, in or above the frame of `site`, led to the memory."""
    for name, _ in writing.scope.aliases(writing.memory) if writing.scope else ():
        is_own = (
            name.root in holders
            and name.visible_from(site)
            and name.is_global != bool(site.function)
        )
        if not (is_own or (not name.is_global and name.level > site.level)):
            return False
    return True


def require_no_recomputation(case: Case) -> None:
    """A checkpoint reads the variable again, whichever tensor it then holds."""
    if isinstance(case.fault, Overwrite) and any(
        s.keeper == "checkpoint" for s in case.overwrite.saves
    ):
        raise Declined


def written_variable(site: Site, frame: Frame) -> ast.Name | None:
    """`x` in `x[0] += 1`, and in `activation(x)`."""
    target = written_by(site.node, frame)
    if target is None and isinstance(site.node, ast.Call) and site.node.args:
        target = site.node.args[0]
    root = list(expressions.chain(target))[-1:]
    return root[0] if root and isinstance(root[0], ast.Name) else None


def plain_form(case: Case, site: Site) -> tuple[list[Edit], ast.expr, bool]:
    """The edits that make the write at `site` out of place, its target, and if that is assigned."""
    node, document, frame = site.node, site.document, case.frame(site)
    target = written_by(node, frame)
    if node is None or target is None or without_grad(node, frame):
        raise Declined
    if isinstance(node, ast.AugAssign):
        _require_same_type(case, site, [node.value])
        return _plain_assignment(document, node), target, True
    if not isinstance(node, ast.Call) or expressions.keyword(node, "out"):
        raise Declined
    # In `x.sub_(a).div_(b)`, each call writes to `x`.
    while isinstance(outer := document.parent(document.parent(node) or node), ast.Call):
        if expressions.receiver(outer) is not node or written_by(outer, frame) is not target:
            break
        node = outer
    calls = [
        c
        for c in expressions.chain(node)
        if isinstance(c, ast.Call) and written_by(c, frame) is target
    ]
    _require_same_type(
        case, site, [a for call in calls for a in arguments_of(call) if a is not target]
    )
    _require_contiguous(case, site)
    changes = [_plain_call(call, frame) for call in calls]
    statement = statement_of(site)
    if not expressions.is_discarded(statement, node):
        return changes, target, False
    if not isinstance(target, ast.Name | ast.Attribute):
        raise Declined
    return (
        [edits.prefix(document, statement, f"{document.segment(target)} = "), *changes],
        target,
        True,
    )


def _require_same_type(case: Case, site: Site, operands: list[ast.expr]) -> None:
    """In place, the result keeps the target's dtype; out of place, an operand may promote it."""
    frame = case.frame(site)
    if all(isinstance(value, Constant) for each in operands for value in frame.resolve(each)):
        return
    writings = [each for each in case.writings if each.visit.site is site]
    held = (each.scope.aliases(each.memory) for each in writings if each.scope)
    dtypes = {tensor.dtype for aliases in held for _, tensor in aliases}
    # A temporary has no name to ask, but one that takes part in a graph is of floating point.
    dtypes = dtypes or {t.info.dtype for t in case.program.tensors if t.info.requires_grad}
    if not dtypes or any(may_promote(case.program, each) for each in dtypes - {"torch.bool"}):
        raise Declined


def _require_contiguous(case: Case, site: Site) -> None:
    """Some plain forms lay their result out anew, and a later `view` may depend on the strides."""
    scopes = ((w.scope, w.memory) for w in case.writings if w.visit.site is site and w.scope)
    for _, tensor in (pair for scope, memory in scopes for pair in scope.aliases(memory)):
        strides = [step for n, step in zip(*tensor.layout[1:3], strict=True) if n > 1 and step]
        if strides != sorted(strides, reverse=True):
            raise Declined


def _plain_call(call: ast.Call, frame: Frame) -> Edit:
    document = frame.document
    if flag := expressions.keyword(call, "inplace"):
        return edits.remove_argument(document, call, flag)
    name, owner = expressions.called_name(call) or "", expressions.receiver(call)
    if owner is None or name in _NO_PLAIN_TWIN or name.startswith(_COMPARING):
        raise Declined
    homes = (v.value if isinstance(v, Installed) else torch.Tensor for v in frame.resolve(owner))
    if not all(hasattr(home, name[:-1]) and home is not torch.nn.init for home in homes):
        raise Declined
    end = edits.span(document, call.func)[1]
    return Edit(document, end - 1, end, "")


def _plain_assignment(document: Document, node: ast.AugAssign) -> list[Edit]:
    has_effects = expressions.has_part(node.target, ast.Call, ast.NamedExpr)
    if type(node.op) not in _OPERATORS or has_effects:
        raise Declined
    symbol, strength = _OPERATORS[type(node.op)]
    target_end = edits.span(document, node.target)[1]
    value_start = edits.span(document, node.value)[0]
    sign = document.text.index(f"{symbol}=", target_end)
    after_sign = sign + len(symbol) + 1
    gap = " " * (sign > target_end)
    plain = gap.join(["=", document.segment(node.target), symbol])
    changes = [Edit(document, sign, after_sign, plain)]
    is_wrapped = "(" in document.text[after_sign:value_start]
    if _strength(node.value) <= strength and not is_wrapped:
        changes += edits.surround(document, node.value, "(", ")")
    return changes


def _strength(node: ast.expr) -> int:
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
