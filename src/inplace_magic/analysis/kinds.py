"""What kind of value an expression has on every path: a tensor at all, and of which dtype."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator

import torch

from inplace_magic.analysis import values
from inplace_magic.analysis.callees import Operation
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.program import Program
from inplace_magic.model.objects import Constant
from inplace_magic.source.document import Function
from inplace_magic.source.names import defaults_of, own_nodes

_BOOL = "torch.bool"
_CASTS = {
    **{name: str(getattr(torch, name)) for name in ("float", "double", "half", "bfloat16")},
    **{name: str(getattr(torch, name)) for name in ("long", "int", "short")},
    **{"byte": "torch.uint8", "from_numpy": None, "as_tensor": None, "type": None},
}
_GRAD_OFF = (torch.no_grad, torch.inference_mode, torch.set_grad_enabled)


def is_always_tensor(node: ast.expr, frame: Frame) -> bool:
    """For an expression that was seen to be one. A gate may default to 1.0, a state to None."""
    match node:
        case ast.IfExp(_, first, second):
            return is_always_tensor(first, frame) and is_always_tensor(second, frame)
        case ast.Name() | ast.Attribute() if _is_guarded(node, frame):
            return True
        case ast.Name() | ast.Attribute() if (value := _just_assigned(node, frame)) is not None:
            return is_always_tensor(value, frame)
        case ast.Name(name) if isinstance(frame.body, Function):
            if isinstance(defaults_of(frame.body).get(name), ast.Constant | ast.UnaryOp):
                return False
        case ast.Attribute(attr=name):
            assignments = (n for n in ast.walk(frame.document.tree) if isinstance(n, ast.Assign))
            resets = (each for each in assignments if isinstance(each.value, ast.Constant))
            if any(getattr(t, "attr", None) == name for each in resets for t in each.targets):
                return False
    return not any(isinstance(value, Constant) for value in frame.resolve(node))


def _is_guarded(node: ast.expr, frame: Frame) -> bool:
    child: ast.AST = node
    for parent in frame.document.ancestors(node):
        match parent:
            case ast.If(ast.Compare(left, [test])) | ast.IfExp(ast.Compare(left, [test])):
                if _is_same(left, node) and isinstance(test, ast.Is | ast.IsNot):
                    branch = parent.body if isinstance(test, ast.IsNot) else parent.orelse
                    if child in (branch if isinstance(branch, list) else [branch]):
                        return True
        child = parent
    return False


def _just_assigned(node: ast.expr, frame: Frame) -> ast.expr | None:
    """The value that the nearest earlier statement of the same block, or one around it, gave."""
    document, text = frame.document, ast.unparse(node)
    for statement in document.ancestors(node):
        if isinstance(statement, Function):
            break
        if not isinstance(statement, ast.stmt):
            continue
        block = document.block_of(statement)
        repeated = [statement] if isinstance(statement, ast.For | ast.While) else []
        for earlier in [*repeated, *reversed(block[: block.index(statement)])]:
            if text not in _stored(earlier):
                continue
            match earlier:
                case ast.Assign(value=value) | ast.AugAssign(value=value):
                    return value
                case ast.If(ast.Compare(left, [ast.Is()]), [ast.Assign(value=value)], []):
                    return value if _is_same(left, node) else None  # fills in for None
            return None
    return None


@functools.lru_cache(maxsize=4096)
def _stored(statement: ast.stmt) -> frozenset[str]:
    targets = (n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", None), ast.Store))
    return frozenset(map(ast.unparse, targets))


def _is_same(first: ast.AST, second: ast.AST) -> bool:
    return ast.unparse(first) == ast.unparse(second)


def may_promote(program: Program, dtype: str) -> bool:
    """Whether any dtype in the program, in any branch, could widen a result of this one."""
    found: set[str | None] = {tensor.info.dtype for tensor in program.tensors}
    for frame in program.frames:
        for node in own_nodes(*frame.statements):
            found.update(_dtypes(node, frame))
    is_real = _is_real_number(dtype)
    if not is_real:
        found.add("torch.int64")  # what `arange`, `argmax` and the like give
    return any(name is None or _is_real_number(name) == is_real for name in found - {dtype, _BOOL})


def _is_real_number(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def _dtypes(node: ast.AST, frame: Frame) -> Iterator[str | None]:
    """Those that `node` brings in. None stands for any."""
    for value in frame.resolve(node) if isinstance(node, ast.Attribute | ast.Name) else ():
        if isinstance(value, Constant) and isinstance(value.value, torch.dtype):
            yield str(value.value)
        elif values.is_a(value, torch.dtype):
            yield None
    for callee in frame.callees(node) if isinstance(node, ast.Call) else ():
        if isinstance(callee, Operation) and callee.name in _CASTS:
            yield _CASTS[callee.name]
        elif torch.autocast in getattr(getattr(callee, "function", None), "__mro__", ()):
            yield None


def without_grad(node: ast.AST, frame: Frame) -> list[ast.expr]:
    """The `with` items and decorators around `node`, in its function, that turn grad mode off."""
    found: list[ast.expr] = []
    for parent in frame.document.ancestors(node):
        found += [item.context_expr for item in getattr(parent, "items", ())]
        found += getattr(parent, "decorator_list", ())
        if isinstance(parent, Function):
            break
    return [each for each in found if frame.refers_to(getattr(each, "func", each), *_GRAD_OFF)]
