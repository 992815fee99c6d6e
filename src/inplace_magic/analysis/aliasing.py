"""Who else may hold the memory behind an expression, on any path through its function."""

from __future__ import annotations

import ast
import functools
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from torch import nn
from torch.autograd.function import FunctionCtx

from inplace_magic.analysis import values
from inplace_magic.analysis.evidence import Evidence
from inplace_magic.analysis.flow import Flow
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.liveness import is_live
from inplace_magic.analysis.treatments import ANYTHING, Treatment, Treatments
from inplace_magic.model.objects import Constant, Installed, UserFunction
from inplace_magic.source import expressions
from inplace_magic.source.document import Function
from inplace_magic.source.names import (
    bindings_of,
    free_names,
    is_local,
    loads,
    names_bound,
    own_nodes,
    parameters_of,
)


class Origin(NamedTuple):
    """An origin is where a memory comes from. It stands for that memory."""

    source: Hashable  # the node that made it, the name of a parameter, or None for anywhere else
    is_old: bool = False  # made in an earlier pass of a loop

    @property
    def is_foreign(self) -> bool:
        return self.source is None or isinstance(self.source, str)


Origins = frozenset[Origin]
Facts = frozenset[tuple[str, Origin]]  # a variable, or one of the marks below, and what it holds
OUTSIDE: Origins = frozenset({Origin(None)})
_KEPT, _WRITTEN, _RETURNED = "<kept>", "<written>", "<returned>"


