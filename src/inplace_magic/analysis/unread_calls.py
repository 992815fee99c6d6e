"""Judges the calls whose code is not the user's, or could not be found.

Such a call reaches only what it is given. If it ran, the run shows what it did with that. If not,
it is trusted to leave weights and gradients alone, and a rewrite that rests on this says so.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType

from torch import nn
from torch.optim import Optimizer

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.dispatch import LayerCall, LibraryCall, Operation
from inplace_magic.analysis.effects import UNKNOWN, Effects, Location, contents, locations
from inplace_magic.analysis.evidence import Evidence
from inplace_magic.analysis.frames import Callee, Frame, UserCall
from inplace_magic.analysis.values import COMPUTED, FROM_LIBRARY, Gradient, Value, Values
from inplace_magic.model.objects import OPAQUE, Instance, TensorObject
from inplace_magic.source import expressions
from inplace_magic.source.names import bindings_of, parameters_of

# Code that uses one of these attributes of PyTorch's is never trusted to leave gradients alone.
_TRAINING_ATTRIBUTES = frozenset({"grad", "backward", "step", "zero_grad"})
_HELPER_DEPTH = 2
_MOST_VARIABLES = 50  # that one value is followed back through
_VAGUE: Values = frozenset({OPAQUE, COMPUTED, FROM_LIBRARY})


@dataclasses.dataclass(frozen=True)
class UnreadCalls:
    """Gives the effects of calls that cannot be read, and notes in `trusted` those it trusts."""

    evidence: Evidence
    has_run: Callable[[ast.AST, Frame], bool]
    trusted: dict[ast.Call, Frame] = dataclasses.field(default_factory=dict)

    def effects(self, call: ast.Call, frame: Frame) -> Effects:
        if frame.refers_to(call.func, *torch_facts.REBINDING):
            return UNKNOWN
        given = frame.resolve_all(_given_expressions(call))
        if frame.refers_to(call.func, getattr, vars, locals):  # What uses the result is judged.
            return Effects(contents(values.reachable(given), of_any=True))
        seen = self.evidence.training_at(call)
        if not _leads_to_training(call, frame):
            return seen | _anything_with(given - {OPAQUE})
        callees = frame.callees(call)
        if None in callees and expressions.called_name(call) in _TRAINING_ATTRIBUTES:
            return UNKNOWN
        if any(map(_has_training_code, callees)):
            possible = _anything_with(given)
            if all(map(_is_pytorchs, callees)):  # What it has for gradients draws no numbers.
                possible = dataclasses.replace(possible, draws=False)
            # The run saw the gradients of all callers of a helper. This one reaches only its own.
            may_add = given & _VAGUE or seen.steps or seen.runs_backward
            return seen | possible if may_add else possible
        if not self.has_run(call, frame):
            self.trusted.setdefault(call, frame)
            seen |= Effects(trusts=frozenset({call}))
        return seen | _looking_at(given)


def _given_expressions(call: ast.Call) -> list[ast.expr]:
    """Return the arguments, and the object that is called or whose method is."""
    return [expressions.receiver(call) or call.func, *expressions.arguments_of(call)]


def _anything_with(given: Values) -> Effects:
    inside = list(values.reachable(given))
    held = [each.info for each in inside if isinstance(each, TensorObject)]
    gradients = locations("gradient", (each.memory for each in held if each.is_plain_leaf))
    if OPAQUE in given:
        gradients |= {Location("gradient")}
    written = gradients | contents(_in_objects(given), of_any=True)
    return Effects(gradients | contents(inside, of_any=True), written, draws=True)


def _looking_at(given: Values) -> Effects:
    """Return the effects of a call that changes no tensor, no model and no optimizer."""
    others = (v for v in _in_objects(given) if not values.is_tensor(v) and not _trains(v))
    reads = contents(values.reachable(given), of_any=True)
    return Effects(reads, contents(others, of_any=True), draws=True)


def _in_objects(given: Values) -> Iterator[Value]:
    """Yield the given objects, other than plain containers, and all that is inside them."""
    plain = (*values.CONTAINERS, tuple)
    return values.reachable(
        v for v in given if not values.is_a(v, *plain) and not values.is_tensor(v)
    )


def _trains(value: Value) -> bool:
    if isinstance(value, TensorObject):
        return value.info.requires_grad
    return isinstance(value, Gradient) or values.is_a(value, nn.Module, Optimizer)


def _leads_to_training(call: ast.Call, frame: Frame) -> bool:
    """Tell whether the call may be given a model, an optimizer or a tensor with a graph."""
    return _Origins(frame).any_in_call(call)


class _Origins:
    """Follows a value that could not be resolved back to what it was made from."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._followed: set[str] = set()

    def any_in_call(self, call: ast.Call) -> bool:
        if not call.args and self._frame.refers_to(call.func, locals, vars):
            return True
        return any(map(self._leads, _given_expressions(call)))

    def _leads(self, node: ast.expr) -> bool:
        if isinstance(node, ast.JoinedStr | ast.Compare):
            return False
        if isinstance(node, ast.Call) and all(map(_gives_no_graph, self._frame.callees(node))):
            return False
        if isinstance(node, ast.Attribute) and node.attr in values.METADATA:
            return False
        inside = set(values.reachable(self._frame.resolve(node)))
        if any(map(_trains, inside)):
            return True
        return bool(inside & _VAGUE) and self._is_made_from_such(node, inside)

    def _is_made_from_such(self, node: ast.expr, inside: set[Value]) -> bool:
        may_be_anything = OPAQUE in inside or COMPUTED in inside
        match node:
            case ast.Name(name):
                bindings = bindings_of(self._frame.body).get(name, [])
                is_from_outside = not bindings or name in parameters_of(self._frame.body)
                return (is_from_outside and may_be_anything) or self._is_assigned_such(name)
            case ast.Call():
                is_users = any(
                    isinstance(c, UserCall | LayerCall) for c in self._frame.callees(node)
                )
                return (is_users and may_be_anything) or self.any_in_call(node)
        return any(self._leads(n) for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr))

    def _is_assigned_such(self, name: str) -> bool:
        if name in self._followed:
            return False
        if len(self._followed) >= _MOST_VARIABLES:
            return True
        self._followed.add(name)
        sources = (each.source for each in bindings_of(self._frame.body).get(name, []))
        assigned = (each.value if isinstance(each, ast.AugAssign) else each for each in sources)
        return any(self._leads(each) for each in assigned if isinstance(each, ast.expr))


