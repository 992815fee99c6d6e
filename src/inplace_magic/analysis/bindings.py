"""Where a function, or a top level, gives its names a value."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from inplace_magic.source.document import Function

Body = Function | ast.Module


@dataclass(frozen=True)
class Binding:
    source: ast.AST | None  # an expression, a definition or an import
    is_element: bool = False  # of `source`, as in a loop
    position: tuple[int, ...] = ()  # within the unpacked value

    @property
    def is_update(self) -> bool:
        return isinstance(self.source, ast.AugAssign)


def own_nodes(*trees: ast.AST) -> Iterator[ast.AST]:
    """Innermost first, in the order of evaluation, without the bodies of definitions."""
    for tree in trees:
        if isinstance(tree, ast.Assign):
            yield from own_nodes(tree.value, *tree.targets)
        elif not isinstance(tree, Function | ast.ClassDef):
            yield from own_nodes(*ast.iter_child_nodes(tree))
        yield tree


@functools.lru_cache(maxsize=512)
def statements_of(body: Body) -> list[ast.stmt]:
    return [ast.Return(body.body)] if isinstance(body, ast.Lambda) else body.body


def parameters_of(body: Body) -> list[str]:
    if isinstance(body, ast.Module):
        return []
    given = body.args
    every = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
    return [argument.arg for argument in every if argument]


def defaults_of(function: Function) -> dict[str, ast.expr]:
    given = function.args
    pairs = [
        *zip(reversed([*given.posonlyargs, *given.args]), reversed(given.defaults), strict=False),
        *zip(given.kwonlyargs, given.kw_defaults, strict=True),
    ]
    return {argument.arg: default for argument, default in pairs if default}


@functools.lru_cache(maxsize=512)
def bindings_of(body: Body) -> dict[str, list[Binding]]:
    """Names that are declared `global` or `nonlocal` are left out."""
    found: dict[str, list[Binding]] = {}
    declared: set[str] = set()

    def bind(target: ast.AST | None, binding: Binding) -> None:
        match target:
            case ast.Name(name):
                found.setdefault(name, []).append(binding)
            case ast.Tuple(parts) | ast.List(parts):
                for index, part in enumerate(parts):
                    position = (*binding.position, index)
                    bind(part, Binding(binding.source, binding.is_element, position))
            case ast.Starred(inner):
                bind(inner, Binding(binding.source, binding.is_element, binding.position[:-1]))

    for node in own_nodes(*statements_of(body)):
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    bind(target, Binding(value))
            case ast.AnnAssign(target, value=value) | ast.NamedExpr(target, value) if value:
                bind(target, Binding(value))
            case ast.AugAssign(target):
                bind(target, Binding(node))
            case ast.For(target, source) | ast.comprehension(target, source):
                bind(target, Binding(source, is_element=True))
            case ast.withitem(source, target):
                bind(target, Binding(source))
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                bind(ast.Name(name), Binding(node))
            case ast.Import(names) | ast.ImportFrom(names=names):
                for alias in names:
                    bind(ast.Name(alias.asname or alias.name.partition(".")[0]), Binding(node))
            case ast.Global(names) | ast.Nonlocal(names):
                declared.update(names)
    if isinstance(body, ast.Module):
        return found
    return {name: bound for name, bound in found.items() if name not in declared}


def is_local(name: str, body: Body) -> bool:
    """Whether assigning to `name` there changes the variable that reading it finds."""
    return isinstance(body, ast.Module) or name in bindings_of(body) or name in parameters_of(body)
