"""The statements that a kernel has run, and what each does to the user's variables."""

from __future__ import annotations

import ast
import textwrap
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from inplace_magic.notebook import leftovers
from inplace_magic.notebook.fix.consequences import DEFINITIONS, Consequences
from inplace_magic.source.document import Document
from inplace_magic.source.expressions import (
    called_name,
    mentions_attribute,
    root_name,
    write_target,
)
from inplace_magic.source.live_objects import is_a
from inplace_magic.source.names import (
    bindings_of,
    free_names,
    globals_bound,
    loop_variables,
    names_bound,
    names_left_by,
    names_read,
    names_rebound,
    own_nodes,
)
from inplace_magic.source.variables import Survey

_ADDING = ("append", "extend", "insert", "update", "setdefault", "add", "push", "store")


@dataclass(frozen=True)
class PastStatement:
    """A past statement is one that ran at the top level of a cell."""

    cell: Document
    statement: ast.stmt
    globals_set: frozenset[str] = frozenset()  # by the functions that it calls

    @cached_property
    def binds(self) -> set[str]:
        """Return the names that it gives a new object. `+=` counts as a write to the old one."""
        updated = names_bound(self.statement) - names_rebound(self.statement)
        return (names_left_by(self.statement) - updated) | self.globals_set

    @property
    def defines(self) -> bool:
        return isinstance(self.statement, (*DEFINITIONS, ast.Import, ast.ImportFrom))

    def is_like(self, other: PastStatement) -> bool:
        return ast.dump(self.statement) == ast.dump(other.statement)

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
    return PastStatement(cell, ast.With([], cell.tree.body))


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
        self._modules = {name for name, each in variables.items() if is_a(each, types.ModuleType)}
        self._inputs: dict[ast.AST, frozenset[str]] = {}
        self._graphs: dict[str, bool] = {}
        self._weights: dict[str, set[int]] = {}
        self._consequences: dict[PastStatement, Consequences] = {}
        self.steps = [PastStatement(cell, each, self._set_by_calls(each)) for cell, each in ran]

    def _set_by_calls(self, statement: ast.stmt) -> frozenset[str]:
        return frozenset().union(*(self._globals.get(name, ()) for name in self.uses(statement)))

    def maker_of(self, name: str, before: PastStatement | None = None) -> PastStatement | None:
        """Return the latest statement that bound `name`, or the latest one `before` another."""
        earlier = self.steps[: self.steps.index(before)] if before else self.steps
        return next((past for past in reversed(earlier) if name in past.binds), None)

    def life_of(self, name: str, before: PastStatement | None = None) -> list[PastStatement]:
        """Return the statement that bound `name`, and those that then altered its object."""
        maker = self.maker_of(name, before)
        if maker is None:
            return []
        later = self.steps[
            self.steps.index(maker) + 1 : self.steps.index(before) if before else None
        ]
        users = (past for past in later if name in self.inputs(past.statement))
        return [maker, *(past for past in users if name in self.alters(past))]

    def lineage(self, cell: Document) -> set[PastStatement]:
        """Return the statements to which the cell's inputs, and their optimizers, owe something."""
        needed = self.inputs(cell.tree)
        weights = set().union(*map(self.weights, needed))
        trainers = (n for n, each in self.variables.items() if is_a(each, (Optimizer, LRScheduler)))
        needed |= {name for name in trainers if self.weights(name) & weights}
        found = set()
        for past in reversed(self.steps):
            inputs = self.inputs(past.statement)
            if past.binds & needed or (inputs & needed and self.alters(past) & needed):
                found.add(past)
                needed = (needed - past.binds) | inputs
        return found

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
        if node not in self._inputs:
            self._inputs[node] = frozenset(self._used_before_assigned(node))
        return set(self._inputs[node])

    def _used_before_assigned(self, node: ast.AST) -> set[str]:
        found: set[str] = set()
        assigned: set[str] = set()
        for part in _in_order(node):
            found |= self.uses(part) - assigned
            targets = part.targets if isinstance(part, ast.Assign) else [part]
            if isinstance(part, ast.Assign | ast.Name | ast.Tuple):
                assigned |= names_bound(*targets)
        return found

    def consequences(self, past: PastStatement) -> Consequences:
        if past not in self._consequences:
            self._consequences[past] = Consequences(past.statement, self.variables)
        return self._consequences[past]

    def writes(self, past: PastStatement) -> set[str]:
        """Return the variables whose object the statement itself adds to, or writes into."""
        return self._roots(own_nodes(past.statement)) & self.inputs(past.statement)

    def adds_to(self, past: PastStatement) -> set[str]:
        """Return those of them on which a second run counts twice, unlike `table[key] = value`."""
        nodes = list(own_nodes(past.statement))
        changes = (node for node in nodes if isinstance(node, ast.Expr | ast.AugAssign | ast.Call))
        return self.writes(past) & self._roots(changes)

    def alters(self, past: PastStatement) -> set[str]:
        """Return the variables that it writes into, or may change through a call or a loop."""
        altered, inputs = self.writes(past), self.inputs(past.statement)
        consequences, loops = self.consequences(past), self._writes_to_elements(past)
        if consequences.writes_inside or loops:
            altered |= set(filter(self.holds_graph, inputs))
        if consequences.discards_a_result or loops:
            altered |= set(filter(self.is_trainable, inputs))
        return altered

    def overwrites_weights(self, past: PastStatement) -> set[str]:
        """Return the models and parameters whose values it may set, other than by training."""
        loads = "load_state_dict" in map(called_name, own_nodes(past.statement))
        if loads or self._writes_to_elements(past):
            return self.inputs(past.statement)
        return set() if mentions_attribute(past.statement, "grad") else self.writes(past)

    def computes(self, past: PastStatement) -> bool:
        """Tell whether it works with weights or a graph, unlike `h = None` or `steps = []`."""
        inputs = self.inputs(past.statement)
        return any(self.is_trainable(name) or self.holds_graph(name) for name in inputs)

    def builds_weights(self, past: PastStatement) -> bool:
        """Tell whether it may make new parameters, and does not only collect or move some."""
        made = set().union(*map(self.weights, past.binds | self.writes(past)))
        given = map(self.weights, self.inputs(past.statement) - self.writes(past))
        has_call = any(map(called_name, own_nodes(past.statement)))
        return has_call and bool(made.difference(*given))

    def _roots(self, nodes: Iterable[ast.AST]) -> set[str]:
        """Return the variables at which the targets of these writes start."""
        targets = filter(None, (_changed_by(node, self._modules) for node in nodes))
        return {root_name(each) for target in targets for each in _branches(target)} - self._modules

    def _writes_to_elements(self, past: PastStatement) -> bool:
        return bool(loop_variables(past.statement) & self._roots(own_nodes(past.statement)))

    def holds_graph(self, name: str) -> bool:
        """Tell whether a variable leads to a computed tensor, and is not a model with a state."""
        if name not in self._graphs:
            self._graphs[name] = bool(leftovers.graph_holders([name], self.variables))
        return self._graphs[name] and not self.is_trainable(name)

    def weights(self, name: str) -> set[int]:
        """Return the ids of the parameters that a variable leads to."""
        if name not in self._weights:
            self._weights[name] = _weights_of(self.variables.get(name))
        return self._weights[name]

    def is_trainable(self, name: str) -> bool:
        """Tell whether a variable holds a model or what trains one, and not data or results."""
        value = self.variables.get(name)
        return bool(self.weights(name)) or is_a(value, (nn.Module, Optimizer, LRScheduler))


