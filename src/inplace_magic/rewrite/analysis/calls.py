"""Questions about a call, answered from what it resolves to."""

from __future__ import annotations

import ast

import torch

from inplace_magic.objects import Constant, Instance
from inplace_magic.rewrite.analysis import torch_facts, values
from inplace_magic.rewrite.analysis.callees import (
    Callee,
    LibraryCall,
    Operation,
    UserCall,
    indirect_callees,
)
from inplace_magic.rewrite.analysis.frames import Frame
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


def user_frames(call: ast.Call, frame: Frame) -> list[Frame]:
    callees = (*frame.callees(call), *indirect_callees(frame, call))
    return [callee.frame for callee in callees if isinstance(callee, UserCall)]


def owner_classes(callee: LibraryCall) -> list[str]:
    return (
        [base.__name__ for base in callee.owner.bases] if isinstance(callee.owner, Instance) else []
    )
