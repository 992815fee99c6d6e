"""Works out the effects of statements, callees included."""

from __future__ import annotations

import ast
import copy
import dataclasses
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.calls import all_callees, is_backward, is_grad, user_frames, written_by
from inplace_magic.analysis.dispatch import LayerCall, LibraryCall, Operation
from inplace_magic.analysis.effects import (
    NONE,
    UNKNOWN,
    Effects,
    Location,
    clearing,
    contents,
    locations,
    may_leave,
    total,
)
from inplace_magic.analysis.frames import Callee, Frame, UserCall
from inplace_magic.analysis.unread_calls import UnreadCalls
from inplace_magic.analysis.values import Gradient, Values
from inplace_magic.model.objects import OPAQUE, Constant, Instance, TensorObject
from inplace_magic.source import expressions
from inplace_magic.source.names import is_local, own_nodes

_CONTAINER_READS = ("get", "items", "keys", "values", "index", "count", "copy")
_MODULE_READS = ("parameters", "buffers", "modules", "children", "state_dict")
_ANY_MEMORY = frozenset({Location("memory")})
_ANY_GRADIENT = frozenset({Location("gradient")})
_GRAPH = frozenset({Location("graph")})


class EffectReader:
    """Reads effects from the syntax, and from what each name and call resolves to.

    `unread` judges the calls that cannot be read, and adds what the trace saw. `backwards` replaces
    the effects of backward calls, which otherwise are taken to reach every gradient.
    """

    def __init__(self, unread: UnreadCalls, backwards: Mapping[ast.AST, Effects]) -> None:
        self._unread = unread
        self._backwards = backwards
        self._calls: dict[Frame, Effects] = {}
        self._statements: dict[tuple[ast.AST, Frame], Effects] = {}  # each finding asks again
        self._nodes: dict[tuple[ast.AST, Frame], Effects] = {}
        self._suspected: frozenset[ast.Call] = frozenset()

    def suspecting(self, calls: frozenset[ast.Call]) -> EffectReader:
        """Return a reader that shares what this one has read, but does not trust these calls."""
        other = copy.copy(self)
        other._suspected = calls
        return other

    def of(self, statements: Iterable[ast.AST], frame: Frame) -> Effects:
        keys = [(statement, frame) for statement in statements]
        for key in keys:
            if key not in self._statements:
                self._statements[key] = self._read(*key)
        return self._judged(total(self._statements[key] for key in keys))

    def own(self, node: ast.AST, frame: Frame) -> Effects:
        """Return the effects of `node` without those of its parts and of the user's callees."""
        return self._judged(self._own(node, frame))

    def _judged(self, found: Effects) -> Effects:
        is_trusted = self._suspected.isdisjoint(found.trusts)
        return found if is_trusted else dataclasses.replace(found, is_unknown=True)

    def _read(self, statement: ast.AST, frame: Frame) -> Effects:
        parts = [Effects(may_leave=True) if may_leave(statement) else NONE]
        for node in own_nodes(statement):
            parts.append(self._own(node, frame))
            parts += map(self._inside, user_frames(node, frame))
        return total(parts)

    def _inside(self, frame: Frame) -> Effects:
        if frame not in self._calls:
            self._calls[frame] = NONE  # for a function that calls itself
            found = total(self._read(statement, frame) for statement in frame.statements)
            self._calls[frame] = dataclasses.replace(
                found,
                reads=_outside(found.reads, frame),
                writes=_outside(found.writes, frame),
                may_leave=False,
            )
        return self._calls[frame]

    def _own(self, node: ast.AST, frame: Frame) -> Effects:
        if node in self._backwards:
            return self._backwards[node]
        if (node, frame) not in self._nodes:
            self._nodes[node, frame] = self._read_node(node, frame)
        return self._nodes[node, frame]

    def _read_node(self, node: ast.AST, frame: Frame) -> Effects:
        found = _node_effects(node, frame)
        if isinstance(node, ast.Call) and found.is_unknown:
            found = dataclasses.replace(found, is_unknown=False) | self._unread.effects(node, frame)
        return found | self._unread.evidence.observed(node)


def _variable(name: str, frame: Frame) -> Location:
    is_own = is_local(name, frame.body) and not frame.is_top_level
    return Location("variable", (frame.body if is_own else None, name))


