"""Resolves the expressions of one function call, or of a top level, to the objects behind them."""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Mapping

from torch import nn

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.callees import (
    Callee,
    LayerCall,
    LibraryCall,
    Operation,
    UserCall,
    find_callees,
)
from inplace_magic.analysis.values import (
    COMPUTED,
    FROM_LIBRARY,
    UNKNOWN,
    StandIn,
    Value,
    Values,
    only,
    union,
)
from inplace_magic.model.objects import (
    OPAQUE,
    Constant,
    Installed,
    Instance,
    Surroundings,
    TensorObject,
    UserFunction,
)
from inplace_magic.source.document import Document
from inplace_magic.source.names import (
    Binding,
    Body,
    bindings_of,
    own_nodes,
    parameters_of,
    statements_of,
)
from inplace_magic.source.registry import is_installed

_LISTING = ("parameters", "named_parameters", "buffers", "named_buffers", "state_dict")


class Frames:
    """Makes one `Frame` for each function and set of arguments."""

    def __init__(self, surroundings: Surroundings) -> None:
        self.surroundings = surroundings
        self.running: dict[Body, dict[str, Value]] = {}  # the variables of those on the stack
        self._made: dict[object, Frame] = {}

    def get(self, function: UserFunction, given: Mapping[str, Values], depth: int = 0) -> Frame:
        key = (function.node, id(function.closure) * bool(function.closure), *given.items())
        if key not in self._made:
            known = {name: only(value) for name, value in function.closure.items()} | dict(given)
            frame = Frame(self, function.document, function.node, function.namespace, known)
            frame.depth, self._made[key] = depth, frame
        return self._made[key]


