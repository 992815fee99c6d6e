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
from inplace_magic.source import expressions
from inplace_magic.source.document import Document
from inplace_magic.source.names import bindings_of, free_names, own_nodes
from inplace_magic.source.variables import MISSING, Survey, is_a, look_up

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ADDING = ("register_", "add", "append", "extend", "insert", "update", "setdefault")
_SETTING = ("add_module", "register_module", "register_buffer", "register_parameter")
_MOVING = ("to", "cpu", "cuda", "float", "double", "half", "bfloat16", "train", "eval")
_TRAINING = frozenset({"backward", "step", "fit"})


@dataclass(frozen=True)
class PastStatement:
    """A statement at the top level of a cell."""

    cell: Document
    statement: ast.stmt
    globals_set: frozenset[str] = frozenset()  # by the functions that it calls

    @cached_property
    def binds(self) -> set[str]:
        own = set(bindings_of(ast.Module([self.statement], []))) - _comprehended(self.statement)
        return own | self.globals_set

    @property
    def assigns(self) -> set[str]:
        """The names that it gives the result of a call."""
        bound = bindings_of(ast.Module([self.statement], [])).items()
        return {
            n
            for n, each in bound
            if any(isinstance(b.source, ast.Call) and not b.is_element for b in each)
        }


def whole_cell(cell: Document) -> PastStatement:
    return PastStatement(cell, ast.If(ast.Constant(True), cell.tree.body, []))


def statements(cell: Document) -> Iterator[ast.stmt]:
    """Those of its top level, with the code that `%time` runs in place of that magic."""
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


class History:
    def __init__(
        self, cells: Iterable[Document], failed: Mapping[str, int], variables: Mapping[str, Any]
    ) -> None:
        """`cells` are listed oldest first. One that has `failed` counts up to that line."""
        self.variables = variables
        ran = [
            (cell, statement)
            for cell in cells
            for statement in statements(cell)
            if cell.name not in failed or (statement.end_lineno or 0) < failed[cell.name]
        ]
        self._definitions = {each.name: each for _, each in ran if isinstance(each, DEFINITIONS)}
        self._bodies = {name: free_names(each) for name, each in self._definitions.items()}
        self._globals = {name: _globals_set(each) for name, each in self._definitions.items()}
        self._weights: dict[str, set[int]] = {}
        self.steps = [PastStatement(cell, each, self._set_by_calls(each)) for cell, each in ran]

    def _set_by_calls(self, statement: ast.stmt) -> frozenset[str]:
        return frozenset().union(*(self._globals.get(name, ()) for name in self.uses(statement)))

    def maker_of(self, name: str, before: PastStatement | None = None) -> PastStatement | None:
        earlier = self.steps[: self.steps.index(before)] if before else self.steps
        return next((step for step in reversed(earlier) if name in step.binds), None)

    def subclasses(self, bases: Collection[str]) -> list[PastStatement]:
        """The class statements in force that came before the latest one of such a base."""
        return [
            step
            for step in self.steps
            if isinstance(step.statement, ast.ClassDef)
            and self.maker_of(step.statement.name) is step
            for base in self.uses(step.statement).intersection(bases)
            if self.maker_of(base, step) is not self.maker_of(base)
        ]

    def uses(self, node: ast.AST) -> set[str]:
        """The names that running `node` may read, in the functions and classes it calls too."""
        if isinstance(node, DEFINITIONS):
            return expressions.names_read(*node.decorator_list, *getattr(node, "bases", ()))
        found, waiting = set(), list(free_names(node))
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self._bodies.get(name, ())
        return found

    def inputs(self, node: ast.AST) -> set[str]:
        """Those of `uses` that it does not assign first, given that each loop has a pass."""
        found: set[str] = set()
        assigned: set[str] = set()
        for part in _in_order(node):
            found |= self.uses(part) - assigned
            targets = part.targets if isinstance(part, ast.Assign) else [part]
            if isinstance(part, ast.Assign | ast.Name | ast.Tuple):
                assigned |= expressions.names_bound(*targets)
        return found

    def changes(self, step: PastStatement) -> set[str]:
        """The variables whose object the statement adds to, or assigns into."""
        return self._held(_owners(step.statement), step)

    def builds_on(self, step: PastStatement) -> set[str]:
        """The variables on which a second run would count twice: `net = wrap(net)`, say."""
        statement = step.statement
        if isinstance(statement, DEFINITIONS):
            return set()
        rebound = step.binds & self.inputs(statement) & free_names(statement)
        added_to = self._held(_owners(statement, only_adding=True), step)
        return added_to | (rebound - _moved(statement))

    def may_alter(self, step: PastStatement, name: str) -> bool:
        """Whether it assigns into that object, or hands it to a call whose result is not kept."""
        calls = (
            n
            for n in own_nodes(step.statement)
            if isinstance(n, ast.Expr) and not self.only_shows(n)
        )
        roots = map(_root, _owners(step.statement))
        return name in roots or any(name in free_names(call) for call in calls)

    def _held(self, owners: Iterable[ast.expr], step: PastStatement) -> set[str]:
        held = (name for name in set(map(_root, owners)) - step.binds if name in self.variables)
        return {name for name in held if not is_a(self.variables[name], types.ModuleType)}

    def weights(self, name: str) -> set[int]:
        """The ids of the parameters that a variable leads to."""
        if name not in self._weights:
            self._weights[name] = _weights_of(self.variables.get(name))
        return self._weights[name]

    def is_trainable(self, name: str) -> bool:
        """A model, or what trains one, as opposed to data and results."""
        value = self.variables.get(name)
        return bool(self.weights(name)) or is_a(value, (nn.Module, Optimizer, LRScheduler))

    def trains(self, step: PastStatement) -> bool:
        """As far as the calls in it, and in the notebook's functions that it uses, show."""
        if isinstance(step.statement, DEFINITIONS):
            return False
        used = filter(None, map(self._definitions.get, self.uses(step.statement)))
        functions = (each for each in used if not isinstance(each, ast.ClassDef))
        nodes = (node for tree in (step.statement, *functions) for node in ast.walk(tree))
        return any(
            isinstance(n, ast.Call) and expressions.called_name(n) in _TRAINING for n in nodes
        )

    def trained_by(self, step: PastStatement, spared: Iterable[str]) -> list[str]:
        """Those of the `spared` models whose weights it may change."""
        if not self.trains(step):
            return []
        used = self.uses(step.statement)
        optimizers = {name for name in used if is_a(self.variables.get(name), Optimizer)}
        stepped = set().union(*map(self.weights, optimizers or used))
        models = (name for name in spared if not is_a(self.variables.get(name), Optimizer))
        return sorted(name for name in models if self.weights(name) & stepped)

    def models_built(self, steps: Collection[PastStatement]) -> list[str]:
        """The variables, items and attributes in which they put new weights."""
        remade = set().union(*(step.binds for step in steps))
        changed = set().union(*map(self.changes, steps))
        taken_over = set().union(*(self.uses(step.statement) for step in steps)) - remade - changed
        old = set().union(*map(self.weights, taken_over))
        models = (name for name in remade if not is_a(self.variables.get(name), Optimizer))
        built = {name: self.weights(name) for name in models}
        for node in own_nodes(*(step.statement for step in steps)):
            is_setting = isinstance(node, ast.Call) and expressions.called_name(node) in _SETTING
            if isinstance(node, ast.expr) and (is_setting or _is_store(node)):
                root, value = _root(node), look_up(node, self.variables, {})
                if root not in remade:
                    weights = self.weights(root) if value is MISSING else _weights_of(value)
                    built[ast.unparse(node)] = weights
        # A model speaks for its layers, and for the lists that hold its parameters.
        named = []
        others = {name for name in built if not is_a(self.variables.get(name), nn.Module)}
        for name in sorted(built, key=lambda name: (-len(built[name]), name in others, name)):
            if built[name] - old:
                named.append(name)
                old |= built[name]
        return sorted(named)

    def saving_calls(self, steps: Iterable[PastStatement]) -> list[ast.Call]:
        """Those that write a file, as far as their function or their method's name shows it."""
        calls = (n for step in steps for n in own_nodes(step.statement) if isinstance(n, ast.Call))
        return [
            call
            for call in calls
            if any(look_up(call.func, self.variables, {}) is f for f in (torch.save, pickle.dump))
            or (expressions.called_name(call) or "").startswith("save")
        ]

    def only_shows(self, statement: ast.stmt) -> bool:
        """As `model`, `print(model)` and `torch.save(model.state_dict(), path)` do."""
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
    """Its parts, with loops and `with` blocks opened."""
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