def _outside(found: frozenset[Location], frame: Frame) -> frozenset[Location]:
    """Leave out the frame's own variables, which its caller cannot see."""
    own = {each for each in found if each.kind == "variable" and each.key[0] is frame.body}  # type: ignore[index]
    return found - own


def _node_effects(node: ast.AST, frame: Frame) -> Effects:
    match node:
        case ast.Name(name, ast.Load()):
            return Effects(frozenset({_variable(name, frame)}) | _contents_read(node, frame))
        case ast.Name(name) | ast.FunctionDef(name) | ast.ClassDef(name):
            return Effects(writes=frozenset({_variable(name, frame)}))
        case ast.Attribute(owner, name, ast.Load()):
            if _only_checks_or_clears(node, frame):
                return NONE
            return Effects(_attributes(owner, name, frame) | _contents_read(node, frame))
        case ast.Attribute():
            return _attribute_store(node, frame)
        case ast.Subscript(_, _, ast.Load()):
            return Effects(contents(frame.resolve(node)))
        case ast.Subscript(whole):
            return _writing(whole, frame)
        case ast.AugAssign(target):
            held = _writing(target, frame)
            return Effects(held.writes, held.writes)
        case ast.Call():
            return _call_effects(node, frame)
    return NONE


def _contents_read(node: ast.expr, frame: Frame) -> frozenset[Location]:
    """`optimizers["actor"]` reads the dictionary, and no entry but the one that it picks."""
    found, parent = frame.resolve(node), frame.document.parent(node)
    if not (isinstance(parent, ast.Subscript) and parent.value is node):
        return contents(found)
    tables = {v for v in found if isinstance(v, Instance) and v.is_a(dict) and v.complete}
    return locations("state", tables) | contents(found - tables)


def _attributes(owner: ast.expr, name: str, frame: Frame) -> frozenset[Location]:
    """An attribute goes by its name alone, since two expressions may lead to one object."""
    is_held = any(isinstance(v, Instance) or v is OPAQUE for v in frame.resolve(owner))
    return frozenset({Location("attribute", name)} if is_held else ())


def _attribute_store(node: ast.Attribute, frame: Frame) -> Effects:
    owners = frame.resolve(node.value)
    if node.attr == "grad":
        gradients = frame.resolve(node)
        statement = frame.document.parent(node)
        is_cleared = isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)
        return clearing(gradients) if is_cleared else Effects(writes=contents(gradients))
    written = contents(owners, of_any=True) | _attributes(node.value, node.attr, frame)
    if node.attr == "data":
        written |= _writing(node.value, frame).writes
    return Effects(writes=written)


def _writing(target: ast.expr, frame: Frame) -> Effects:
    found = frame.resolve(target)
    written = set(contents(found, of_any=True))
    if OPAQUE in found:
        written.add(Location("memory"))
    # A tensor that is made later has no memory yet, so its variable stands for it.
    root = expressions.root(target)
    if isinstance(root, ast.Name) and (root is target or values.COMPUTED in found):
        written.add(_variable(root.id, frame))
    return Effects(writes=frozenset(written))


def _only_checks_or_clears(node: ast.Attribute, frame: Frame) -> bool:
    """Tell whether a gradient goes unread, as in `p.grad is None` and `p.grad.data.zero_()`."""
    if not all(isinstance(value, Gradient) for value in frame.resolve(node)):
        return False
    for parent in (node, *frame.document.ancestors(node)):
        if isinstance(parent, ast.Compare):
            return all(isinstance(test, ast.Is | ast.IsNot) for test in parent.ops)
        if not isinstance(parent, ast.Attribute) or parent.attr in ("zero_", "detach_"):
            return isinstance(parent, ast.Attribute)
    return False


def _call_effects(call: ast.Call, frame: Frame) -> Effects:
    return total(_callee_effects(call, callee, frame) for callee in all_callees(call, frame))


def _callee_effects(call: ast.Call, callee: Callee, frame: Frame) -> Effects:
    match callee:
        case UserCall():
            return NONE  # the reader adds the effects of its frame
        case Operation():
            return _operation_effects(call, callee, frame)
        case LayerCall(module):
            return _layer_effects(module)
        case LibraryCall():
            return _library_effects(callee, frame.resolve_all(expressions.arguments_of(call)))
    return UNKNOWN


