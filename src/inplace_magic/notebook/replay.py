"""Which statements of earlier cells have to run again before a cell can."""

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
from torch import Tensor

from inplace_magic.rewrite.analysis import torch_facts
from inplace_magic.rewrite.analysis.bindings import bindings_of, own_nodes
from inplace_magic.rewrite.analysis.liveness import free_names
from inplace_magic.source import expressions
from inplace_magic.source.document import Document, Loop
from inplace_magic.source.variables import MISSING, is_a, look_up

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MAKING_NAMES = (*_DEFINITIONS, ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom)
_ADDING = ("register_", "add", "append", "extend", "insert", "update", "setdefault")
_DATA = (Tensor, int, float, str, bool, type(None))


@dataclass(frozen=True)
class Step:
    """A statement at the top level of a cell."""

    cell: Document
    statement: ast.stmt

    @cached_property
    def binds(self) -> set[str]:
        return set(bindings_of(ast.Module([self.statement], []))) - _comprehended(self.statement)

    @property
    def assigns(self) -> set[str]:
        """The names that it gives the result of a call."""
        bound = bindings_of(ast.Module([self.statement], [])).items()
        return {
            n
            for n, each in bound
            if any(isinstance(b.source, ast.Call) and not b.is_element for b in each)
        }


def whole_cell(cell: Document) -> Step:
    return Step(cell, ast.If(ast.Constant(True), cell.tree.body, []))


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
        self._variables = variables
        self.steps = [
            Step(cell, statement)
            for cell in cells
            for statement in statements(cell)
            if cell.name not in failed or (statement.end_lineno or 0) < failed[cell.name]
        ]
        self._bodies = {
            step.statement.name: free_names(step.statement)
            for step in self.steps
            if isinstance(step.statement, _DEFINITIONS)
        }

    def maker_of(self, name: str, before: Step | None = None) -> Step | None:
        earlier = self.steps[: self.steps.index(before)] if before else self.steps
        return next((step for step in reversed(earlier) if name in step.binds), None)

    def subclasses(self, bases: Collection[str]) -> list[Step]:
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
        if isinstance(node, _DEFINITIONS):
            return expressions.names_read(*node.decorator_list, *getattr(node, "bases", ()))
        found, waiting = set(), list(free_names(node))
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self._bodies.get(name, ())
        return found

    def replay(
        self, cell: Document, starts: Iterable[Step], called_later: Collection[Step] = ()
    ) -> list[Step]:
        """`starts`, and what holds on to the objects that they replace.

        The functions in `called_later` are looked up at each call, so calling them holds nothing.
        """
        required = {*starts, *called_later}
        while True:
            kept = self._needed(cell, self._dependents(required, called_later), required)
            remade = set().union(*(step.binds for step in kept))
            # Run twice on one object, `model.add(part)` or `net = wrap(net)` would count twice.
            makers = {
                self.maker_of(name, step)
                for step in kept
                for name in self.changes(step) - remade | (step.binds & free_names(step.statement))
                if not isinstance(step.statement, _DEFINITIONS)
            }
            if not (more := {maker for maker in makers if maker} - {*required, *kept}):
                return _without_repeats(self._with_old_inputs(cell, kept))
            required |= more

    def _with_old_inputs(self, cell: Document, kept: list[Step]) -> list[Step]:
        """Adds what made a value that a step used, if its name has since lost that value."""
        found, waiting, rebound = set(kept), list(kept), whole_cell(cell).binds
        while waiting:
            step = waiting.pop()
            for name in self.uses(step.statement):
                then, now = self.maker_of(name, step), self.maker_of(name)
                if then is None or now is None or then in found or isinstance(then.statement, Loop):
                    continue
                is_value = not isinstance(then.statement, _DEFINITIONS)  # newer code is wanted
                is_replaced = is_value and (name in rebound or not _is_same(then, now))
                if is_replaced or name not in self._variables:
                    # The later value is put back, unless that would take a loop.
                    makers = {then, *[now] * isinstance(now.statement, _MAKING_NAMES)} - found
                    found |= makers
                    waiting += makers
        return [step for step in self.steps if step in found]

    def _dependents(self, required: set[Step], called_later: Collection[Step]) -> list[Step]:
        replaced: set[str] = set()
        functions: set[str] = set()
        found = []
        for step in self.steps:
            holds = self.uses(step.statement) & replaced or _mentioned(step.statement) & functions
            if step in required or (holds and not self._only_shows(step.statement)):
                found.append(step)
                (functions if step in called_later else replaced).update(step.binds)
                replaced |= self.changes(step)
            else:
                replaced -= step.binds
                functions -= step.binds
        return found

    def _needed(self, cell: Document, steps: list[Step], required: set[Step]) -> list[Step]:
        needed, kept = self.uses(cell.tree) | free_names(cell.tree), []
        for step in reversed(steps):
            # An object that later cells may use must not go on holding the old ones.
            lasting = (name for name in step.binds if self.maker_of(name) is step)
            is_object = any(not is_a(self._variables.get(name), _DATA) for name in lasting)
            is_plain = isinstance(step.statement, _MAKING_NAMES)
            touched = (
                step.binds | self.changes(step) | (set() if is_plain else self.uses(step.statement))
            )
            if step in required or touched & needed or (is_plain and is_object):
                kept.append(step)
                needed -= step.binds if is_plain else set()
                needed |= self.uses(step.statement)
        return kept[::-1]

    def changes(self, step: Step) -> set[str]:
        """The variables whose object the statement adds to, or assigns into."""
        owners = []
        for node in own_nodes(step.statement):
            match node:
                case ast.Call(ast.Attribute(owner, name)) if name.startswith(_ADDING):
                    owners += (
                        [owner.body, owner.orelse] if isinstance(owner, ast.IfExp) else [owner]
                    )
                case ast.Attribute(owner, _, ast.Store()) | ast.Subscript(owner, _, ast.Store()):
                    owners.append(owner)
        roots = {getattr(list(expressions.chain(owner))[-1], "id", "") for owner in owners}
        held = (name for name in roots - step.binds if name in self._variables)
        return {name for name in held if not is_a(self._variables[name], types.ModuleType)}

    def saving_calls(self, steps: Iterable[Step]) -> list[ast.Call]:
        """Those that write a file, as far as their function or their method's name shows it."""
        calls = (n for step in steps for n in own_nodes(step.statement) if isinstance(n, ast.Call))
        return [
            call
            for call in calls
            if any(look_up(call.func, self._variables, {}) is f for f in (torch.save, pickle.dump))
            or (expressions.called_name(call) or "").startswith("save")
        ]

    def _only_shows(self, statement: ast.stmt) -> bool:
        """As `model`, `print(model)` and `torch.save(model.state_dict(), path)` do."""
        if not isinstance(statement, ast.Expr):
            return False
        if not isinstance(call := statement.value, ast.Call):
            return True
        builtins = self._variables.get("__builtins__", {})
        function = look_up(call.func, self._variables, getattr(builtins, "__dict__", builtins))
        home = getattr(function, "__module__", None) if function is not MISSING else None
        is_display = (home or "").startswith(("IPython", "matplotlib"))
        return is_display or (
            is_a(function, (types.FunctionType, types.BuiltinFunctionType))
            and torch_facts.only_reads(function)
        )