def _owners(statement: ast.stmt, *, only_adding: bool = False) -> Iterator[ast.expr]:
    """What it adds to or assigns into. Assigning adds only if it goes by the old value."""
    nodes = list(own_nodes(statement))
    paths = (n for n in nodes if isinstance(n, ast.Attribute | ast.Subscript))
    read = {ast.unparse(path) for path in paths if isinstance(path.ctx, ast.Load)}
    read |= {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(owner, name)) if name.startswith(_ADDING):
                if not (only_adding and name in _SETTING):
                    yield from (
                        [owner.body, owner.orelse] if isinstance(owner, ast.IfExp) else [owner]
                    )
            case ast.Attribute(owner, _, ast.Store()) | ast.Subscript(owner, _, ast.Store()):
                if not only_adding or ast.unparse(node) in read:
                    yield owner


def _is_store(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)


def _root(path: ast.expr) -> str:
    return getattr(list(expressions.chain(path))[-1], "id", "")


def _moved(statement: ast.stmt) -> set[str]:
    """`x` in `x = x.to(device)`, which can be done any number of times."""
    match statement:
        case ast.Assign([ast.Name(name)], value):
            while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
                if value.func.attr not in _MOVING:
                    break
                value = value.func.value
            return {name} if isinstance(value, ast.Name) and value.id == name else set()
    return set()


def _globals_set(definition: ast.stmt) -> set[str]:
    declared = {
        n for node in ast.walk(definition) if isinstance(node, ast.Global) for n in node.names
    }
    return declared & expressions.names_bound(definition)


def _comprehended(statement: ast.stmt) -> set[str]:
    loops = (node for node in own_nodes(statement) if isinstance(node, ast.comprehension))
    return expressions.names_bound(*(loop.target for loop in loops))


def text_of(steps: list[PastStatement]) -> str:
    """Their lines as typed. They are all from one cell."""
    cell = steps[0].cell
    numbers: set[int] = set()
    for statement in (step.statement for step in steps):
        first = [*getattr(statement, "decorator_list", ()), statement][0].lineno
        last = cell.typed_line(statement.end_lineno or first)
        numbers.update(range(cell.typed_line(first), last + 1))
    return textwrap.dedent("\n".join(map(cell.line_text, sorted(numbers))))
