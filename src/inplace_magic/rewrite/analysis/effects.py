"""What statements read, write and draw at random, callees included."""

from __future__ import annotations

import ast
import dataclasses
import functools
import operator
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from inplace_magic.objects import OPAQUE, Constant, Instance, TensorObject
from inplace_magic.rewrite.analysis import torch_facts, values
from inplace_magic.rewrite.analysis.bindings import is_local, own_nodes
from inplace_magic.rewrite.analysis.frames import (
    Callee,
    Frame,
    LayerCall,
    LibraryCall,
    Operation,
    UserCall,
)
from inplace_magic.rewrite.analysis.values import Gradient, Value, union
from inplace_magic.source import expressions

# "state" is whatever else an object holds: its items, an optimizer's moments, a module's mode.
Kind = Literal["variable", "attribute", "state", "memory", "gradient", "graph"]
_CONTAINERS = (list, dict, set, deque)
_CONTAINER_READS = ("get", "items", "keys", "values", "index", "count", "copy")
_MODULE_READS = ("parameters", "buffers", "modules", "children", "state_dict")
# Methods of training frameworks that leave gradients alone, and those that only run backward.
_BOOKKEEPING = {"LightningModule": ("optimizers", "lr_schedulers", "log", "log_dict", "print")}
_BACKWARD = {"LightningModule": "manual_backward", "Fabric": "backward", "Accelerator": "backward"}


class Location(NamedTuple):
    kind: Kind
    key: Hashable = None  # None stands for all of its kind


@dataclass(frozen=True)
class Effects:
    reads: frozenset[Location] = frozenset()
    writes: frozenset[Location] = frozenset()
    clears: frozenset[int] = frozenset()  # the gradients of these memories, without reading them
    steps: frozenset[Location] = frozenset()  # memories that an optimizer updates
    forwards: frozenset[int] = frozenset()  # memories that a called module computes with
    accumulates: bool = False  # a backward pass that adds to `.grad`
    draws: bool = False
    may_leave: bool = False  # continue, break, return, raise
    is_unknown: bool = False

    def __or__(self, other: Effects) -> Effects:
        fields = (field.name for field in dataclasses.fields(self))
        return Effects(*(getattr(self, name) | getattr(other, name) for name in fields))

    @property
    def runs_backward(self) -> bool:
        return Location("graph") in self.writes

    def may_write(self, kind: Kind, keys: Iterable[Hashable]) -> bool:
        return self.is_unknown or _meet(self.writes, locations(kind, keys))

    def touches(self, kind: Kind) -> bool:
        return any(location.kind == kind for location in self.reads | self.writes)


NONE, UNKNOWN = Effects(), Effects(is_unknown=True)


def locations(kind: Kind, keys: Iterable[Hashable]) -> frozenset[Location]:
    return frozenset(Location(kind, key) for key in keys)


def total(parts: Iterable[Effects]) -> Effects:
    return functools.reduce(operator.or_, (part for part in parts if part is not NONE), NONE)


def commute(first: Effects, second: Effects) -> bool:
    """Whether the two give the same results in either order."""
    if first.is_unknown or second.is_unknown or first.may_leave or second.may_leave:
        return False
    clash = _meet(first.writes, second.reads | second.writes) or _meet(second.writes, first.reads)
    return not (clash or (first.draws and second.draws))


def _meet(first: frozenset[Location], second: frozenset[Location]) -> bool:
    return not first.isdisjoint(second) or any(
        Location(location.kind) in others
        for some, others in ((first, second), (second, first))
        for location in some
    )


def is_backward(callee: Callee) -> bool:
    """A call that accumulates gradients, and takes `inputs` and `retain_graph`."""
    if not isinstance(callee, LibraryCall):
        return False
    is_method = callee.name == "backward" and callee.owner is values.COMPUTED
    is_framework = any(_BACKWARD.get(base) == callee.name for base in _bases(callee))
    return is_method or is_framework or callee.function is torch.autograd.backward


def is_grad(callee: Callee) -> bool:
    return isinstance(callee, LibraryCall) and callee.function is torch.autograd.grad


