"""Questions about a call, answered from what it resolves to."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator

import torch
from torch import nn

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.dispatch import LayerCall, LibraryCall, Operation
from inplace_magic.analysis.frames import Callee, Frame, UserCall
from inplace_magic.analysis.values import Value
from inplace_magic.model.objects import OPAQUE, Constant, Instance, Method, UserFunction
from inplace_magic.source import expressions

# These methods of training frameworks only run backward, and pass its keywords on.
_BACKWARD = {"LightningModule": "manual_backward", "Fabric": "backward", "Accelerator": "backward"}


def is_backward(callee: Callee) -> bool:
    """Tell whether a call accumulates gradients, and takes `inputs` and `retain_graph`."""
    if not isinstance(callee, LibraryCall):
        return False
    is_method = callee.name == "backward" and callee.owner is values.COMPUTED
    is_framework = any(_BACKWARD.get(base) == callee.name for base in callee.owner_classes)
    return is_method or is_framework or callee.function is torch.autograd.backward


def is_grad(callee: Callee) -> bool:
    return isinstance(callee, LibraryCall) and callee.function is torch.autograd.grad


def written_by(node: ast.AST | None, frame: Frame) -> ast.expr | None:
    """Return the expression whose tensor the operation at `node` writes in place."""
    if not isinstance(node, ast.Call):
        return expressions.write_target(node)
    for callee in frame.callees(node):
        if not isinstance(callee, Operation):
            continue
        if out := expressions.keyword(node, "out"):
            return out.value
        if _writes_first_operand(node, callee, frame) and callee.operands:
            first = callee.operands[0]
            written_before = written_by(first, frame) if isinstance(first, ast.Call) else None
            return written_before or first  # `x.add_(1).mul_(2)` writes `x`
    return None


def _writes_first_operand(call: ast.Call, operation: Operation, frame: Frame) -> bool:
    flag = expressions.keyword(call, "inplace")
    if flag is not None and frame.resolve(flag.value) != {Constant(False)}:
        return True
    only_marks = operation.name in ("requires_grad_", "detach_")
    return expressions.is_in_place_name(operation.name) and not only_marks


def all_callees(call: ast.Call, frame: Frame) -> list[Callee]:
    """Return what `call` runs, and the hooks, submodules and callbacks that this may run."""
    direct = frame.callees(call)
    behind = [*_behind_object(call, frame), *_callbacks(call, frame)]
    if any(callee is None or isinstance(callee, LibraryCall) for callee in direct):
        behind += frame.frames.entered_by(call)
    return [*direct, *(callee for function in behind for callee in frame.calling(function))]


def _behind_object(call: ast.Call, frame: Frame) -> Iterator[Value]:
    for called in frame.resolve(call.func):
        if not isinstance(called, Instance):
            continue
        if not called.is_a(nn.Module):
            if called.is_a(functools.partial):
                yield called.attributes.get("func", OPAQUE)
        elif LayerCall(called) in frame.callees(call):
            yield from _behind_layer(called)
        else:
            yield from values.hooks(called)


def _behind_layer(layer: Instance) -> Iterator[Value]:
    """An installed `forward` may call any submodule, so yield their hooks and the user's ones."""
    for module in values.submodules(layer):
        yield from values.hooks(module)
        if module is not layer and module.user_class is not None:
            yield module


def _callbacks(call: ast.Call, frame: Frame) -> Iterator[Value]:
    for callee in frame.callees(call):
        is_installed = isinstance(callee, LibraryCall) and not torch_facts.only_reads(
            callee.function
        )
        if is_installed or callee is None:
            given = frame.resolve_all(expressions.arguments_of(call))
            yield from (value for value in given if isinstance(value, UserFunction | Method))


def user_frames(node: ast.AST, frame: Frame) -> list[Frame]:
    """Return the frames of the user's functions that `node` may run."""
    if isinstance(node, ast.Call):
        callees = all_callees(node, frame)
    else:
        methods = (value for value in _run_implicitly(node, frame) if isinstance(value, Method))
        callees = [callee for method in methods for callee in frame.calling(method)]
    return [callee.frame for callee in callees if isinstance(callee, UserCall)]


def _run_implicitly(node: ast.AST, frame: Frame) -> frozenset[Value]:
    """Look up a property, or the special methods behind indexing, `with` and iteration."""
    match node:
        case ast.Attribute() if getattr(frame.document.parent(node), "func", None) is not node:
            return frame.resolve(node)
        case ast.Subscript(owner, _, ast.Load()):
            names = ["__getitem__"]
        case ast.Subscript(owner):
            names = ["__setitem__"]
        case ast.withitem(owner):
            names = ["__enter__", "__exit__"]
        case ast.For(_, owner) | ast.comprehension(_, owner):
            names = ["__iter__", "__next__", "__getitem__"]
        case _:
            return frozenset()
    return frozenset(values.attribute(each, n) for each in frame.resolve(owner) for n in names)
