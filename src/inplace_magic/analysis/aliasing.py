"""Who else may hold the memory behind an expression, on any path through its function."""

from __future__ import annotations

import ast
import functools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torch import nn
from torch.autograd.function import FunctionCtx

from inplace_magic.analysis import values
from inplace_magic.analysis.flow import Flow
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.liveness import is_live
from inplace_magic.analysis.treatments import ANYTHING, Treatment, Treatments, arguments_of
from inplace_magic.model.objects import Constant, Installed, UserFunction
from inplace_magic.source import expressions
from inplace_magic.source.document import Function
from inplace_magic.source.names import bindings_of, free_names, is_local, own_nodes, parameters_of


class Origin(NamedTuple):
    """Where a memory comes from: an expression that made it, a parameter's name, or None."""

    source: Hashable
    is_old: bool = False  # made in an earlier pass of a loop

    @property
    def is_foreign(self) -> bool:
        return self.source is None or isinstance(self.source, str)


Origins = frozenset[Origin]
Facts = frozenset[tuple[str, Origin]]  # a variable, or one of the marks below, and what it holds
OUTSIDE: Origins = frozenset({Origin(None)})
_KEPT, _WRITTEN, _RETURNED = "<kept>", "<written>", "<returned>"


class Aliasing(Flow[tuple[str, Origin]]):
    def __init__(self, frame: Frame, known: dict[Frame, Aliasing]) -> None:
        """`known` has the functions that were looked at already."""
        self._frame, self._known = frame, known
        self._facts: set[tuple[str, Origin]] = set()
        self._before: dict[ast.AST, Facts] = {}
        self._values: dict[ast.expr, tuple[Origins, Facts]] = {}
        self._end: Facts | None = None
        self.calls = Treatments(frame, self._of)
        known[frame] = self
        start = {(name, Origin(name)) for name in parameters_of(frame.body)}
        start |= {(name, Origin(None)) for name in bindings_of(frame.body) if frame.is_top_level}
        self._end = self.through(frame.statements, frozenset(start))

    def holders(self, name: str, statement: ast.stmt) -> set[str] | None:
        """The variables that share with `name` before `statement`; None if others may, too."""
        facts = self._before.get(statement, frozenset())
        return _holders(_held(name, facts), facts)

    def is_sole_holder(self, name: str, statement: ast.stmt, *, inclusive: bool) -> bool:
        """Whether nothing but `name` leads to its memory, from `statement` or its end on."""
        found, body = self.holders(name, statement), self._frame.body
        return found is not None and not any(
            is_live(other, body, statement, inclusive=inclusive) for other in found - {name}
        )

    def is_private(self, node: ast.expr) -> bool:
        """Whether nothing leads to the memory of `node`'s value but that value."""
        found = _holders(*self._values[node]) if node in self._values else None
        if found is None or isinstance(self._frame.body, ast.Lambda):
            return found is not None and not found
        statement = self._frame.document.statement_of(node)
        if found and hasattr(statement, "body"):
            return False
        return not self._is_read_in(statement, node, found) and not any(
            is_live(name, self._frame.body, statement) for name in found
        )

    @staticmethod
    def _is_read_in(statement: ast.stmt, node: ast.expr, names: set[str]) -> bool:
        rest = set(ast.walk(statement)) - set(ast.walk(node))
        return any(
            isinstance(n, ast.Name) and n.id in names and isinstance(n.ctx, ast.Load) for n in rest
        )

    def of_parameter(self, name: str) -> Treatment:
        if self._end is None:
            return ANYTHING  # the function calls itself
        return Treatment(
            *((mark, Origin(name)) in self._end for mark in (_WRITTEN, _RETURNED, _KEPT))
        )

    def returns_shared(self) -> bool:
        """Whether the function's result may be held by others than its arguments."""
        if self._end is None:
            return True
        own = parameters_of(self._frame.body)[:1] if self._is_method() else []
        shared = OUTSIDE | {Origin(name) for name in own} | _held(_KEPT, self._end)
        return not shared.isdisjoint(_held(_RETURNED, self._end))

    def _is_method(self) -> bool:
        return isinstance(self._frame.document.parent(self._frame.body), ast.ClassDef)

    def _of(self, frame: Frame) -> Aliasing:
        return self._known.get(frame) or Aliasing(frame, self._known)

    def before(self, statement: ast.stmt, facts: Facts) -> Facts:
        self._before[statement] = self._before.get(statement, frozenset()) | facts
        return facts

    def bind_element(self, loop: ast.For | ast.AsyncFor, facts: Facts) -> Facts:
        self._facts = set(facts)
        origins = self._values[loop.iter][0]
        # The elements of one collection stay in it, so the next pass finds them again.
        is_range = isinstance(loop.iter, ast.Call) and self._frame.refers_to(loop.iter.func, range)
        self._assign(loop.target, self._fresh(loop) if is_range else origins | OUTSIDE)
        return frozenset(self._facts)

    def apply(self, node: ast.AST, facts: Facts) -> Facts:
        self._facts = set(facts)
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(parts)) if len(targets) == len(parts):
                for target, origins in zip(targets, list(map(self._value, parts)), strict=True):
                    self._assign(target, origins)
            case ast.Assign(targets, value):
                origins = self._value(value)
                for target in targets:
                    self._assign(target, origins, value)
            case ast.AnnAssign(target, value=ast.expr() as value) | ast.withitem(value, target):
                origins = self._value(value)
                if target:
                    self._assign(target, origins)
            case ast.AugAssign(target, _, value):
                added, held = self._value(value), self._value(target)
                self._mark(_WRITTEN, held)
                if any(values.is_a(each, list, tuple) for each in self._frame.resolve(target)):
                    self._mark(_KEPT, added)
            case ast.Return(ast.expr() as value):
                self._mark(_RETURNED, self._value(value))
            case ast.expr():
                self._value(node)
            case ast.FunctionDef() | ast.ClassDef():
                self._capture(node)
            case _:
                for part in ast.iter_child_nodes(node):
                    if isinstance(part, ast.expr):
                        self._value(part)
        return frozenset(self._facts)

    @functools.cached_property
    def _seen_by_functions(self) -> set[str]:
        """The variables that a function reads from outside itself, and so may hand on."""
        frame = self._frame
        inner = [node for node in own_nodes(*frame.statements) if isinstance(node, Function)]
        known = frame.frames.surroundings.everything if frame.is_top_level else ()
        inner += [
            v.node for v in known if isinstance(v, UserFunction) and v.namespace == frame.namespace
        ]
        return set().union(*map(free_names, inner))

    def _capture(self, definition: ast.AST) -> None:
        for name in free_names(definition):
            self._mark(_KEPT, _held(name, self._facts))

    def _mark(self, holder: str, origins: Origins) -> None:
        self._facts |= {(holder, origin) for origin in origins}

    def _assign(self, target: ast.expr, origins: Origins, value: ast.expr | None = None) -> None:
        match target:
            case ast.Name(name) if is_local(name, self._frame.body):
                self._facts = {fact for fact in self._facts if fact[0] != name}
                self._mark(name, origins)
                self._mark(_KEPT, origins if name in self._seen_by_functions else frozenset())
            case ast.Tuple(parts) | ast.List(parts):
                own = frozenset({Origin(value)} if value else ()) & origins
                for part in parts:  # the results of one call are apart; the run confirms it
                    self._assign(part, origins - own | self._fresh(part) if own else origins)
            case ast.Subscript(whole):
                self._mark(_WRITTEN, self._value(whole))
                if not all(map(values.is_tensor, self._frame.resolve(whole))):
                    self._mark(_KEPT, origins)
            case ast.Attribute(owner) if all(
                values.is_a(v, FunctionCtx) for v in self._frame.resolve(owner)
            ):
                pass  # saving it for backward is what the finding is about
            case ast.Starred(inner):
                self._assign(inner, origins)
            case _:
                self._mark(_KEPT, origins)

    def _fresh(self, node: ast.AST) -> Origins:
        origin, old = Origin(node), Origin(node, is_old=True)
        self._facts = {(holder, old if held == origin else held) for holder, held in self._facts}
        return frozenset({origin})

    def _value(self, node: ast.expr) -> Origins:
        origins = self._evaluate(node)
        earlier, facts = self._values.get(node, (frozenset(), frozenset()))
        self._values[node] = (earlier | origins, facts | self._facts)
        return origins

    def _all(self, nodes: Iterable[ast.AST | None]) -> Origins:
        return frozenset().union(*(self._value(n) for n in nodes if isinstance(n, ast.expr)))

    def _evaluate(self, node: ast.expr) -> Origins:
        match node:
            case ast.Name(name):
                return _held(name, self._facts) or OUTSIDE
            case ast.Attribute(owner, name):
                found = self._value(owner)
                if name == "grad":
                    return OUTSIDE
                return self._fresh(node) if name in values.METADATA else found
            case ast.Subscript(whole, index):
                self._value(index)
                return self._value(whole)
            case ast.IfExp(test, first, second):
                self._value(test)
                return self._all([first, second])
            case ast.NamedExpr(target, value):
                self._assign(target, found := self._value(value))
                return found
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                outer = set(self._facts)
                for generator in node.generators:
                    self._assign(generator.target, self._value(generator.iter))
                    self._all(generator.ifs)
                found = self._value(node.value if isinstance(node, ast.DictComp) else node.elt)
                own = expressions.names_bound(*(each.target for each in node.generators))
                self._facts = {f for f in self._facts if f[0] not in own} | {
                    f for f in outer if f[0] in own
                }
                return found
            case ast.Lambda():
                self._capture(node)
                return OUTSIDE
            case ast.Yield(value) | ast.YieldFrom(value) | ast.Await(value):
                self._mark(_KEPT, found := self._all([value]))
                self._mark(_RETURNED, found)
                return OUTSIDE
            case ast.Call():
                return self._call(node)
        parts = self._all(ast.iter_child_nodes(node))
        is_computed = all(
            v is values.COMPUTED or isinstance(v, Constant) for v in self._frame.resolve(node)
        )
        is_computed &= not isinstance(node, ast.BoolOp | ast.Starred)
        return self._fresh(node) | (frozenset() if is_computed else parts)

    def _call(self, call: ast.Call) -> Origins:
        frame = self._frame
        owner = expressions.receiver(call)
        if owner is None:
            self._value(call.func)
        callees = frame.callees(call)
        is_layer = any(values.is_a(each, nn.Module) for each in frame.resolve(call.func))
        is_package = owner is not None and all(
            isinstance(v, Installed) for v in frame.resolve(owner)
        )
        found = {given: self._value(given) for given in filter(None, [owner, *arguments_of(call)])}
        result: set[Origin] = set()
        for given, origins in found.items():
            if given is owner and (is_layer or is_package):
                continue
            treatment = self.calls.of_argument(call, given)
            self._mark(_WRITTEN, origins if treatment.writes else frozenset())
            self._mark(_KEPT, origins if treatment.keeps else frozenset())
            result |= origins if treatment.returns else set()
        is_shared = (
            any(map(self.calls.shares_result, frame.resolve(call.func)))
            if is_layer
            else any(map(self.calls.callee_shares, callees))
        )
        return self._fresh(call) | result | (OUTSIDE if is_shared else set())


def _held(holder: str, facts: Iterable[tuple[str, Origin]]) -> Origins:
    return frozenset(origin for name, origin in facts if name == holder)


def _holders(origins: Origins, facts: Facts) -> set[str] | None:
    found = {name for name, origin in facts if origin in origins} - {_WRITTEN, _RETURNED}
    return None if not origins or _KEPT in found or any(o.is_foreign for o in origins) else found