def _is_same(first: Step, second: Step) -> bool:
    return ast.dump(first.statement) == ast.dump(second.statement)


def _without_repeats(steps: list[Step]) -> list[Step]:
    """A cell that was run twice defines its classes and functions once."""
    latest: dict[str, Step] = {}
    found = []
    for step in steps:
        earlier = (
            latest.get(step.statement.name) if isinstance(step.statement, _DEFINITIONS) else None
        )
        if earlier is None or not _is_same(earlier, step):
            found.append(step)
            latest |= dict.fromkeys(step.binds, step)
    return found


def _mentioned(statement: ast.stmt) -> set[str]:
    """The names that it reads otherwise than to call them."""
    nodes = list(own_nodes(statement))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    return {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}


def _comprehended(statement: ast.stmt) -> set[str]:
    loops = (node for node in own_nodes(statement) if isinstance(node, ast.comprehension))
    return expressions.names_bound(*(loop.target for loop in loops))


def text_of(steps: list[Step]) -> str:
    """Their lines as typed. They are all from one cell."""
    cell = steps[0].cell
    numbers: set[int] = set()
    for statement in (step.statement for step in steps):
        first = [*getattr(statement, "decorator_list", ()), statement][0].lineno
        last = cell.typed_line(statement.end_lineno or first)
        numbers.update(range(cell.typed_line(first), last + 1))
    return textwrap.dedent("\n".join(map(cell.line_text, sorted(numbers))))