class Aliasing(Flow[tuple[str, Origin]]):
    """Follows which variables of one frame may hold which memories, statement by statement.

    A fact pairs a variable with the origin of a memory that it may hold. Three marks act as
    further variables: they hold what was written, what was returned, and what something outside
    the frame has kept. From these marks, a caller learns what becomes of its arguments. `known`
    has the frames that were analysed already, and this one adds itself.
    """

    def __init__(self, frame: Frame, known: dict[Frame, Aliasing], evidence: Evidence) -> None:
        self._frame, self._known, self._evidence = frame, known, evidence
        self._facts: set[tuple[str, Origin]] = set()
        self._before: dict[ast.AST, Facts] = {}
        self._values: dict[ast.expr, tuple[Origins, Facts]] = {}
        self._end: Facts | None = None
        self.calls = Treatments(frame, self._of, evidence)
        known[frame] = self
        start = {(name, Origin(name)) for name in parameters_of(frame.body)}
        if frame.is_top_level:  # an earlier cell may have set any of its variables
            start |= {(name, Origin(None)) for name in bindings_of(frame.body)}
        self._end = self.through(frame.statements, frozenset(start))

    def holders(self, name: str, statement: ast.stmt, own: Collection[str] = ()) -> set[str] | None:
        """Return the variables that may hold the memory of `name` before `statement`.

        The answer is None if something other than a variable of this frame may hold it too.
        That includes a caller, except through the `own` parameters, which all callers give away.
        """
        facts = self._before.get(statement, frozenset())
        return _holders(_held(name, facts), facts, own)

    def is_sole_holder(self, name: str, statement: ast.stmt, *, inclusive: bool) -> bool:
        """Tell whether only `name` is used to reach its memory after `statement`.

        With `inclusive`, the statement itself counts too.
        """
        found, body = self.holders(name, statement), self._frame.body
        return found is not None and not any(
            is_live(other, body, statement, inclusive=inclusive) for other in found - {name}
        )

    def parameters_behind(self, node: ast.expr) -> set[str]:
        """Return the parameters whose memory the value of `node` may share."""
        origins = self._values[node][0] if node in self._values else ()
        return {origin.source for origin in origins if isinstance(origin.source, str)}

    def is_private(self, node: ast.expr, own: Collection[str] = ()) -> bool:
        """Tell whether nothing leads to the memory of `node`'s value but that value."""
        found = _holders(*self._values[node], own) if node in self._values else None
        if found is None or isinstance(self._frame.body, ast.Lambda):
            return found is not None and not found
        statement = self._frame.document.statement_of(node)
        if found and (hasattr(statement, "body") or self._is_repeated(node)):
            return False
        other_reads = set(loads(statement)) - set(loads(node))
        if any(read.id in found for read in other_reads):
            return False
        return not any(is_live(name, self._frame.body, statement) for name in found)

    def _is_repeated(self, node: ast.expr) -> bool:
        """In `sum(op(x) for op in ops)`, the next item reads `x` again."""
        return any(hasattr(each, "generators") for each in self._frame.document.ancestors(node))

    def of_parameter(self, name: str) -> Treatment:
        if self._end is None:
            return ANYTHING  # the function calls itself
        marks = {holder for holder, origin in self._end if origin == Origin(name)}
        return Treatment(_WRITTEN in marks, _RETURNED in marks, _KEPT in marks)

    def returns_shared(self) -> bool:
        """Tell whether the function's result may be held by anything but its arguments."""
        if self._end is None:
            return True
        own = parameters_of(self._frame.body)[:1] if self._is_method() else []
        shared = OUTSIDE | {Origin(name) for name in own} | _held(_KEPT, self._end)
        return not shared.isdisjoint(_held(_RETURNED, self._end))

    def _is_method(self) -> bool:
        return isinstance(self._frame.document.parent(self._frame.body), ast.ClassDef)

    def _of(self, frame: Frame) -> Aliasing:
        return self._known.get(frame) or Aliasing(frame, self._known, self._evidence)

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
                self._assign_pairs(targets, parts)
            case ast.Assign(targets, value):
                origins = self._value(value)
                for target in targets:
                    self._assign(target, origins, value)
            case ast.AnnAssign(target, value=ast.expr() as value) | ast.withitem(value, target):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, _, value):
                self._update(target, value)
            case ast.Return(ast.expr() as value):
                self._mark(_RETURNED, self._value(value))
            case ast.expr():
                self._value(node)
            case ast.FunctionDef() | ast.ClassDef():
                self._capture(node)
            case _:
                self._all(ast.iter_child_nodes(node))
        return frozenset(self._facts)

    @functools.cached_property
    def _seen_by_functions(self) -> set[str]:
        """These are the variables that a function reads from outside itself, and so may hand on."""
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
        if holder == _WRITTEN:  # Only a caller asks, and the rest would pile up in a long cell.
            origins = frozenset(origin for origin in origins if origin.is_foreign)
        self._facts |= {(holder, origin) for origin in origins}

    def _assign(
        self, target: ast.expr | None, origins: Origins, value: ast.expr | None = None
    ) -> None:
        match target:
            case ast.Name(name) if is_local(name, self._frame.body):
                self._rebind(name, origins)
            case ast.Tuple(parts) | ast.List(parts):
                self._unpack(parts, origins, value)
            case ast.Subscript(whole):
                self._mark(_WRITTEN, self._value(whole))
                if not all(map(values.is_tensor, self._frame.resolve(whole))):
                    self._store(origins, whole)
            case ast.Attribute(owner) if self._is_context(owner):
                pass  # saving it for backward is what the finding is about
            case ast.Starred(inner):
                self._assign(inner, origins)
            case ast.expr():
                self._mark(_KEPT, origins)

    def _store(self, origins: Origins, owner: ast.expr | None) -> None:
        """A list or a dictionary of this frame's own holds what it is given. Others keep it."""
        is_plain = owner and all(values.is_a(v, list, dict) for v in self._frame.resolve(owner))
        containers = self._values[owner][0] if owner and is_plain else OUTSIDE
        holders = {holder for holder, origin in self._facts if origin in containers} - {_WRITTEN}
        if any(origin.is_foreign for origin in containers):
            holders.add(_KEPT)
        for holder in holders:
            self._mark(holder, origins)

    def _is_context(self, node: ast.expr) -> bool:
        return all(values.is_a(value, FunctionCtx) for value in self._frame.resolve(node))

    def _rebind(self, name: str, origins: Origins) -> None:
        self._facts = {(holder, origin) for holder, origin in self._facts if holder != name}
        self._mark(name, origins)
        if name in self._seen_by_functions:
            self._mark(_KEPT, origins)

    def _assign_pairs(self, targets: list[ast.expr], parts: list[ast.expr]) -> None:
        evaluated = [self._value(part) for part in parts]  # all come first, as in `a, b = b, a`
        for target, origins in zip(targets, evaluated, strict=True):
            self._assign(target, origins)

    def _unpack(self, targets: list[ast.expr], origins: Origins, value: ast.expr | None) -> None:
        """The new results of one call are taken to be separate memories. The run confirms it."""
        is_new = value is not None and Origin(value) in origins
        for target in targets:
            held = (origins - {Origin(value)}) | self._fresh(target) if is_new else origins
            self._assign(target, held)

    def _update(self, target: ast.expr, value: ast.expr) -> None:
        added = self._value(value)
        self._mark(_WRITTEN, self._value(target))
        if any(values.is_a(each, list, tuple) for each in self._frame.resolve(target)):
            self._mark(_KEPT, added)

    def _fresh(self, node: ast.AST) -> Origins:
        """Let `node` make a new memory, which ages the one that it made in an earlier pass."""
        origin, old = Origin(node), Origin(node, is_old=True)
        self._facts = {(holder, old if held == origin else held) for holder, held in self._facts}
        return frozenset({origin})

    def _value(self, node: ast.expr) -> Origins:
        """Evaluate `node`, and remember what it held and who else did."""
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
            case ast.Attribute():
                return self._attribute(node)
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
                return self._comprehension(node)
            case ast.Lambda():
                self._capture(node)
                return OUTSIDE
            case ast.Yield(value) | ast.YieldFrom(value) | ast.Await(value):
                self._mark(_KEPT, found := self._all([value]))
                self._mark(_RETURNED, found)
                return OUTSIDE
            case ast.Call():
                return self._call(node)
        return self._combination(node)

    def _attribute(self, node: ast.Attribute) -> Origins:
        of_owner = self._value(node.value)
        if node.attr == "grad":
            return OUTSIDE
        return self._fresh(node) if node.attr in values.METADATA else of_owner

    def _comprehension(
        self, node: ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp
    ) -> Origins:
        own = names_bound(*(generator.target for generator in node.generators))
        shadowed = {(holder, origin) for holder, origin in self._facts if holder in own}
        for generator in node.generators:
            self._assign(generator.target, self._value(generator.iter))
            self._all(generator.ifs)
        found = self._value(node.value if isinstance(node, ast.DictComp) else node.elt)
        self._facts = {(holder, origin) for holder, origin in self._facts if holder not in own}
        self._facts |= shadowed
        return found

    def _combination(self, node: ast.expr) -> Origins:
        """Arithmetic makes a new memory, while a container or an `or` also holds its parts."""
        parts = self._all(ast.iter_child_nodes(node))
        results = self._frame.resolve(node)
        is_computed = all(each is values.COMPUTED or isinstance(each, Constant) for each in results)
        if is_computed and not isinstance(node, ast.BoolOp | ast.Starred):
            return self._fresh(node)
        return self._fresh(node) | parts

    def _call(self, call: ast.Call) -> Origins:
        frame = self._frame
        owner = expressions.receiver(call)
        if owner is None:
            self._value(call.func)
        callees = frame.callees(call)
        is_layer = any(values.is_a(each, nn.Module) for each in frame.resolve(call.func))
        owner_is_passed = owner is not None and not (self._is_package(owner) or is_layer)
        returned = self._pass_arguments(call, owner_is_passed)
        if is_layer:
            is_shared = any(map(self.calls.shares_result, frame.resolve(call.func)))
        else:
            is_shared = any(self.calls.callee_shares(callee, call) for callee in callees)
        return self._fresh(call) | returned | (OUTSIDE if is_shared else set())

    def _is_package(self, node: ast.expr) -> bool:
        return all(isinstance(value, Installed) for value in self._frame.resolve(node))

    def _pass_arguments(self, call: ast.Call, owner_is_passed: bool) -> Origins:
        """Mark what the call writes and keeps, and return what it may hand back."""
        owner = expressions.receiver(call)
        arguments = filter(None, [owner, *expressions.arguments_of(call)])
        evaluated = {argument: self._value(argument) for argument in arguments}
        returned: Origins = frozenset()
        for argument, origins in evaluated.items():
            if argument is owner and not owner_is_passed:
                continue
            treatment = self.calls.of_argument(call, argument)
            if treatment.writes:
                self._mark(_WRITTEN, origins)
            if treatment.keeps and expressions.called_name(call) in ("append", "insert", "extend"):
                self._store(origins, owner)
            elif treatment.keeps:
                self._mark(_KEPT, origins)
            if treatment.returns:
                returned |= origins
        return returned


def _held(holder: str, facts: Iterable[tuple[str, Origin]]) -> Origins:
    return frozenset(origin for name, origin in facts if name == holder)


def _holders(origins: Origins, facts: Facts, own: Collection[str]) -> set[str] | None:
    found = {name for name, origin in facts if origin in origins} - {_WRITTEN, _RETURNED}
    is_foreign = not origins or any(each.is_foreign and each.source not in own for each in origins)
    return None if is_foreign or _KEPT in found else found