def written_by(node: ast.AST | None, frame: Frame) -> ast.expr | None:
    """The expression whose tensor the operation at `node` writes in place."""
    if not isinstance(node, ast.Call):
        return expressions.write_target(node)
    for callee in frame.callees(node):
        if isinstance(callee, Operation):
            if out := expressions.keyword(node, "out"):
                return out.value
            flag = expressions.keyword(node, "inplace")
            is_flagged = flag is not None and frame.resolve(flag.value) != {Constant(False)}
            is_marking = callee.name in ("requires_grad_", "detach_")
            is_writing = is_flagged or (torch_facts.is_in_place(callee.name) and not is_marking)
            if is_writing and callee.operands:
                first = callee.operands[0]
                return (isinstance(first, ast.Call) and written_by(first, frame)) or first
    return None


class EffectReader:
    def __init__(
        self,
        observed: Mapping[ast.AST, Effects],
        backwards: Mapping[ast.AST, Effects],
    ) -> None:
        """`observed` adds what the trace saw. `backwards` replaces what those calls would do."""
        self._observed = observed
        self._backwards = backwards
        self._calls: dict[Frame, Effects] = {}

    def of(self, statements: Iterable[ast.AST], frame: Frame) -> Effects:
        parts = []
        for statement in statements:
            parts.append(Effects(may_leave=True) if _may_leave(statement) else NONE)
            for node in own_nodes(statement):
                parts.append(self.own(node, frame))
                if isinstance(node, ast.Call):
                    parts += map(self._inside, user_frames(node, frame))
        return total(parts)

    def _inside(self, frame: Frame) -> Effects:
        if frame not in self._calls:
            self._calls[frame] = NONE  # for a function that calls itself
            found = self.of(frame.statements, frame)
            self._calls[frame] = dataclasses.replace(
                found,
                reads=_outside(found.reads, frame),
                writes=_outside(found.writes, frame),
                may_leave=False,
            )
        return self._calls[frame]

    def own(self, node: ast.AST, frame: Frame) -> Effects:
        """Of `node` alone: not of its parts, nor of the user's functions that it calls."""
        if node in self._backwards:
            return self._backwards[node]
        return total([self._observed.get(node, NONE), _node_effects(node, frame)])


def user_frames(call: ast.Call, frame: Frame) -> list[Frame]:
    callees = (*frame.callees(call), *frame.indirect_callees(call))
    return [callee.frame for callee in callees if isinstance(callee, UserCall)]


def variable(name: str, frame: Frame) -> Location:
    is_own = is_local(name, frame.body) and not frame.is_top_level
    return Location("variable", (frame.body if is_own else None, name))


def _outside(found: frozenset[Location], frame: Frame) -> frozenset[Location]:
    own = {each for each in found if each.kind == "variable" and each.key[0] is frame.body}  # type: ignore[index]
    return found - own


def _may_leave(node: ast.AST, *, in_loop: bool = False) -> bool:
    if isinstance(node, ast.Return | ast.Raise | ast.Yield | ast.YieldFrom | ast.Await):
        return True
    if isinstance(node, ast.Break | ast.Continue):
        return not in_loop
    if isinstance(node, ast.FunctionDef | ast.Lambda | ast.ClassDef):
        return False
    in_loop |= isinstance(node, ast.For | ast.While)
    return any(_may_leave(child, in_loop=in_loop) for child in ast.iter_child_nodes(node))


def _node_effects(node: ast.AST, frame: Frame) -> Effects:
    match node:
        case ast.Name(name, ast.Load()):
            return Effects(frozenset({variable(name, frame)}) | _contents(frame.resolve(node)))
        case ast.Name(name) | ast.FunctionDef(name) | ast.ClassDef(name):
            return Effects(writes=frozenset({variable(name, frame)}))
        case ast.Attribute(owner, name, ast.Load()):
            found = frame.resolve(node)
            if _only_checks_or_clears(node, frame):
                return NONE
            return Effects(_attributes(owner, name, frame) | _contents(found))
        case ast.Attribute(owner, name):
            return _attribute_store(node, frame)
        case ast.Subscript(_, _, ast.Load()):
            return Effects(_contents(frame.resolve(node)))
        case ast.Subscript(whole):
            return _writing(whole, frame)
        case ast.AugAssign(target):
            held = _writing(target, frame)
            return Effects(held.writes, held.writes)
        case ast.Call():
            callees = (*frame.callees(node), *frame.indirect_callees(node))
            return total(_call_effects(node, callee, frame) for callee in callees)
    return NONE


