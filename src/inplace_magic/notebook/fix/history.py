"""The statements that a kernel has run, and what each does to the user's variables."""

from __future__ import annotations

import ast
import pickle
import textwrap
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from inplace_magic.analysis import torch_facts
from inplace_magic.source.document import Document
from inplace_magic.source.expressions import called_name, root_name, walk
from inplace_magic.source.live_objects import is_a
from inplace_magic.source.names import (
    bindings_of,
    free_names,
    globals_bound,
    is_load,
    is_store,
    names_bound,
    names_left_by,
    names_read,
    own_nodes,
)
from inplace_magic.source.variables import MISSING, Survey, look_up

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MEMBERS = (ast.Attribute, ast.Subscript)
_ADDING = ("register_", "add", "append", "extend", "insert", "update", "setdefault")
_SETTING = ("add_module", "register_module", "register_buffer", "register_parameter")
_MOVING = ("to", "cpu", "cuda", "float", "double", "half", "bfloat16", "train", "eval")
_TRAINING = frozenset({"backward", "step", "fit"})


@dataclass(frozen=True)
class PastStatement:
    """A past statement is one that ran at the top level of a cell."""

    cell: Document
    statement: ast.stmt
    globals_set: frozenset[str] = frozenset()  # by the functions that it calls

    @cached_property
    def binds(self) -> set[str]:
        return names_left_by(self.statement) | self.globals_set

    @property
    def assigns(self) -> set[str]:
        """Return the names to which the statement gives the result of a call."""
        return {
            name
            for name, bindings in bindings_of(ast.Module([self.statement], [])).items()
            for binding in bindings
            if isinstance(binding.source, ast.Call) and not binding.is_element
        }


def whole_cell(cell: Document) -> PastStatement:
    return PastStatement(cell, ast.If(ast.Constant(True), cell.tree.body, []))


def statements(cell: Document) -> Iterator[ast.stmt]:
    """Yield a cell's top-level statements, with each `%time` replaced by the code that it runs."""
    for statement in cell.tree.body:
        match statement:
            case ast.Expr(
                ast.Call(
                    ast.Attribute(attr="run_line_magic"),
                    [ast.Constant("time"), ast.Constant(str(code))],
                )
            ):
                timed = Document("", code).tree
                yield from ast.increment_lineno(timed, statement.lineno - 1).body
            case _:
                yield statement


def _completed(cell: Document, failed_line: int | None) -> Iterator[ast.stmt]:
    for statement in statements(cell):
        if failed_line is None or (statement.end_lineno or 0) < failed_line:
            yield statement


