"""What holds for an expression on every path: that it is a tensor, its dtype, its grad mode."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

import torch

from inplace_magic.analysis import values
from inplace_magic.analysis.dispatch import Operation
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.program import Program
from inplace_magic.model.objects import Constant
from inplace_magic.model.timeline import Site
from inplace_magic.source.document import Function
from inplace_magic.source.names import defaults_of, own_nodes, paths_stored

_BOOL = "torch.bool"
_CASTS = {
    **{name: str(getattr(torch, name)) for name in ("float", "double", "half", "bfloat16")},
    **{name: str(getattr(torch, name)) for name in ("long", "int", "short")},
    **{"byte": "torch.uint8", "from_numpy": None, "as_tensor": None, "type": None},
}
_GRAD_OFF = (torch.no_grad, torch.inference_mode, torch.set_grad_enabled)


def is_always_tensor(node: ast.expr, frame: Frame) -> bool:
    """Tell whether an expression that was seen to be a tensor is one on every path.

    It need not be: a gate may default to 1.0, and a state may start as None.
    """
    if isinstance(node, ast.IfExp):
        return is_always_tensor(node.body, frame) and is_always_tensor(node.orelse, frame)
    if isinstance(node, ast.Name | ast.Attribute):
        if _is_guarded(node, frame):
            return True
        if value := _just_assigned(node, frame):
            return is_always_tensor(value, frame)
        if _has_constant_default(node, frame) or _is_reset_to_constant(node, frame):
            return False
    return not any(isinstance(value, Constant) for value in frame.resolve(node))


def _has_constant_default(node: ast.expr, frame: Frame) -> bool:
    if not isinstance(node, ast.Name) or not isinstance(frame.body, Function):
        return False
    return isinstance(defaults_of(frame.body).get(node.id), ast.Constant | ast.UnaryOp)


def _is_reset_to_constant(node: ast.expr, frame: Frame) -> bool:
    """Tell whether the document assigns a constant to any attribute of this name."""
    if not isinstance(node, ast.Attribute):
        return False
    assignments = (each for each in ast.walk(frame.document.tree) if isinstance(each, ast.Assign))
    resets = (each for each in assignments if isinstance(each.value, ast.Constant))
    targets = (target for reset in resets for target in reset.targets)
    return any(getattr(target, "attr", None) == node.attr for target in targets)


def _is_guarded(node: ast.expr, frame: Frame) -> bool:
    """Tell whether `node` is in the branch of an `is None` test in which it is not None."""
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
    """Return the value that the latest assignment to `node` gave it, if that is certain."""
    text = ast.unparse(node)
    storing = (each for each in _statements_before(node, frame) if text in paths_stored(each))
    match next(storing, None):
        case ast.Assign(value=value) | ast.AugAssign(value=value):
            return value
        case ast.If(ast.Compare(left, [ast.Is()]), [ast.Assign(value=value)], []):
            return value if _is_same(left, node) else None  # it fills in for None
    return None


def _statements_before(node: ast.expr, frame: Frame) -> Iterator[ast.stmt]:
    """Yield what its function may have run before `node`, latest first."""
    for statement in frame.document.ancestors(node):
        if isinstance(statement, Function):
            return
        if isinstance(statement, ast.For | ast.While):
            yield statement  # an earlier pass has run all of it
        if isinstance(statement, ast.stmt):
            block = frame.document.block_of(statement)
            yield from reversed(block[: block.index(statement)])


def _is_same(first: ast.AST, second: ast.AST) -> bool:
    return ast.unparse(first) == ast.unparse(second)


def promotes(program: Program, site: Site, operands: Iterable[ast.expr], dtype: str) -> bool:
    """Tell whether an operand of the write at `site` was seen to widen a result of `dtype`."""
    own = getattr(torch, dtype.removeprefix("torch."))
    for operand in operands:
        for name in _dtypes_in_run(program, site.node, operand):
            if torch.promote_types(own, getattr(torch, name.removeprefix("torch."))) != own:
                return True
    return False


def _dtypes_in_run(program: Program, operation: ast.AST | None, operand: ast.expr) -> set[str]:
    """Return the dtypes that `operand` had, or else those of all that it was computed from."""
    evidence = program.evidence
    around = evidence.details_at(operation) if operation else ()
    found = {detail.values[operand].dtype for detail in around if operand in detail.values}
    found |= {detail.result.dtype for detail in evidence.details_at(operand) if detail.result}
    return found or _dtypes_on_the_way(program, operand)


def _dtypes_on_the_way(program: Program, operand: ast.expr) -> set[str]:
    evidence = program.evidence
    sites = [site for node in ast.walk(operand) for site in evidence.sites_at(node)]
    for site in sites:  # The list grows, by what each call has run.
        sites += [each for each in evidence.sites_under(site.node) if each.caller is site]
    details = [visit.detail for site in sites for visit in site.visits if visit.detail]
    tensors = (each for detail in details for each in (detail.result, *detail.values.values()))
    return {tensor.dtype for tensor in tensors if tensor}


def may_promote(program: Program, dtype: str) -> bool:
    """Tell whether any dtype in the program, in any branch, could widen a result of this one."""
    # None stands for a dtype that is not known.
    found: set[str | None] = {tensor.info.dtype for tensor in program.tensors}
    for frame in program.frames:
        for node in own_nodes(*frame.statements):
            found.update(_dtypes_named(node, frame), _dtypes_cast_to(node, frame))
    is_real = _is_real_number(dtype)
    if not is_real:
        found.add("torch.int64")  # what `arange`, `argmax` and the like give
    return any(name is None or _is_real_number(name) == is_real for name in found - {dtype, _BOOL})


def _is_real_number(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def _dtypes_named(node: ast.AST, frame: Frame) -> Iterator[str | None]:
    for value in frame.resolve(node) if isinstance(node, ast.Attribute | ast.Name) else ():
        if isinstance(value, Constant) and isinstance(value.value, torch.dtype):
            yield str(value.value)
        elif values.is_a(value, torch.dtype):
            yield None


def _dtypes_cast_to(node: ast.AST, frame: Frame) -> Iterator[str | None]:
    for callee in frame.callees(node) if isinstance(node, ast.Call) else ():
        if isinstance(callee, Operation) and callee.name in _CASTS:
            yield _CASTS[callee.name]
        elif torch.autocast in getattr(getattr(callee, "function", None), "__mro__", ()):
            yield None


def without_grad(node: ast.AST, frame: Frame) -> list[ast.expr]:
    """Return the `with` items and decorators in its function that turn grad off for `node`."""
    found: list[ast.expr] = []
    for parent in frame.document.ancestors(node):
        found += [item.context_expr for item in getattr(parent, "items", ())]
        found += getattr(parent, "decorator_list", ())
        if isinstance(parent, Function):
            break
    return [each for each in found if frame.refers_to(getattr(each, "func", each), *_GRAD_OFF)]