def _contents(found: Iterable[Value], *, of_any: bool = False) -> frozenset[Location]:
    places = set()
    for value in found:
        if isinstance(value, TensorObject):
            places.add(Location("memory", value.info.memory))
        elif isinstance(value, Gradient):
            places.add(Location("gradient", value.memory))
        elif isinstance(value, Instance) and value not in (values.COMPUTED, values.FROM_LIBRARY):
            if value.is_a(*_CONTAINERS, tuple) and not of_any:
                places |= {Location("state", value), *_contents(value.items.values(), of_any=True)}
            elif of_any or value.bases[0].__module__ == "numpy":
                places.add(Location("state", value))
    return frozenset(places)


def _attributes(owner: ast.expr, name: str, frame: Frame) -> frozenset[Location]:
    """By name alone, since two expressions may lead to one object."""
    is_held = any(isinstance(v, Instance) or v is OPAQUE for v in frame.resolve(owner))
    return frozenset({Location("attribute", name)} if is_held else ())


def _attribute_store(node: ast.Attribute, frame: Frame) -> Effects:
    owners = frame.resolve(node.value)
    if node.attr == "grad":
        gradients = frame.resolve(node)
        statement = frame.document.parent(node)
        is_cleared = isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)
        return _clearing(gradients) if is_cleared else Effects(writes=_contents(gradients))
    written = _contents(owners, of_any=True) | _attributes(node.value, node.attr, frame)
    return Effects(
        writes=written | (_writing(node.value, frame).writes if node.attr == "data" else written)
    )


def _writing(target: ast.expr, frame: Frame) -> Effects:
    found = frame.resolve(target)
    written = set(_contents(found, of_any=True))
    if OPAQUE in found:
        written.add(Location("memory"))
    # A tensor that is made later has no memory yet, so its variable stands for it.
    root = list(expressions.chain(target))[-1]
    if isinstance(root, ast.Name) and (root is target or values.COMPUTED in found):
        written.add(variable(root.id, frame))
    return Effects(writes=frozenset(written))


def _clearing(gradients: Iterable[Value]) -> Effects:
    memories = [each.memory for each in gradients if isinstance(each, Gradient)]
    cleared = frozenset(memory for memory in memories if memory is not None)
    return Effects(writes=locations("gradient", memories), clears=cleared)


def _only_checks_or_clears(node: ast.Attribute, frame: Frame) -> bool:
    """As in `p.grad is None` and `p.grad.data.zero_()`."""
    if not all(isinstance(value, Gradient) for value in frame.resolve(node)):
        return False
    for parent in (node, *frame.document.ancestors(node)):
        if isinstance(parent, ast.Compare):
            return all(isinstance(test, ast.Is | ast.IsNot) for test in parent.ops)
        if not isinstance(parent, ast.Attribute) or parent.attr in ("zero_", "detach_"):
            return isinstance(parent, ast.Attribute)
    return False


def _call_effects(call: ast.Call, callee: Callee, frame: Frame) -> Effects:
    match callee:
        case UserCall():
            return NONE
        case Operation(name, operands):
            target = written_by(call, frame)
            if target and name == "zero_" and (cleared := _clearing(frame.resolve(target))).writes:
                return cleared
            targets = operands[1:] if name in torch_facts.WRITING_UNDECLARED else [target]
            written = total(_writing(each, frame) for each in targets if each)
            if name.startswith("_foreach_") and target:
                written |= Effects(writes=_contents(frame.resolve(target)))
            return written | Effects(draws=torch_facts.draws(name))
        case LayerCall(module):
            return _layer_effects(module)
        case LibraryCall():
            given = union(map(frame.resolve, [*call.args, *(k.value for k in call.keywords)]))
            return _library_effects(callee, given)
    return UNKNOWN


