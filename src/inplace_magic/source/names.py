"""The one analysis of which names code reads and binds. It goes by syntax alone.

The `names_*` functions look at all the text of a tree, nested definitions included. `free_names`
and `bindings_of` respect scopes.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from inplace_magic.source.document import Function

Body = Function | ast.Module  # code with variables of its own


def is_load(node: ast.AST | None) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def is_store(node: ast.AST | None) -> bool:
    """Tell whether `node` is assigned to, as `x`, `x.a` and `x[i]` are on the left of `=`."""
    return isinstance(getattr(node, "ctx", None), ast.Store)


def loads(tree: ast.AST) -> list[ast.Name]:
    """Return each place where `tree` evaluates a name. The target of `+=` is not one."""
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name) and is_load(node)]


def names_read(*trees: ast.AST) -> set[str]:
    """Return the names whose value is used, which includes `x` in `x += 1`."""
    return {name for tree in trees for name in _uses(tree).loaded | _uses(tree).updated}


def names_bound(*trees: ast.AST) -> set[str]:
    """Return the names that are assigned to, also by `+=`, but not by `def` or `import`."""
    return {name for tree in trees for name in _uses(tree).rebound | _uses(tree).updated}


def names_rebound(*trees: ast.AST) -> set[str]:
    """Return the names that get another object. `+=` is left out, since it keeps a tensor."""
    return {name for tree in trees for name in _uses(tree).rebound}


def names_deleted(*trees: ast.AST) -> set[str]:
    return {name for tree in trees for name in _uses(tree).deleted}


def names_in(*trees: ast.AST) -> set[str]:
    return names_read(*trees) | names_bound(*trees)


class _Uses(NamedTuple):
    loaded: set[str]
    updated: set[str]
    rebound: set[str]
    deleted: set[str]


@functools.lru_cache(maxsize=8192)  # rules ask about each statement for each other one
def _uses(tree: ast.AST) -> _Uses:
    uses = _Uses(set(), set(), set(), set())
    updated_targets = set()
    for node in ast.walk(tree):  # a statement comes before its target
        match node:
            case ast.AugAssign(target):
                updated_targets.add(target)
            case ast.Name(name, ast.Load()):
                uses.loaded.add(name)
            case ast.Name(name, ast.Del()):
                uses.deleted.add(name)
            case ast.Name(name) if node in updated_targets:
                uses.updated.add(name)
            case ast.Name(name):
                uses.rebound.add(name)
    return uses


@functools.lru_cache(maxsize=4096)
def paths_stored(tree: ast.AST) -> frozenset[str]:
    """Return the text of everything that is assigned to, such as `x`, `self.h` and `rows[i]`."""
    return frozenset(ast.unparse(node) for node in ast.walk(tree) if is_store(node))


def names_surely_bound(node: ast.AST | None) -> set[str]:
    """Return the names that a plain assignment, a definition or a target binds on every path."""
    match node:
        case ast.Name(name) | ast.FunctionDef(name) | ast.ClassDef(name):
            return {name}
        case ast.Assign(parts) | ast.Tuple(parts) | ast.List(parts):
            return {name for part in parts for name in names_surely_bound(part)}
    return set()


def globals_bound(definition: ast.AST) -> set[str]:
    """Return the names that a function or a class declares `global` and assigns to."""
    return _declared(definition, ast.Global) & names_bound(definition)


def _declared(tree: ast.AST, *keywords: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in ast.walk(tree) if isinstance(node, keywords) for name in node.names}


def free_names(node: ast.AST) -> set[str]:
    """Return the names that `node` reads from the scope around it."""
    if isinstance(node, Function):
        return _free_in_function(node)
    found = {name for child in ast.iter_child_nodes(node) for name in free_names(child)}
    match node:
        case ast.Name(name, ast.Load()):
            return {name}
        case ast.AugAssign(target):
            return found | names_bound(target)
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            own = names_bound(*(generator.target for generator in node.generators))
            return (found - own) | free_names(node.generators[0].iter)
    return found


def _free_in_function(function: Function) -> set[str]:
    parameters = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    own = (names_bound(function) | parameters) - _declared(function, ast.Global, ast.Nonlocal)
    return (names_read(function) - own) | names_read(*defaults_of(function).values())


def own_nodes(*trees: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes in the order of evaluation, without entering functions and classes."""
    for tree in trees:
        if isinstance(tree, ast.Assign):
            yield from own_nodes(tree.value, *tree.targets)
        elif not isinstance(tree, Function | ast.ClassDef):
            yield from own_nodes(*ast.iter_child_nodes(tree))
        yield tree


