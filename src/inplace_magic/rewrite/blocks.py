"""Statements that stand side by side: which one a visit ran under, and what each one calls."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from inplace_magic.diagnose.faults import Fault
from inplace_magic.diagnose.places import loop_between
from inplace_magic.events import Detail, Scope, Site, Trace, Visit
from inplace_magic.rewrite.edits import CannotEdit
from inplace_magic.source import expressions
from inplace_magic.source.document import Document


def statement_in(block: list[ast.stmt], visit: Visit) -> ast.stmt | None:
    """The statement of `block` during which `visit` happened."""
    for level in visit.chain():
        site = level.site
        if site.statement is not None:
            for node in (site.statement, *site.document.ancestors(site.statement)):
                if node in block and isinstance(node, ast.stmt):
                    return node
    return None


def own_block(site: Site) -> tuple[list[ast.stmt], int]:
    if site.statement is None:
        raise CannotEdit
    block = site.document.block_of(site.statement)
    return block, block.index(site.statement)


@dataclass
class Order:
    """A write and the backward that it spoils, as statements of one block."""

    document: Document
    block: list[ast.stmt]
    first: int
    last: int
    backward: int


def order_of(fault: Fault) -> Order:
    backward = fault.failure.backward
    for level in backward.visit.chain() if backward else ():
        block, index = own_block(level.site)
        found = [statement_in(block, write.visit) for write in fault.writes]
        if all(found) and not any(loop_between(write.visit, level) for write in fault.writes):
            indices = [block.index(statement) for statement in found if statement]
            if max(indices) < index:
                return Order(level.site.document, block, min(indices), max(indices), index)
    raise CannotEdit


def details_during(statements: list[ast.stmt], trace: Trace) -> list[Detail]:
    visits = (visit for site in trace.sites for visit in site.visits)
    return [visit.detail for visit in visits if visit.detail and statement_in(statements, visit)]


def depending_on(sources: Collection[ast.stmt | None], block: list[ast.stmt]) -> list[ast.stmt]:
    """`sources`, and each statement of `block` that reads a name computed from them."""
    found = []
    tainted: set[str] = set()
    for statement in block:
        if statement in sources or expressions.names_read(statement) & tainted:
            tainted |= expressions.names_bound(statement)
            found.append(statement)
    return found


def calls_of(statements: Iterable[ast.stmt], *names: str) -> Iterator[ast.Call]:
    for node in expressions.walk(*statements):
        if isinstance(node, ast.Call) and expressions.called_name(node) in names:
            yield node


def parameters_of(call: ast.Call, scope: Scope) -> frozenset[int] | None:
    """Those of `opt` in `opt.step()`, or in `scaler.step(opt)`."""
    owners = expressions.operands(call)
    return next((scope.nearby_parameters[o] for o in owners if o in scope.nearby_parameters), None)


def backward_call(site: Site) -> ast.Call:
    """A `.backward(...)` call that does not say yet which gradients it wants."""
    call = site.node
    if not isinstance(call, ast.Call) or expressions.called_name(call) != "backward":
        raise CannotEdit
    # `fabric.backward(loss)` and the like need not pass `inputs` on.
    if call.args or any(k.arg in ("inputs", None) for k in call.keywords):
        raise CannotEdit
    return call


def torch_import(site: Site, scope: Scope) -> list[str]:
    """The line, if any, that has to come before an edit at `site` may say `torch`."""
    return [] if site.namespace in scope.with_torch else ["import torch"]


def name_parameters(wanted: frozenset[int], scope: Scope, site: Site) -> str | None:
    """An expression for exactly these leaves, in the variables that `site` can see."""
    parts, left = [], set(wanted)
    for name, parameters in sorted(scope.modules, key=lambda module: -len(module[1])):
        if parameters and parameters <= left and name.visible_from(site) and "[" not in name.path:
            parts.append(f"*{name.code}.parameters()")
            left -= parameters
    for name, tensor in scope.tensors:
        is_named = name.visible_from(site) and "[" not in name.path and tensor.is_plain_leaf
        if tensor.memory in left and is_named:
            parts.append(name.code)
            left.remove(tensor.memory)
    if left or not 0 < len(parts) <= 4:
        return None
    is_one_module = len(parts) == 1 and parts[0].startswith("*")
    return f"list({parts[0][1:]})" if is_one_module else f"[{', '.join(parts)}]"
