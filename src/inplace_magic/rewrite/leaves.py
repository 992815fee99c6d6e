"""Fixes for a write to a leaf: `no_grad` for an update, a new tensor for a forward pass."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from inplace_magic.events import Refusal, Scope
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import own_block, torch_import
from inplace_magic.rewrite.edits import Candidate, CannotEdit
from inplace_magic.source import expressions

_NO_GRAD = "with torch.no_grad():"
_FILLING = ("zero_", "fill_", "normal_", "uniform_", "copy_")


def is_outside_forward(refusal: Refusal) -> bool:
    """Whether the write is a parameter update or an initialisation."""
    statement, target = refusal.visit.site.statement, refusal.target
    if statement is None or target is None or not refusal.is_leaf:
        return False
    if expressions.mentions_attribute(statement, "grad"):
        # As in meta-learning: a gradient with a graph of its own is there to be trained through.
        asks = (expressions.keyword(node, "create_graph") for node in ast.walk(statement))
        return not (refusal.gradient_has_graph or any(asks))
    if has_graph_operand(refusal):
        return False
    functions = [visit.site.function for visit in refusal.visit.chain()]
    if any(function.endswith("forward") for function in functions):
        return False
    return refusal.has_gradient or target.is_parameter or _is_filling(statement, refusal)


def has_graph_operand(refusal: Refusal) -> bool:
    """Whether the written value comes from something that gradients should reach."""
    site, target, scope = refusal.visit.site, refusal.target, refusal.scope
    assert site.statement is not None and target is not None
    own = {target.memory, *refusal.own_results}
    for node in ast.walk(site.statement):
        if not isinstance(node, ast.expr):
            continue
        tensor = scope.nearby_tensors.get(node)
        parent = site.document.parent(node)
        is_cut = isinstance(parent, ast.Attribute) and parent.attr in ("data", "detach", "shape")
        is_other = tensor and tensor.requires_grad and tensor.memory not in own
        # Copying one parameter into another ties or averages weights; it trains neither.
        if is_other and tensor and not is_cut and not (tensor.is_parameter and target.is_parameter):
            return True
        is_called = isinstance(parent, ast.Call) and parent.func is node
        if is_called and scope.nearby_parameters.get(node):
            return True
    return False


def _is_filling(statement: ast.stmt, refusal: Refusal) -> bool:
    """Sets values without reading the old ones, in a tensor that the user made as a leaf."""
    called = expressions.called_name(refusal.visit.site.node)
    sets = isinstance(statement, ast.Assign) or called in _FILLING
    return sets and not (refusal.made_leaf and refusal.made_leaf[1])


def no_grad(refusal: Refusal) -> Iterator[Candidate]:
    site, scope = refusal.visit.site, refusal.scope
    document = site.document
    block, index = own_block(site)
    runs = itertools.groupby(block[index:], lambda s: s is block[index] or _updates(s, scope))
    groups = [list(run) for writes, run in runs if writes]
    try:
        for group in groups:
            edits.line_range(document, group[0], group[-1])
    except CannotEdit:  # `for p in parameters: p -= ...` on one line
        parent = document.parent(block[index])
        if not isinstance(parent, ast.For) or parent.lineno != block[index].lineno:
            raise
        groups = [[parent]]
    found = [edits.put_under(document, groups[0], *torch_import(site, scope), _NO_GRAD)]
    found += [edits.put_under(document, group, _NO_GRAD) for group in groups[1:]]
    yield Candidate(
        tuple(found),
        "make the change under `torch.no_grad()`",
        "Values are as written; the change itself is not part of any gradient.",
    )


def _updates(statement: ast.stmt, scope: Scope) -> bool:
    node: ast.AST = statement
    if isinstance(statement, ast.Expr):
        node = statement.value
    elif isinstance(statement, ast.Assign):
        node = statement.targets[0]
    target = expressions.write_target(node)
    if (
        target is None
        or isinstance(node, ast.Attribute)
        or expressions.called_name(node) == "requires_grad_"
    ):
        return False
    tensors = [scope.nearby_tensors.get(part) for part in expressions.chain(target)]
    is_leaf = any(tensor and tensor.is_plain_leaf for tensor in tensors)
    operands = (scope.nearby_tensors.get(n) for n in ast.walk(statement) if isinstance(n, ast.expr))
    has_graph = any(t and t.requires_grad and not t.is_plain_leaf for t in operands)
    return is_leaf and not has_graph and not expressions.mentions_attribute(target, "grad", "data")