def _operation_effects(call: ast.Call, operation: Operation, frame: Frame) -> Effects:
    name, target = operation.name, written_by(call, frame)
    if target and name == "zero_" and (cleared := clearing(frame.resolve(target))).writes:
        return cleared
    targets = operation.operands[1:] if name in torch_facts.WRITING_UNDECLARED else [target]
    written = total(_writing(each, frame) for each in targets if each)
    if name.startswith("_foreach_") and target:
        written |= Effects(writes=contents(frame.resolve(target)))
    return written | Effects(draws=torch_facts.draws(name))


def _layer_effects(layer: Instance) -> Effects:
    modules = list(values.submodules(layer))
    known = contents(values.own_tensors(layer)) | locations("state", modules)
    return Effects(
        reads=known if layer.complete else _ANY_MEMORY,
        writes=contents(tensor for module in modules for tensor in _written_by_forward(module)),
        forwards=values.parameters(layer),
        draws=any(map(torch_facts.layer_draws, modules)),
    )


def _written_by_forward(module: Instance) -> list[TensorObject]:
    """A layer may update its buffers, and one with a `max_norm` rescales its weights."""
    has_max_norm = module.attributes.get("max_norm", Constant(None)) != Constant(None)
    return [
        member
        for name, member in module.attributes.items()
        if isinstance(member, TensorObject) and (has_max_norm or name in module.buffers)
    ]


def _library_effects(callee: LibraryCall, given: Values) -> Effects:
    if is_backward(callee):
        return Effects(_ANY_MEMORY, _ANY_GRADIENT | _GRAPH, accumulates=True)
    if is_grad(callee):
        return Effects(_ANY_MEMORY, _GRAPH)
    if torch_facts.only_reads(callee.function):
        return Effects(contents(values.reachable(given), of_any=True))
    owner = callee.owner
    if isinstance(owner, Instance) and (known := _method_effects(owner, callee.name, given)):
        return known
    return UNKNOWN


def _method_effects(owner: Instance, name: str, given: Values) -> Effects | None:
    """Return the effects of an installed method, or None if it is not one that we know."""
    state = locations("state", [owner])
    if owner.is_a(Optimizer, nn.Module) and name == "zero_grad":
        return clearing(map(Gradient, _parameters(owner)))
    if owner.is_a(Optimizer) and name == "step":
        return _stepping(owner)
    if owner.is_a(Optimizer) and name == "state_dict":
        return Effects(_optimizer_states(owner))
    if owner.is_a(torch.amp.GradScaler):
        return _scaler_method(state, name, given)
    if owner.is_a(LRScheduler):
        return Effects(writes=state | _optimizer_states(owner))
    if owner.is_a(nn.Module) and hasattr(nn.Module, name):
        return _module_method(owner, name)
    if owner.is_a(*values.PLAIN_DATA):
        return _container_method(state, name)
    return None


def _parameters(owner: Instance) -> Collection[int | None]:
    """Return the memories of its parameters. None stands for those that were not seen."""
    found = values.parameters(owner)
    return found if found or owner.complete else [None]


def _optimizer_states(owner: Instance) -> frozenset[Location]:
    inside = values.reachable([owner])
    return locations("state", (each for each in inside if values.is_a(each, Optimizer)))


def _stepping(optimizer: Instance) -> Effects:
    parameters = _parameters(optimizer)
    memories = locations("memory", parameters)
    written = memories | _optimizer_states(optimizer)
    return Effects(locations("gradient", parameters), written, steps=memories)


def _scaler_method(state: frozenset[Location], name: str, given: Values) -> Effects:
    if name in ("step", "unscale_"):
        steps = (_stepping(optimizer) for optimizer in given if isinstance(optimizer, Instance))
        return Effects(state) | total(steps)
    return Effects(state, state | _ANY_GRADIENT) if name == "update" else Effects(state)


def _container_method(state: frozenset[Location], name: str) -> Effects:
    return Effects(state) if name in _CONTAINER_READS else Effects(writes=state)


def _module_method(module: Instance, name: str) -> Effects:
    if name.endswith(_MODULE_READS) and name != "load_state_dict":
        is_listing = name != "state_dict"
        return NONE if is_listing else Effects(contents(values.own_tensors(module)))
    modes = locations("state", values.submodules(module))
    tensors = frozenset() if name in ("train", "eval") else contents(values.own_tensors(module))
    return Effects(writes=modes | tensors)