class History:
    """A history lists the top-level statements that a kernel has run, oldest first.

    It tells which variables each statement reads, binds and alters. It goes by the syntax, by the
    functions and classes that the notebook has defined, and by the present `variables`. A cell
    that is named in `failed` counts only up to the line at which it failed.
    """

    def __init__(
        self, cells: Iterable[Document], failed: Mapping[str, int], variables: Mapping[str, Any]
    ) -> None:
        self.variables = variables
        ran = [(cell, each) for cell in cells for each in _completed(cell, failed.get(cell.name))]
        self._definitions = {each.name: each for _, each in ran if isinstance(each, DEFINITIONS)}
        self._bodies = {name: free_names(each) for name, each in self._definitions.items()}
        self._globals = {name: globals_bound(each) for name, each in self._definitions.items()}
        self._weights: dict[str, set[int]] = {}
        self.steps = [PastStatement(cell, each, self._set_by_calls(each)) for cell, each in ran]

    def _set_by_calls(self, statement: ast.stmt) -> frozenset[str]:
        return frozenset().union(*(self._globals.get(name, ()) for name in self.uses(statement)))

    def maker_of(self, name: str, before: PastStatement | None = None) -> PastStatement | None:
        """Return the latest statement that bound `name`, or the latest one `before` another."""
        earlier = self.steps[: self.steps.index(before)] if before else self.steps
        return next((past for past in reversed(earlier) if name in past.binds), None)

    def subclasses(self, bases: Collection[str]) -> list[PastStatement]:
        """Return the classes in force that derive from an outdated version of one of `bases`."""
        return [
            past
            for past in self.steps
            if isinstance(past.statement, ast.ClassDef)
            and self.maker_of(past.statement.name) is past
            for base in self.uses(past.statement).intersection(bases)
            if self.maker_of(base, past) is not self.maker_of(base)
        ]

    def uses(self, node: ast.AST) -> set[str]:
        """Return the names that running `node` may read, also in the notebook's definitions."""
        if isinstance(node, DEFINITIONS):
            return names_read(*node.decorator_list, *getattr(node, "bases", ()))
        found, waiting = set(), list(free_names(node))
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self._bodies.get(name, ())
        return found

    def inputs(self, node: ast.AST) -> set[str]:
        """Return the names that `node` uses before it assigns them. Each loop is taken to run."""
        found: set[str] = set()
        assigned: set[str] = set()
        for part in _in_order(node):
            found |= self.uses(part) - assigned
            targets = part.targets if isinstance(part, ast.Assign) else [part]
            if isinstance(part, ast.Assign | ast.Name | ast.Tuple):
                assigned |= names_bound(*targets)
        return found

    def changes(self, past: PastStatement) -> set[str]:
        """Return the variables whose object the statement adds to, or assigns into."""
        return self._held(_owners(past.statement), past)

    def builds_on(self, past: PastStatement) -> set[str]:
        """Return the variables on which a second run counts twice, as in `net = wrap(net)`."""
        statement = past.statement
        if isinstance(statement, DEFINITIONS):
            return set()
        rebound = past.binds & self.inputs(statement) & free_names(statement)
        added_to = self._held(_accumulated_into(statement), past)
        return added_to | (rebound - _moved(statement))

    def may_alter(self, past: PastStatement, name: str) -> bool:
        """Tell whether it assigns into `name`, or hands it to a call whose result is not kept."""
        discarded = (node for node in own_nodes(past.statement) if isinstance(node, ast.Expr))
        calls = (each for each in discarded if not self.only_shows(each))
        roots = map(root_name, _owners(past.statement))
        return name in roots or any(name in free_names(call) for call in calls)

    def _held(self, owners: Iterable[ast.expr], past: PastStatement) -> set[str]:
        held = (name for name in set(map(root_name, owners)) - past.binds if name in self.variables)
        return {name for name in held if not is_a(self.variables[name], types.ModuleType)}

    def weights(self, name: str) -> set[int]:
        """Return the ids of the parameters that a variable leads to."""
        if name not in self._weights:
            self._weights[name] = _weights_of(self.variables.get(name))
        return self._weights[name]

    def is_trainable(self, name: str) -> bool:
        """Tell whether a variable holds a model or what trains one, and not data or results."""
        value = self.variables.get(name)
        return bool(self.weights(name)) or is_a(value, (nn.Module, Optimizer, LRScheduler))

    def trains(self, past: PastStatement) -> bool:
        """Tell whether the statement, or a function that it uses, has a call that trains."""
        if isinstance(past.statement, DEFINITIONS):
            return False
        used = filter(None, map(self._definitions.get, self.uses(past.statement)))
        functions = (each for each in used if not isinstance(each, ast.ClassDef))
        return any(called_name(node) in _TRAINING for node in walk(past.statement, *functions))

    def trained_by(self, past: PastStatement, spared: Iterable[str]) -> list[str]:
        """Return the models among `spared` whose weights the statement may update."""
        if not self.trains(past):
            return []
        used = self.uses(past.statement)
        optimizers = {name for name in used if is_a(self.variables.get(name), Optimizer)}
        stepped = set().union(*map(self.weights, optimizers or used))
        models = (name for name in spared if not is_a(self.variables.get(name), Optimizer))
        return sorted(name for name in models if self.weights(name) & stepped)

    def models_built(self, chosen: Collection[PastStatement]) -> list[str]:
        """Return the variables, items and attributes in which the statements put new weights."""
        remade = {name for past in chosen for name in past.binds}
        altered = set().union(*map(self.changes, chosen))
        used = set().union(*(self.uses(past.statement) for past in chosen))
        old = set().union(*map(self.weights, used - remade - altered))
        models = (name for name in remade if not is_a(self.variables.get(name), Optimizer))
        built = {name: self.weights(name) for name in models}
        for past in chosen:
            built.update(self._members_set(past, remade))
        return self._outermost(built, old)

    def _members_set(self, past: PastStatement, remade: set[str]) -> Iterator[tuple[str, set[int]]]:
        """Yield the text and the weights of each member that it sets in an older object."""
        for node in own_nodes(past.statement):
            is_setting = called_name(node) in _SETTING or _is_member_store(node)
            if isinstance(node, ast.expr) and is_setting and root_name(node) not in remade:
                value = look_up(node, self.variables, {})
                weights = self.weights(root_name(node)) if value is MISSING else _weights_of(value)
                yield ast.unparse(node), weights

    def _outermost(self, built: dict[str, set[int]], old: set[int]) -> list[str]:
        """Name each new weight once: a model speaks for its layers and for lists of its weights."""
        others = {name for name in built if not is_a(self.variables.get(name), nn.Module)}
        named, covered = [], set(old)
        for name in sorted(built, key=lambda name: (-len(built[name]), name in others, name)):
            if built[name] - covered:
                named.append(name)
                covered |= built[name]
        return sorted(named)

    def saving_calls(self, chosen: Iterable[PastStatement]) -> list[ast.Call]:
        """Return the calls that write a file, judged by the function or the method's name."""
        calls = (n for past in chosen for n in own_nodes(past.statement) if isinstance(n, ast.Call))
        return [
            call
            for call in calls
            if any(look_up(call.func, self.variables, {}) is f for f in (torch.save, pickle.dump))
            or (called_name(call) or "").startswith("save")
        ]

    def only_shows(self, statement: ast.stmt) -> bool:
        """Tell whether it leaves all objects alone, as `model` and `print(model)` do."""
        if not isinstance(statement, ast.Expr):
            return False
        if not isinstance(call := statement.value, ast.Call):
            return True
        builtins = self.variables.get("__builtins__", {})
        function = look_up(call.func, self.variables, getattr(builtins, "__dict__", builtins))
        home = getattr(function, "__module__", None) if function is not MISSING else None
        is_display = (home or "").startswith(("IPython", "matplotlib"))
        return is_display or (
            is_a(function, (types.FunctionType, types.BuiltinFunctionType))
            and torch_facts.only_reads(function)
        )


