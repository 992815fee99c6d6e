"""Resolves the expressions of one function call, or of a top level, to the objects behind them."""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from torch import nn

from inplace_magic.analysis import dispatch, torch_facts, values
from inplace_magic.analysis.dispatch import Entry, LayerCall, LibraryCall, Operation, Target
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
    UserFunction,
)
from inplace_magic.source.document import Document
from inplace_magic.source.names import (
    Binding,
    Body,
    bindings_of,
    defaults_of,
    imported_name,
    names_deleted,
    names_in,
    own_nodes,
    parameters_of,
    statements_of,
)
from inplace_magic.source.registry import is_installed

MAX_DEPTH = 12
MAX_NESTING = 80  # of expressions that wait for one another, well within Python's recursion limit
_LISTING = ("parameters", "named_parameters", "buffers", "named_buffers", "state_dict")


@dataclass(frozen=True)
class UserCall:
    """A call runs one of the user's functions, in `frame`."""

    frame: Frame
    arguments: tuple[tuple[str, ast.expr], ...]  # the parameter that each expression goes to


Callee = UserCall | Operation | LayerCall | LibraryCall | None  # None stands for unknown code


class Frames:
    """Makes one `Frame` for each function and set of arguments."""

    def __init__(
        self, surroundings: Surroundings, entered_by: Callable[[ast.Call], list[Value]]
    ) -> None:
        self.surroundings = surroundings
        self.entered_by = entered_by  # gives the user's functions that a call was seen to run
        self.running: dict[ast.AST, dict[str, Value]] = {}  # the locals of functions on the stack
        self.nesting = 0
        self._made: dict[object, Frame] = {}

    def get(self, function: UserFunction, given: Mapping[str, Values], depth: int = 0) -> Frame:
        key = (function.node, id(function.closure) if function.closure else None, *given.items())
        if key not in self._made:
            known = {name: only(value) for name, value in function.closure.items()} | dict(given)
            self._made[key] = Frame(
                self, function.document, function.node, function.namespace, known, depth
            )
        return self._made[key]


