"""Questions about a call, answered from what it resolves to."""

from __future__ import annotations

import ast

import torch

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.callees import (
    Callee,
    LibraryCall,
    Operation,
    UserCall,
    calling,
    indirect_callees,
)
from inplace_magic.analysis.frames import Frame
from inplace_magic.model.objects import Constant, Instance, Method
from inplace_magic.source import expressions

# Methods of training frameworks that only run backward, and pass its keywords on.
_BACKWARD = {"LightningModule": "manual_backward", "Fabric": "backward", "Accelerator": "backward"}


def is_backward(callee: Callee) -> bool:
    """A call that accumulates gradients, and takes `inputs` and `retain_graph`."""
    if not isinstance(callee, LibraryCall):
        return False
    is_method = callee.name == "backward" and callee.owner is values.COMPUTED
    is_framework = any(_BACKWARD.get(base) == callee.name for base in owner_classes(callee))
    return is_method or is_framework or callee.function is torch.autograd.backward


def is_grad(callee: Callee) -> bool:
    return isinstance(callee, LibraryCall) and callee.function is torch.autograd.grad


def written_by(node: ast.AST | None, frame: Frame) -> ast.expr | None:
    """The expression whose tensor the operation at `node` writes in place."""
    if not isinstance(node, ast.Call):
        return expressions.write_target(node)
    for callee in frame.callees(node):
        if isinstance(callee, Operation):
            if out := expressions.keyword(node, "out"):
                return out.value
            flag = expressions.keyword(node, "inplace")
            is_flagged = flag is not None and frame.resolve(flag.value) != {Constant(False)}
            is_marking = callee.name in ("requires_grad_", "detach_")
            is_writing = is_flagged or (torch_facts.is_in_place(callee.name) and not is_marking)
            if is_writing and callee.operands:
                first = callee.operands[0]
                return (isinstance(first, ast.Call) and written_by(first, frame)) or first
    return None


def user_frames(node: ast.AST, frame: Frame) -> list[Frame]:
    """The user's functions that `node` may run."""
    if isinstance(node, ast.Call):
        callees = [*frame.callees(node), *indirect_callees(frame, node)]
    else:
        callees = [c for method in _unwritten(node, frame) for c in calling(frame, method, None)]
    return [callee.frame for callee in callees if isinstance(callee, UserCall)]


def _unwritten(node: ast.AST, frame: Frame) -> list[Method]:
    """Properties, and the special methods behind indexing, `with` and iteration."""
    match node:
        case ast.Attribute() if getattr(frame.document.parent(node), "func", None) is not node:
            return [value for value in frame.resolve(node) if isinstance(value, Method)]
        case ast.Subscript(owner, _, ast.Load()):
            names = ["__getitem__"]
        case ast.Subscript(owner):
            names = ["__setitem__"]
        case ast.withitem(owner):
            names = ["__enter__", "__exit__"]
        case ast.For(_, owner) | ast.comprehension(_, owner):
            names = ["__iter__", "__next__", "__getitem__"]
        case _:
            return []
    found = values.union(values.attribute(each, n) for each in frame.resolve(owner) for n in names)
    return [value for value in found if isinstance(value, Method)]


def owner_classes(callee: LibraryCall) -> list[str]:
    return (
        [base.__name__ for base in callee.owner.bases] if isinstance(callee.owner, Instance) else []
    )