def _weights_of(value: Any) -> set[int]:
    if is_a(value, Optimizer):
        return {id(each) for group in value.param_groups for each in group["params"]}
    return {id(each) for _, _, each in Survey({"value": value}).found if is_a(each, nn.Parameter)}


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the parts of `node` as they run, with loops and `with` blocks opened."""
    match node:
        case ast.For(target, source, body, orelse):
            yield from (source, target)
            blocks = [*body, *orelse]
        case ast.While(test, body, orelse):
            yield test
            blocks = [*body, *orelse]
        case ast.With(items, body):
            yield from (part for i in items for part in (i.context_expr, i.optional_vars) if part)
            blocks = body
        case ast.Module(body):
            blocks = body
        case _:
            yield node
            blocks = []
    for statement in blocks:
        yield from _in_order(statement)


def _owners(statement: ast.stmt) -> Iterator[ast.expr]:
    """Yield the objects that the statement adds to or assigns into."""
    for node in own_nodes(statement):
        yield from _altered_by(node)


def _accumulated_into(statement: ast.stmt) -> Iterator[ast.expr]:
    """Yield the objects that it adds to, or in which it sets a member from that member's value."""
    nodes = list(own_nodes(statement))
    read = {ast.unparse(node) for node in nodes if isinstance(node, _MEMBERS) and is_load(node)}
    read |= {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
    for node in nodes:
        only_stores = _is_member_store(node) and ast.unparse(node) not in read
        if not only_stores and called_name(node) not in _SETTING:
            yield from _altered_by(node)


def _altered_by(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call(ast.Attribute(owner, name)) if name.startswith(_ADDING):
            return [owner.body, owner.orelse] if isinstance(owner, ast.IfExp) else [owner]
        case ast.Attribute(owner) | ast.Subscript(owner) if is_store(node):
            return [owner]
    return []


def _is_member_store(node: ast.AST) -> bool:
    return isinstance(node, _MEMBERS) and is_store(node)


def _moved(statement: ast.stmt) -> set[str]:
    """Return `x` for `x = x.to(device)`, which can be done any number of times."""
    match statement:
        case ast.Assign([ast.Name(name)], value):
            while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
                if value.func.attr not in _MOVING:
                    break
                value = value.func.value
            return {name} if isinstance(value, ast.Name) and value.id == name else set()
    return set()


def text_of(chosen: list[PastStatement]) -> str:
    """Return the lines of some statements of one cell, as they were typed."""
    cell = chosen[0].cell
    numbers: set[int] = set()
    for statement in (past.statement for past in chosen):
        first = [*getattr(statement, "decorator_list", ()), statement][0].lineno
        last = cell.typed_line(statement.end_lineno or first)
        numbers.update(range(cell.typed_line(first), last + 1))
    return textwrap.dedent("\n".join(map(cell.line_text, sorted(numbers))))