@functools.lru_cache(maxsize=512)  # so that a lambda's statement is the same node each time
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


def imported_name(alias: ast.alias) -> str:
    """Return the name that an import binds, which is `a` for `import a.b`."""
    return alias.asname or alias.name.partition(".")[0]


@dataclass(frozen=True)
class Binding:
    """A binding is one place that gives a name a value."""

    source: ast.AST | None  # an expression, a `+=` statement, a definition or an import
    is_element: bool = False  # the name gets the elements of `source`, as in a loop
    position: tuple[int, ...] = ()  # where the name stands, if the value is unpacked

    @property
    def is_update(self) -> bool:
        return isinstance(self.source, ast.AugAssign)


@functools.lru_cache(maxsize=512)
def bindings_of(body: Body) -> dict[str, list[Binding]]:
    """Return the bindings of each variable that belongs to a function or to a top level.

    The variables of its comprehensions count as its own.
    """
    found: dict[str, list[Binding]] = {}
    declared: set[str] = set()
    for node in own_nodes(*statements_of(body)):
        if isinstance(node, ast.Global | ast.Nonlocal) and not isinstance(body, ast.Module):
            declared.update(node.names)
        for name, binding in _made_by(node):
            found.setdefault(name, []).append(binding)
    return {name: bindings for name, bindings in found.items() if name not in declared}


def _made_by(node: ast.AST) -> Iterator[tuple[str, Binding]]:
    match node:
        case ast.Assign(targets, value):
            for target in targets:
                yield from _unpacked(target, Binding(value))
        case ast.AnnAssign(target, value=ast.expr() as value) | ast.NamedExpr(target, value):
            yield from _unpacked(target, Binding(value))
        case ast.AugAssign(target):
            yield from _unpacked(target, Binding(node))
        case ast.For(target, source) | ast.comprehension(target, source):
            yield from _unpacked(target, Binding(source, is_element=True))
        case ast.withitem(source, target):
            yield from _unpacked(target, Binding(source))
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            yield name, Binding(node)
        case ast.Import(aliases) | ast.ImportFrom(names=aliases):
            yield from ((imported_name(alias), Binding(node)) for alias in aliases)


def _unpacked(target: ast.AST | None, binding: Binding) -> Iterator[tuple[str, Binding]]:
    match target:
        case ast.Name(name):
            yield name, binding
        case ast.Tuple(parts) | ast.List(parts):
            for index, part in enumerate(parts):
                position = (*binding.position, index)
                yield from _unpacked(part, dataclasses.replace(binding, position=position))
        case ast.Starred(rest):
            yield from _unpacked(rest, dataclasses.replace(binding, position=binding.position[:-1]))


def is_local(name: str, body: Body) -> bool:
    """Tell whether assigning to `name` in `body` sets the variable that reading it finds."""
    return isinstance(body, ast.Module) or name in bindings_of(body) or name in parameters_of(body)


def names_left_by(statement: ast.stmt) -> set[str]:
    """Return the variables that a statement may set in its own scope, by any means."""
    comprehensions = (node for node in own_nodes(statement) if isinstance(node, ast.comprehension))
    passing = names_bound(*(comprehension.target for comprehension in comprehensions))
    return set(bindings_of(ast.Module([statement], []))) - passing


def loop_variables(statement: ast.stmt) -> set[str]:
    """Return the targets of the `for` loops that a statement runs in its own scope."""
    return names_bound(*(node.target for node in own_nodes(statement) if isinstance(node, ast.For)))