def _weights_of(value: Any) -> set[int]:
    if is_a(value, LRScheduler):
        return _weights_of(vars(value).get("optimizer"))
    if is_a(value, Optimizer):
        return {id(each) for group in value.param_groups for each in group["params"]}
    if is_a(value, (list, tuple)) and value and is_a(value[0], Optimizer):
        return set().union(*map(_weights_of, value))
    tensors = (each for _, _, each in Survey({"value": value}).found if is_a(each, Tensor))
    return {id(each) for each in tensors if leftovers.is_weight(each)}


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


def _changed_by(node: ast.AST, modules: set[str]) -> ast.expr | None:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(owner, name))) if name in _ADDING:
            return owner
    return write_target(node, modules)


def _branches(node: ast.expr) -> list[ast.expr]:
    return [node.body, node.orelse] if isinstance(node, ast.IfExp) else [node]


def text_of(chosen: list[PastStatement]) -> str:
    """Return some statements of one cell, as they were typed."""
    return "\n".join(_typed(past.cell, past.statement) for past in chosen)


def _typed(cell: Document, statement: ast.stmt) -> str:
    first = [*getattr(statement, "decorator_list", ()), statement][0].lineno
    last = statement.end_lineno or first
    on_these_lines = (
        n for n in cell.tree.body if n.lineno <= last and first <= (n.end_lineno or 0)
    )
    if len(list(on_these_lines)) > 1:  # after a semicolon may come what must not run again
        return cell.segment(statement)
    numbers = range(cell.typed_line(first), cell.typed_line(last) + 1)
    return textwrap.dedent("\n".join(map(cell.line_text, numbers)))