def _layer_effects(module: Instance) -> Effects:
    parts = list(values.submodules(module))
    tensors = _contents(values.own_tensors(module))
    changing = (
        tensor
        for part in parts
        for name, tensor in part.attributes.items()
        if name in part.buffers or part.attributes.get("max_norm", Constant(None)) != Constant(None)
    )
    return Effects(
        tensors | locations("state", parts) if module.complete else locations("memory", [None]),
        _contents(tensor for tensor in changing if isinstance(tensor, TensorObject)),
        forwards=values.parameters(module),
        draws=any(map(torch_facts.layer_draws, parts)),
    )


def _library_effects(callee: LibraryCall, given: frozenset[Value]) -> Effects:
    owner, name = callee.owner, callee.name
    if is_backward(callee) or is_grad(callee):
        gradients = locations("gradient", [None] * is_backward(callee))
        written = gradients | {Location("graph")}
        return Effects(locations("memory", [None]), written, accumulates=is_backward(callee))
    if torch_facts.only_reads(callee.function):
        return Effects(_contents(values.reachable(given), of_any=True))
    if isinstance(owner, Instance):
        state = locations("state", [owner])
        if owner.is_a(Optimizer, nn.Module) and name == "zero_grad":
            return _clearing(map(Gradient, _held(owner)))
        if owner.is_a(Optimizer) and name == "step":
            return _stepping(owner)
        if owner.is_a(torch.amp.GradScaler):
            if name in ("step", "unscale_"):
                return Effects(state) | total(
                    _stepping(o) for o in given if isinstance(o, Instance)
                )
            return Effects(
                state, state | locations("gradient", [None]) if name == "update" else frozenset()
            )
        if owner.is_a(LRScheduler):
            rates = (each for each in values.reachable([owner]) if values.is_a(each, Optimizer))
            return Effects(writes=state | locations("state", rates))
        if owner.is_a(nn.Module) and hasattr(nn.Module, name):
            return _module_method(owner, name)
        if owner.is_a(*_CONTAINERS, tuple, str):
            return Effects(state) if name in _CONTAINER_READS else Effects(writes=state)
        if any(name in _BOOKKEEPING.get(base, ()) for base in _bases(callee)):
            return NONE
    return _anything_with(given | {owner} if owner else given)


def _held(owner: Instance) -> frozenset[int | None]:
    return frozenset(values.parameters(owner)) or frozenset([None] * (not owner.complete))


def _stepping(optimizer: Instance) -> Effects:
    memories = locations("memory", _held(optimizer))
    wrapped = (each for each in values.reachable([optimizer]) if values.is_a(each, Optimizer))
    written = memories | locations("state", wrapped)
    return Effects(locations("gradient", _held(optimizer)), written, steps=memories)


def _module_method(module: Instance, name: str) -> Effects:
    if name.endswith(_MODULE_READS) and name != "load_state_dict":
        is_listing = name != "state_dict"
        return NONE if is_listing else Effects(_contents(values.own_tensors(module)))
    modes = locations("state", values.submodules(module))
    tensors = frozenset() if name in ("train", "eval") else _contents(values.own_tensors(module))
    return Effects(writes=modes | tensors)


def _anything_with(given: frozenset[Value]) -> Effects:
    """Installed code can reach only what it is given, and the random generators."""
    inside = list(values.reachable(given))
    held = [each.info for each in inside if isinstance(each, TensorObject)]
    gradients = locations("gradient", (each.memory for each in held if each.is_plain_leaf))
    holders = [v for v in given if isinstance(v, Instance) and not v.is_a(*_CONTAINERS, tuple)]
    written = gradients | _contents(values.reachable(holders), of_any=True)
    if OPAQUE in given:
        gradients = written = written | locations("gradient", [None])
    return Effects(gradients | _contents(inside, of_any=True), written, draws=True)


def _bases(callee: LibraryCall) -> list[str]:
    return (
        [base.__name__ for base in callee.owner.bases] if isinstance(callee.owner, Instance) else []
    )