def _gives_no_graph(callee: Callee) -> bool:
    if isinstance(callee, Operation):
        return callee.name in torch_facts.LEAVING_GRAPH
    return isinstance(callee, LibraryCall) and callee.function in (len, int, float, bool, str)


def _is_pytorchs(callee: Callee) -> bool:
    function = callee.function if isinstance(callee, LibraryCall) else None
    return isinstance(function, FunctionType) and function.__module__.startswith("torch.nn.")


def _has_training_code(callee: Callee) -> bool:
    """Tell whether an installed function's own code, or that of its helpers, handles gradients."""
    if not isinstance(callee, LibraryCall):
        return False
    function = callee.function
    if isinstance(callee.owner, Instance):
        function = inspect.getattr_static(callee.owner.bases[0], callee.name, None)
    return isinstance(function, FunctionType) and _uses_training_attribute(function, _HELPER_DEPTH)


@functools.lru_cache(maxsize=512)
def _uses_training_attribute(function: FunctionType, depth: int) -> bool:
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return False
    names = _names_in(function.__code__)
    helpers = (function.__globals__.get(name) for name in names if depth)
    return not names.isdisjoint(_TRAINING_ATTRIBUTES) or any(
        _uses_training_attribute(each, depth - 1)
        for each in helpers
        if isinstance(each, FunctionType)
    )


def _names_in(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