class Frame:
    """A frame is one of the user's functions with the arguments of one call, or a top level.

    It tells what an expression may evaluate to (`resolve`) and what a call may run (`callees`),
    without running anything. It follows the assignments of its body, in no order, and adds what
    the variables held when the fault showed. An answer is therefore a set of possibilities, in
    which `OPAQUE` stands for all that could not be followed. Calling one of the user's functions
    leads to another frame. Every answer is kept.
    """

    def __init__(
        self,
        frames: Frames,
        document: Document,
        body: Body,
        namespace: int,
        given: Mapping[str, Values],
        depth: int = 0,
    ) -> None:
        self.frames = frames
        self.document = document
        self.body = body
        self.namespace = namespace
        self.given = given  # the values of its parameters and of its closure
        self.globals = frames.surroundings.namespaces.get(namespace, {})
        self.seen = self.globals if self.is_top_level else frames.running.get(body, {})
        self._depth = depth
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
        """Return what a name, an attribute or an item held when the fault showed."""
        match node:
            case ast.Constant(value):
                return Constant(value)
            case ast.Name(name):
                is_own = name in bindings_of(self.body) or name in parameters_of(self.body)
                return self.seen.get(name, None if is_own else self.globals.get(name))
            case ast.Attribute(inner, name) if isinstance(owner := self.current(inner), Instance):
                found = values.attribute(owner, name)
                return None if found is OPAQUE or found is owner else found
            case ast.Subscript(inner, index) if isinstance(whole := self.current(inner), Instance):
                key = self.current(index)
                return whole.items.get(key.value) if isinstance(key, Constant) else None
        return None

    def resolve(self, node: ast.AST) -> Values:
        """Return everything that `node` may evaluate to, at any time."""
        if node not in self._resolved:
            if self.frames.nesting >= MAX_NESTING:
                return UNKNOWN
            self._resolved[node] = frozenset()  # for an expression that leads back to itself
            self.frames.nesting += 1
            try:
                self._resolved[node] = self._resolve(node)
            finally:
                self.frames.nesting -= 1
        return self._resolved[node]

    def resolve_all(self, nodes: list[ast.expr]) -> Values:
        return union(map(self.resolve, nodes))

    def refers_to(self, node: ast.expr, *installed: object) -> bool:
        """Tell whether `node` is certain to be one of these installed objects."""
        found = self.resolve(node)
        return bool(found) and all(isinstance(v, Installed) and v.value in installed for v in found)

    def lookup(self, name: str) -> Values:
        """Return everything that a variable may hold, at any time."""
        if name not in self._names:
            # An assignment such as `x = f(x)` finds this first answer.
            self._names[name] = self.given.get(name, frozenset())
            if name in self.seen:
                self._names[name] |= {self.seen[name]}
            self._names[name] = self._lookup(name)
        return self._names[name]

    def callees(self, call: ast.Call) -> list[Callee]:
        """Return everything that `call` may run directly. The list is never empty."""
        if call not in self._callees:
            self._callees[call] = []  # for a call that leads back to itself
            found = (self._callee(target, call) for target in self._targets(call))
            self._callees[call] = list(dict.fromkeys(found)) or [None]
        return self._callees[call]

    def calling(self, function: Value) -> list[Callee]:
        """Return what runs if installed code calls `function`, with unknown arguments."""
        return [self._callee(target, None) for target in dispatch.of_value(function, None)]

    # Variables

    def _lookup(self, name: str) -> Values:
        found = self.given.get(name, frozenset()) | self._assigned(name)
        is_parameter = name in parameters_of(self.body)
        # In `Trainer().fit()`, `self` is given only a stand-in for the object that was seen.
        seen_class = getattr(self.seen.get(name), "user_class", None)
        made = {v for v in found if isinstance(v, StandIn) and seen_class is v.user_class}
        is_given = is_parameter and found - UNKNOWN - (made if seen_class else set())
        if name in self.seen and not is_given:
            return _with_seen(found, self.seen[name])
        if found:
            return found
        return UNKNOWN if is_parameter else self._from_outside(name)

    def _from_outside(self, name: str) -> Values:
        enclosing = self.frames.running.get(self.document.scope_of(self.body), {})
        if shared := enclosing.get(name) or self.globals.get(name):
            return only(shared)
        return only(Installed(vars(builtins)[name])) if name in vars(builtins) else UNKNOWN

    def _bound(self, name: str, binding: Binding) -> Values:
        """Return what one binding may give to the variable."""
        match source := binding.source:
            case ast.FunctionDef():
                return frozenset() if name in self.seen else only(self._define(source))
            case ast.Import() | ast.ImportFrom():
                return _imported(source, name)
            case ast.AugAssign():  # a tensor stays itself, but a number does not
                return only(COMPUTED) if self._may_be_constant(name) else frozenset()
            case ast.expr() if binding.is_element:
                return self._part_of_element(source, binding.position)
            case ast.expr():
                return self._part(source, binding.position)
        return UNKNOWN

    def _may_be_constant(self, name: str) -> bool:
        plain = (each for each in bindings_of(self.body)[name] if not each.is_update)
        assigned = self._names[name] | union(self._bound(name, each) for each in plain)
        return any(isinstance(value, Constant) for value in assigned)

    def _part(self, source: ast.expr, position: tuple[int, ...]) -> Values:
        """Return what unpacking `source` puts at `position`."""
        if position and isinstance(source, ast.Tuple) and position[0] < len(source.elts):
            return self._part(source.elts[position[0]], position[1:])
        return values.unpacked(self.resolve(source), position)

    def _part_of_element(self, source: ast.expr, position: tuple[int, ...]) -> Values:
        """Return what a loop over `source` puts at `position` of its target."""
        if position:
            index, rest = position[0], position[1:]
            match source:
                case ast.Call(func, parts) if self.refers_to(func, zip):
                    return self._part_of_element(parts[min(index, len(parts) - 1)], rest)
                case ast.Call(func, [inner, *_]) if self.refers_to(func, enumerate):
                    return only(COMPUTED) if index == 0 else self._part_of_element(inner, rest)
        return values.unpacked(union(map(values.elements, self.resolve(source))), position)

    def _define(self, node: ast.FunctionDef | ast.Lambda) -> UserFunction:
        closure = {}
        if not self.is_top_level:
            mentioned = names_in(node) | names_deleted(node)
            for name in mentioned.difference(bindings_of(node), parameters_of(node)):
                closure[name] = values.certain(self.lookup(name)) or OPAQUE
        return UserFunction(self.document, node, self.namespace, closure)

    # Expressions

    def _assigned(self, name: str) -> Values:
        bindings = bindings_of(self.body).get(name, [])
        updates = [each for each in bindings if each.is_update]  # They all give the same.
        bindings = [*(each for each in bindings if not each.is_update), *updates[:1]]
        return union(self._bound(name, binding) for binding in bindings)

    def _resolve(self, node: ast.AST) -> Values:
        match node:
            case ast.Constant(value):
                return only(Constant(value))
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
                return only(Constant(-number))
            case ast.Name(name):
                return self.lookup(name)
            case ast.Attribute(owner, name):
                return frozenset(values.attribute(each, name) for each in self.resolve(owner))
            case ast.Subscript(inner, ast.Slice()) | ast.NamedExpr(_, inner) | ast.Starred(inner):
                return self.resolve(inner)
            case ast.Subscript(whole, index):
                return union(values.item(each, self.resolve(index)) for each in self.resolve(whole))
            case ast.IfExp(_, first, second):
                return self.resolve_all([first, second])
            case ast.BoolOp(_, parts):
                return self.resolve_all(parts)
        return self._resolve_new_object(node)

    def _resolve_new_object(self, node: ast.AST) -> Values:
        """Resolve an expression that builds or computes its value."""
        match node:
            case ast.List(parts) | ast.Tuple(parts) | ast.Set(parts):
                return only(self._sequence(parts))
            case ast.ListComp(part) | ast.GeneratorExp(part) | ast.SetComp(part):
                return only(values.container(list, self.resolve(part)))
            case ast.Dict():
                return only(self._dictionary(node))
            case ast.DictComp(_, part):
                return only(values.container(dict, self.resolve(part)))
            case ast.Lambda():
                return only(self._define(node))
            case ast.BinOp(left, _, right):
                return _operator_result(self.resolve_all([left, right]))
            case ast.Call(func, [owner, name, *default]) if self.refers_to(func, getattr):
                return self._looked_up(owner, name) | self.resolve_all(default)
            case ast.Call():
                return union(self._result(node, callee) for callee in self.callees(node))
        return only(COMPUTED)

    def _looked_up(self, owner: ast.expr, name: ast.expr) -> Values:
        """Return what `getattr(owner, name)` may give."""
        return frozenset(
            values.attribute(each, str(key.value)) if isinstance(key, Constant) else OPAQUE
            for each in self.resolve(owner)
            for key in self.resolve(name)
        )

    def _sequence(self, parts: list[ast.expr]) -> Instance:
        if any(isinstance(part, ast.Starred) for part in parts):
            return values.container(list, self.resolve_all(parts))
        return values.literal(list, dict(enumerate(map(self.resolve, parts))))

    def _dictionary(self, node: ast.Dict) -> Instance:
        keys = (getattr(key, "value", object()) for key in node.keys)
        return values.literal(dict, dict(zip(keys, map(self.resolve, node.values), strict=True)))

    def _result(self, call: ast.Call, callee: Callee) -> Values:
        match callee:
            case UserCall(frame):
                return frame._returned()
            case Operation(name, [first, *_]) if torch_facts.may_return_argument(name):
                return frozenset(filter(values.is_tensor, self.resolve(first))) or only(COMPUTED)
            case Operation() | LayerCall():
                return only(COMPUTED)
            case LibraryCall():
                return self._library_result(call, callee)
        return UNKNOWN

    def _returned(self) -> Values:
        if getattr(self.body, "name", "") == "__init__":
            return self.lookup(parameters_of(self.body)[0])
        exits = (node for node in own_nodes(*self.statements) if isinstance(node, ast.Return))
        return self.resolve_all([each.value for each in exits if each.value]) or only(FROM_LIBRARY)

    def _library_result(self, call: ast.Call, callee: LibraryCall) -> Values:
        match callee:
            case LibraryCall(name, Instance() as owner) if owner.is_a(nn.Module):
                return only(_module_method_result(owner, name))
            case LibraryCall(name, Instance() as owner) if owner.is_a(*values.PLAIN_DATA):
                return values.elements(owner) if name in ("get", "pop") else only(owner)
            case LibraryCall(function=function) if function in torch_facts.REGROUPING:
                return _regrouped(function, self.resolve_all(call.args))
            case LibraryCall(function=type() as made):
                return only(StandIn(made.__name__, made.__mro__, complete=False))
        return only(FROM_LIBRARY)

    # Calls

    def _targets(self, call: ast.Call) -> Iterator[Target]:
        match call.func:
            case ast.Attribute(ast.Call(inner), name) if self.refers_to(inner, super):
                this = next(iter(parameters_of(self.body)), "")
                for owner in self.lookup(this):
                    yield dispatch.of_super(owner, name)
            case ast.Call(func, [inner, ast.Constant(str(name))]) if self.refers_to(func, getattr):
                for owner in self.resolve(inner):
                    yield from dispatch.of_method(owner, ast.Attribute(inner, name), call)
            case ast.Attribute(inner) as method:
                for owner in self.resolve(inner):
                    yield from dispatch.of_method(owner, method, call)
            case _:
                for function in self.resolve(call.func):
                    yield from dispatch.of_value(function, call)

    def _callee(self, target: Target, call: ast.Call | None) -> Callee:
        if not isinstance(target, Entry):
            return target
        return self._enter(target, call) if self._depth < MAX_DEPTH else None

    def _enter(self, entry: Entry, call: ast.Call | None) -> UserCall:
        """Make the frame in which a function gets the values of the arguments of `call`."""
        definition = entry.function.node
        parameters = parameters_of(definition)
        given: dict[str, Values] = {}
        if entry.owner is not None and parameters:
            given[parameters.pop(0)] = only(entry.owner)
        arguments = dispatch.match_arguments(call, definition.args, parameters) if call else []
        for name, argument in arguments:
            given[name] = given.get(name, frozenset()) | self._passed(argument)
        if call and not _unpacks_arguments(call):
            for name, default in defaults_of(definition).items():
                if isinstance(default, ast.Constant):
                    given.setdefault(name, only(Constant(default.value)))
        return UserCall(self.frames.get(entry.function, given, self._depth + 1), tuple(arguments))

    def _passed(self, argument: ast.expr) -> Values:
        found = self.resolve(argument)
        return union(map(values.elements, found)) if isinstance(argument, ast.Starred) else found


