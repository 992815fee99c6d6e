"""`x += y` to `x = x + y`, `relu_` to `relu`, or a copy just before the write."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from inplace_magic.diagnose.faults import Fault
from inplace_magic.events import Site, Trace
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.edits import Candidate, CannotEdit, Edit
from inplace_magic.rewrite.liveness import can_rebind, is_needed, need_for_write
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
# Their plain forms mean something else, or take other arguments.
_NO_PLAIN_TWIN = ("bernoulli_", "resize_", "resize_as_", "detach_", "set_", "copy_")


def for_fault(fault: Fault, trace: Trace) -> Iterator[Candidate]:
    if not fault.writes or any(write.route != "counted" for write in fault.writes):
        return
    nodes = {write.visit.site.node: write.visit.site for write in fault.writes}
    found: list[Edit] = []
    is_sure = True
    for site in nodes.values():
        whole = site.statement
        if isinstance(whole, ast.AugAssign) and whole in nodes and site.node is not whole:
            continue  # `x[i] += y` stores its result back; the statement stands for both
        writes = [write for detail in trace.details(like=site) for write in detail.writes]
        writes += [write for write in fault.writes if write.visit.site is site]
        surveyed = [write for write in writes if write.scope]
        if not surveyed or not all(write.is_replaceable for write in surveyed):
            return
        changes, rebound = plain_form(site)
        if rebound and not can_rebind(site, rebound, surveyed[0].scope):
            return
        found += changes
        is_sure &= not any(is_needed(write, rebound) for write in surveyed)
    yield Candidate(
        tuple(found), "compute a new tensor instead of writing in place", is_sure=is_sure
    )


def copy_before_writing(fault: Fault) -> Iterator[Candidate]:
    """For when the saving line is out of reach, inside a library."""
    write = fault.writes[0] if fault.writes else None
    if write is None or write.route != "counted" or write.scope is None:
        return
    site = write.visit.site
    target = _written_variable(site)
    if target is None:
        return
    name = target.id
    whole = next((t for n, t in write.scope.aliases(write.memory) if n.path == name), None)
    if whole is None or whole.is_parameter or not can_rebind(site, target, write.scope):
        return
    for other in fault.writes:
        variable = _written_variable(other.visit.site)
        if other.visit.caller is not write.visit.caller or not variable or variable.id != name:
            return
    need = need_for_write(write.visit, write.scope, write.memory, whole.layout, target)
    saves_later = any(save.time > write.time for save in fault.saves)
    edit = edits.insert_before(site.document, _statement(site), f"{name} = {name}.clone()")
    yield Candidate(
        (edit,), f"write to a copy of `{name}`", is_sure=need == "no" and not saves_later
    )


def _written_variable(site: Site) -> ast.Name | None:
    parts = expressions.chain(expressions.write_target(site.node))
    return next((part for part in parts if isinstance(part, ast.Name)), None)


def plain_form(site: Site) -> tuple[list[Edit], ast.expr | None]:
    """The edits that make the write at `site` out of place, and the target they assign to."""
    node, document = site.node, site.document
    if isinstance(node, ast.AugAssign):
        return _plain_assignment(document, node), node.target
    target = expressions.write_target(node)
    if not isinstance(node, ast.Call) or target is None or expressions.keyword(node, "out"):
        raise CannotEdit
    # In `x.sub_(a).div_(b)`, each call writes to `x`.
    while True:
        parent = document.parent(document.parent(node) or node)
        if not isinstance(parent, ast.Call) or expressions.receiver(parent) is not node:
            break
        if not expressions.is_in_place_name(expressions.called_name(parent)):
            break
        node = parent
    calls = [
        call
        for call in expressions.chain(node)
        if isinstance(call, ast.Call) and expressions.write_target(call) is target
    ]
    changes = [_plain_call(document, call) for call in calls]
    statement = _statement(site)
    if not expressions.is_discarded(statement, node):
        return changes, None
    if not isinstance(target, ast.Name | ast.Attribute):
        raise CannotEdit
    return [edits.prefix(document, statement, f"{document.segment(target)} = "), *changes], target


def _statement(site: Site) -> ast.stmt:
    if site.statement is None:
        raise CannotEdit
    return site.statement


def _plain_call(document: Document, call: ast.Call) -> Edit:
    if flag := expressions.keyword(call, "inplace"):
        return edits.remove_argument(document, call, flag)
    name = expressions.called_name(call) or ""
    owner = expressions.receiver(call)
    home: object = torch.Tensor
    if owner is None or expressions.is_torch_module(owner):
        homes = {"torch": torch, "F": torch.nn.functional}
        home = homes.get(ast.unparse(owner)) if owner else None
    if name in _NO_PLAIN_TWIN or not hasattr(home, name[:-1]):
        raise CannotEdit
    end = edits.span(document, call.func)[1]
    return Edit(document, end - 1, end, "")


def _plain_assignment(document: Document, node: ast.AugAssign) -> list[Edit]:
    has_effects = expressions.has_part(node.target, ast.Call, ast.NamedExpr)
    if type(node.op) not in _OPERATORS or has_effects:
        raise CannotEdit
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
