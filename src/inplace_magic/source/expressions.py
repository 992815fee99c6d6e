"""Questions about the shape of the user's expressions."""

from __future__ import annotations

import ast
from collections.abc import Container, Iterator


def operands(node: ast.AST | None) -> list[ast.expr]:
    """Return the expressions whose values the operation at `node` receives."""
    return [part for operand in _direct_operands(node) for part in _unpacked(operand)]


def _direct_operands(node: ast.AST | None) -> list[ast.expr]:
    match node:
        case ast.Call(func, args, keywords):
            owner = [func.value] if isinstance(func, ast.Attribute) else []
            return [*owner, *args, *(each.value for each in keywords if each.arg)]
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right) | ast.Subscript(left, right):
            return [left, right]
        case ast.Attribute(value) | ast.UnaryOp(operand=value):
            return [value]
    return []


def _unpacked(node: ast.expr) -> Iterator[ast.expr]:
    if isinstance(node, ast.Tuple | ast.List):
        for element in node.elts:
            yield from _unpacked(element)
    elif not isinstance(node, ast.Constant | ast.Slice | ast.Starred):
        yield node


def receiver(node: ast.AST | None) -> ast.expr | None:
    """Return `x` for `x[i]`, `x.T` and `x.method()`."""
    match node:
        case ast.Subscript(value=value) | ast.Attribute(value=value):
            return value
        case ast.Call(func=ast.Attribute(value=value)):
            return value
    return None


def chain(node: ast.expr | None) -> Iterator[ast.expr]:
    """Yield `node`, its receiver, the receiver of that, and so on."""
    while node is not None:
        yield node
        node = receiver(node)


def root(node: ast.expr) -> ast.expr:
    """Return the start of a chain, which is `x` for `x.a[0].f()`."""
    return list(chain(node))[-1]


def root_name(node: ast.expr) -> str:
    """Return the variable that a chain starts from, or the empty string."""
    return getattr(root(node), "id", "")


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(each.value for each in call.keywords)]


def called_name(node: ast.AST | None) -> str | None:
    match node:
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
            return name
    return None


def keyword(node: ast.AST | None, name: str) -> ast.keyword | None:
    keywords = node.keywords if isinstance(node, ast.Call) else []
    return next((k for k in keywords if k.arg == name), None)


def is_true(argument: ast.keyword | None) -> bool:
    value = argument.value if argument else None
    return isinstance(value, ast.Constant) and value.value is True


def is_in_place_name(name: str | None) -> bool:
    return name is not None and name.endswith("_") and not name.endswith("__")


def write_target(node: ast.AST | None, modules: Container[str] = ()) -> ast.expr | None:
    """Return the expression that `node` writes in place, as far as its syntax shows.

    A call on one of the `modules`, as in `th.relu_(x)`, writes to its argument.
    """
    match node:
        case ast.AugAssign(target=target):
            return target
        case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            return node
        case ast.Call():
            return _written_by_call(node, modules)
    return None


def _written_by_call(call: ast.Call, modules: Container[str]) -> ast.expr | None:
    if out := keyword(call, "out"):
        return out.value
    is_in_place = is_in_place_name(called_name(call))
    owner = receiver(call)
    if is_in_place and owner and not is_in(owner, modules):
        return write_target(owner, modules) or owner
    if (is_in_place or is_true(keyword(call, "inplace"))) and call.args:
        return call.args[0]
    return None


def is_in(node: ast.expr, modules: Container[str]) -> bool:
    """Tell whether `node` is a dotted name that starts with one of the `modules`."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and node.id in modules


def walk(*trees: ast.AST) -> Iterator[ast.AST]:
    for tree in trees:
        yield from ast.walk(tree)


def start(node: ast.stmt | ast.expr) -> tuple[int, int]:
    """Return a key that orders statements, also where semicolons put several on one line."""
    return node.lineno, node.col_offset


def has_part(node: ast.AST, *classes: type[ast.AST]) -> bool:
    return any(isinstance(part, classes) for part in ast.walk(node))


def is_discarded(statement: ast.stmt | None, node: ast.AST | None) -> bool:
    """Tell whether `node` is the whole of `statement`, run for its effect alone."""
    return isinstance(statement, ast.Expr) and statement.value is node


def mentions_attribute(node: ast.AST, *names: str) -> bool:
    return any(isinstance(n, ast.Attribute) and n.attr in names for n in ast.walk(node))


def assigned_name(statement: ast.stmt | None, value: ast.AST | None) -> ast.expr | None:
    """Return the target that `statement` binds `value` to, also inside `a, b = x, y`."""
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            target = next((t for t, v in zip(targets, values, strict=False) if v is value), None)
        case (
            ast.Assign(targets=[target, *_], value=whole)
            | ast.AnnAssign(target=target, value=whole)
        ) if whole is value:
            pass
        case _:
            return None
    return target if isinstance(target, ast.Name | ast.Attribute | ast.Tuple) else None