def _unpacks_arguments(call: ast.Call) -> bool:
    has_star = any(isinstance(argument, ast.Starred) for argument in call.args)
    return has_star or any(keyword.arg is None for keyword in call.keywords)


def _with_seen(found: Values, seen: Value) -> Values:
    """Let the value that the run showed replace those that could not be followed."""
    if isinstance(seen, Constant):
        return found | {seen}
    vague = {v for v in found if v is OPAQUE or v is FROM_LIBRARY or isinstance(v, StandIn)}
    return (found - vague) | {seen}


def _operator_result(operands: Values) -> Values:
    """Adding or repeating sequences keeps their members. Any other operator computes."""
    return frozenset(each for each in operands if values.is_a(each, list, tuple)) or only(COMPUTED)


def _module_method_result(module: Instance, name: str) -> Value:
    if name in _LISTING:
        return values.container(list, values.own_tensors(module))
    if name.endswith(("modules", "children")):
        return values.container(list, values.submodules(module))
    return module if hasattr(nn.Module, name) else OPAQUE


def _regrouped(function: object, arguments: Values) -> Values:
    """Return the result of a builtin such as `list`, `zip` or `max`."""
    if function is sum:
        return only(COMPUTED)
    inside = union(map(values.elements, arguments))
    return inside if function in (next, min, max) else only(values.container(list, inside))


def _imported(statement: ast.Import | ast.ImportFrom, name: str) -> Values:
    alias = next(alias for alias in statement.names if imported_name(alias) == name)
    if isinstance(statement, ast.Import):
        return only(_installed_module(alias.name if alias.asname else name))
    module = _installed_module(statement.module or "")
    return UNKNOWN if module is OPAQUE else only(values.attribute(module, alias.name))


def _installed_module(path: str) -> Value:
    module = sys.modules.get(path)
    filename = getattr(module, "__file__", None)
    is_the_users = filename and not is_installed(filename)
    return OPAQUE if module is None or is_the_users else Installed(module)