class Frame:
    depth = 0

    def __init__(
        self,
        frames: Frames,
        document: Document,
        body: Body,
        namespace: int,
        given: Mapping[str, Values],
    ) -> None:
        self.frames = frames
        self.document = document
        self.body = body
        self.namespace = namespace
        self.given = given
        self.globals = frames.surroundings.namespaces.get(namespace, {})
        self.seen = self.globals if self.is_top_level else frames.running.get(body, {})
        self._names: dict[str, Values] = {}
        self._resolved: dict[ast.AST, Values] = {}
        self._callees: dict[ast.Call, list[Callee]] = {}

    @property
    def is_top_level(self) -> bool:
        return isinstance(self.body, ast.Module)

    @property
    def statements(self) -> list[ast.stmt]:
        return statements_of(self.body)

    def current(self, node: ast.expr) -> Value | None:
        """What a name, attribute or item held when the fault showed."""
        match node:
            case ast.Constant(value):
                return Constant(value)
            case ast.Name(name):
                is_own = name in bindings_of(self.body) or name in parameters_of(self.body)
                return self.seen.get(name, None if is_own else self.globals.get(name))
            case ast.Attribute(inner, name) if isinstance(owner := self.current(inner), Instance):
                (found,) = values.attribute(owner, name)
                return None if found is OPAQUE or found is owner else found
            case ast.Subscript(inner, index) if isinstance(whole := self.current(inner), Instance):
                key = self.current(index)
                return whole.items.get(key.value) if isinstance(key, Constant) else None
        return None

    def resolve(self, node: ast.AST) -> Values:
        """Everything that `node` may evaluate to, at any time."""
        if node not in self._resolved:
            self._resolved[node] = frozenset()  # for an expression that leads back to itself
            self._resolved[node] = self._resolve(node)
        return self._resolved[node]

    def refers_to(self, node: ast.expr, *installed: object) -> bool:
        found = self.resolve(node)
        return bool(found) and all(isinstance(v, Installed) and v.value in installed for v in found)

    def lookup(self, name: str) -> Values:
        if name not in self._names:
            self._names[name] = self.given.get(name, frozenset())
            if name in self.seen:
                self._names[name] |= {self.seen[name]}
            self._names[name] = self._lookup(name)
        return self._names[name]

    def _lookup(self, name: str) -> Values:
        bound = bindings_of(self.body).get(name, [])
        found = self.given.get(name, frozenset()) | union(self._bound(name, each) for each in bound)
        is_given = name in parameters_of(self.body) and found - UNKNOWN
        if name in self.seen and not is_given:
            # The run shows what an assignment that cannot be followed has produced.
            held = self.seen[name]
            vague = {v for v in found if v is OPAQUE or v is FROM_LIBRARY or isinstance(v, StandIn)}
            return (found if isinstance(held, Constant) else found - vague) | {held}
        if found or name in parameters_of(self.body):
            return found or UNKNOWN
        outer = self.frames.running.get(self.document.scope_of(self.body), {})  # type: ignore[call-overload]
        if shared := outer.get(name) or self.globals.get(name):
            return only(shared)
        return only(Installed(vars(builtins)[name])) if name in vars(builtins) else UNKNOWN

    def _assigned(self, name: str) -> Values:
        plain = (b for b in bindings_of(self.body)[name] if not b.is_update)
        return self._names[name] | union(self._bound(name, each) for each in plain)

    def _bound(self, name: str, binding: Binding) -> Values:
        source, position = binding.source, binding.position
        match source:
            case ast.FunctionDef():
                return only(self.define(source)) if name not in self.seen else frozenset()
            case ast.Import() | ast.ImportFrom():
                return _imported(source, name)
            case ast.AugAssign():  # a tensor stays itself, a number does not
                is_number = any(isinstance(value, Constant) for value in self._assigned(name))
                return frozenset([COMPUTED] * is_number)
            case ast.expr():
                pass
            case _:
                return UNKNOWN
        is_element = binding.is_element
        while position:
            match source:
                case ast.Tuple(parts) if not is_element and position[0] < len(parts):
                    source = parts[position[0]]
                case ast.Call(func, parts) if is_element and self.refers_to(func, zip):
                    source = parts[min(position[0], len(parts) - 1)]
                case ast.Call(func, [inner, *_]) if is_element and self.refers_to(func, enumerate):
                    if position[0] == 0:
                        return only(COMPUTED)
                    source = inner
                case _:
                    break
            position = position[1:]
        found = self.resolve(source)
        found = union(map(values.elements, found)) if is_element else found
        for index in position:
            found = union(_unpacked(value, index) for value in found)
        return found

    def define(self, node: ast.FunctionDef | ast.Lambda) -> UserFunction:
        names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        free = () if self.is_top_level else names - {*bindings_of(node), *parameters_of(node)}
        found = {name: list(self.lookup(name)) for name in free}
        closure = {
            name: held[0] if len(held) == 1 and not isinstance(held[0], values.Gradient) else OPAQUE
            for name, held in found.items()
        }
        return UserFunction(self.document, node, self.namespace, closure)

    def _resolve(self, node: ast.AST) -> Values:
        match node:
            case ast.Constant(value):
                return only(Constant(value))
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
                return only(Constant(-number))
            case ast.Name(name):
                return self.lookup(name)
            case ast.Attribute(owner, name):
                return union(values.attribute(each, name) for each in self.resolve(owner))
            case ast.Subscript(whole, ast.Slice()):
                return self.resolve(whole)
            case ast.Subscript(whole, index):
                return union(values.item(each, self.resolve(index)) for each in self.resolve(whole))
            case ast.IfExp(_, first, second):
                return self.resolve(first) | self.resolve(second)
            case ast.BoolOp(_, parts):
                return union(map(self.resolve, parts))
            case ast.NamedExpr(_, inner) | ast.Starred(inner):
                return self.resolve(inner)
            case ast.List(parts) | ast.Tuple(parts) | ast.Set(parts):
                if any(isinstance(part, ast.Starred) for part in parts):
                    return only(values.container(list, union(map(self.resolve, parts))))
                return only(values.literal(list, dict(enumerate(map(self.resolve, parts)))))
            case ast.ListComp(part) | ast.GeneratorExp(part) | ast.SetComp(part):
                return only(values.container(list, self.resolve(part)))
            case ast.Dict(keys, parts):
                pairs = zip(keys, map(self.resolve, parts), strict=True)
                return only(
                    values.literal(dict, {getattr(k, "value", object()): v for k, v in pairs})
                )
            case ast.DictComp(_, part):
                return only(values.container(dict, self.resolve(part)))
            case ast.Lambda():
                return only(self.define(node))
            case ast.BinOp(left, _, right):
                sides = self.resolve(left) | self.resolve(right)
                return frozenset(v for v in sides if values.is_a(v, list, tuple)) or only(COMPUTED)
            case ast.Call():
                return union(self._result(node, callee) for callee in self.callees(node))
        return only(COMPUTED)

    def _result(self, call: ast.Call, callee: Callee) -> Values:
        match callee:
            case UserCall(frame) if getattr(frame.body, "name", "") != "__init__":
                exits = (n for n in own_nodes(*frame.statements) if isinstance(n, ast.Return))
                found = union(frame.resolve(each.value) for each in exits if each.value)
                return found or only(FROM_LIBRARY)
            case UserCall(frame):
                return frame.lookup(parameters_of(frame.body)[0])
            case Operation(name, [first, *_]) if torch_facts.may_return_argument(name):
                held = (v for v in self.resolve(first) if values.is_tensor(v))
                return frozenset(held) or only(COMPUTED)
            case Operation() | LayerCall():
                return only(COMPUTED)
            case LibraryCall(name, Instance() as owner) if owner.is_a(nn.Module):
                if name in _LISTING:
                    return only(values.container(list, values.own_tensors(owner)))
                is_listing = name.endswith(("modules", "children"))
                parts = values.container(list, values.submodules(owner))
                return only(parts if is_listing else owner if hasattr(nn.Module, name) else OPAQUE)
            case LibraryCall(name, Instance() as owner) if owner.is_a(*values.PLAIN_DATA):
                return values.elements(owner) if name in ("get", "pop") else only(owner)
            case LibraryCall(function=function) if function in torch_facts.REGROUPING:
                inside = union(map(values.elements, union(map(self.resolve, call.args))))
                if function in (next, min, max, sum):
                    return only(COMPUTED) if function is sum else inside
                return only(values.container(list, inside))
            case LibraryCall(function=type() as kind):
                return only(StandIn(kind.__name__, kind.__mro__, complete=False))
            case LibraryCall():
                return only(FROM_LIBRARY)
        return UNKNOWN

    def callees(self, call: ast.Call) -> list[Callee]:
        if call not in self._callees:
            self._callees[call] = []
            self._callees[call] = list(dict.fromkeys(find_callees(self, call))) or [None]
        return self._callees[call]


def _unpacked(whole: Value, index: int) -> Values:
    if isinstance(whole, Instance) and not whole.is_a(
        *values.PLAIN_DATA, nn.Sequential, nn.ModuleList
    ):
        return only(whole)  # as the values of `named_children()`: the pairs are not modelled
    return (
        only(whole)
        if isinstance(whole, TensorObject)
        else values.item(whole, only(Constant(index)))
    )


def _imported(statement: ast.Import | ast.ImportFrom, name: str) -> Values:
    alias = next(a for a in statement.names if (a.asname or a.name.partition(".")[0]) == name)
    is_whole = isinstance(statement, ast.Import)
    path = (alias.name if alias.asname else name) if is_whole else getattr(statement, "module", "")
    module = sys.modules.get(path)
    filename = getattr(module, "__file__", None)
    if module is None or (filename and not is_installed(filename)):
        return UNKNOWN
    return only(Installed(module)) if is_whole else values.attribute(Installed(module), alias.name)
