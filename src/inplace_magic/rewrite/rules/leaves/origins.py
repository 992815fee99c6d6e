"""Finds what a piece of code is computed from: its expressions, its gradients and its leaves."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis import values
from inplace_magic.analysis.calls import is_grad, written_by
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.tensor_properties import without_grad
from inplace_magic.analysis.values import Value
from inplace_magic.model.objects import TensorObject, leaves_below
from inplace_magic.rewrite.case import Case
from inplace_magic.source import expressions
from inplace_magic.source.names import bindings_of, own_nodes

# These attributes and methods pass on the values or the shape of a tensor, but not its graph.
CUTTING = ("data", "detach", "item", "grad", "tolist", "numpy", *values.METADATA)


def parts_behind(tree: ast.AST, frame: Frame) -> Iterator[ast.AST]:
    """Yield the parts of `tree`, and those of all that is assigned to the variables in it."""
    seen: set[str] = set()
    waiting = [tree]
    while waiting:
        for node in ast.walk(waiting.pop()):
            yield node
            if isinstance(node, ast.Name) and node.id not in seen:
                seen.add(node.id)
                sources = _assigned_to(node.id, frame)
                waiting += [each for each in sources if isinstance(each, ast.expr | ast.AugAssign)]


def gradients_behind(case: Case, statement: ast.stmt, frame: Frame) -> Iterator[ast.AST]:
    """Yield the `.grad`s and `autograd.grad` calls behind `statement`, or behind its callers."""
    calls = [(call, caller) for call, caller, _ in case.program.callers(frame.body)]
    for tree, its_frame in [(statement, frame), *calls]:
        for node in parts_behind(tree, its_frame):
            is_attribute = isinstance(node, ast.Attribute) and node.attr == "grad"
            if is_attribute or is_grad_call(node, its_frame):
                yield node


def is_grad_call(node: ast.AST, frame: Frame) -> bool:
    return isinstance(node, ast.Call) and any(map(is_grad, frame.callees(node)))


def leaves_in(case: Case, tree: ast.AST, frame: Frame) -> frozenset[int]:
    """Return the leaves behind the tensors that `tree` computes with and the layers it calls."""
    targets = filter(None, (written_by(node, frame) for node in own_nodes(tree)))
    written = values.union(map(frame.resolve, targets))
    found: set[int] = set()
    for node in _expressions_with_graph(tree, frame):
        held, parent = frame.resolve(node), frame.document.parent(node)
        if isinstance(parent, ast.Call) and parent.func is node:
            found |= case.effects([parent], frame).forwards
        for value in held - written:
            found |= _leaves_of(value)
    return frozenset(found)


def leaves_behind(case: Case, tree: ast.AST, frame: Frame) -> frozenset[int]:
    """Return the leaves in `tree`, and those behind its variables that are yet to be computed."""
    found: set[int] = set()
    followed: set[str] = set()
    waiting = [tree]
    while waiting:
        current = waiting.pop()
        found |= leaves_in(case, current, frame)
        for node in _expressions_with_graph(current, frame):
            is_new_variable = isinstance(node, ast.Name) and node.id not in followed
            if is_new_variable and values.COMPUTED in frame.resolve(node):
                name = ast.unparse(node)
                followed.add(name)
                sources = _assigned_to(name, frame)
                waiting += [source for source in sources if not without_grad(source, frame)]
    return frozenset(found)


def _assigned_to(name: str, frame: Frame) -> list[ast.AST]:
    return [binding.source for binding in bindings_of(frame.body).get(name, ()) if binding.source]


def _expressions_with_graph(tree: ast.AST, frame: Frame) -> Iterator[ast.expr]:
    """Yield the expressions of `tree`, unless only their values or their shape get any further."""
    for node in own_nodes(tree):
        if isinstance(node, ast.expr) and not any(map(_cuts_graph, frame.document.ancestors(node))):
            yield node


def _cuts_graph(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in CUTTING
    return (expressions.called_name(node) or "").endswith("_like")


def _leaves_of(value: Value) -> frozenset[int]:
    if not isinstance(value, TensorObject):
        return frozenset()
    behind = leaves_below([value.node]) if value.node else frozenset()
    return behind | {value.info.memory} if value.info.is_plain_leaf else behind
