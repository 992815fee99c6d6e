"""Works out the effects of statements, callees included. An unresolved call is unknown."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable, Mapping

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.callees import (
    Callee,
    LayerCall,
    LibraryCall,
    Operation,
    UserCall,
    indirect_callees,
)
from inplace_magic.analysis.calls import (
    user_frames,
    written_by,
)
from inplace_magic.analysis.effects import (
    NONE,
    UNKNOWN,
    Effects,
    Location,
    clearing,
    contents,
    total,
)
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.library_effects import layer_effects, library_effects
from inplace_magic.analysis.values import Gradient, union
from inplace_magic.model.objects import OPAQUE, Instance
from inplace_magic.source import expressions
from inplace_magic.source.names import is_local, own_nodes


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
        self._statements: dict[tuple[ast.AST, Frame], Effects] = {}  # each finding asks again

    def of(self, statements: Iterable[ast.AST], frame: Frame) -> Effects:
        keys = [(statement, frame) for statement in statements]
        for key in keys:
            if key not in self._statements:
                self._statements[key] = self._read(*key)
        return total(self._statements[key] for key in keys)

    def _read(self, statement: ast.AST, frame: Frame) -> Effects:
        parts = [Effects(may_leave=True) if _may_leave(statement) else NONE]
        for node in own_nodes(statement):
            parts.append(self.own(node, frame))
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

    def own(self, node: ast.AST, frame: Frame) -> Effects:
        """Of `node` alone: not of its parts, nor of the user's functions that it calls."""
        if node in self._backwards:
            return self._backwards[node]
        return total([self._observed.get(node, NONE), _node_effects(node, frame)])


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
            return Effects(frozenset({variable(name, frame)}) | contents(frame.resolve(node)))
        case ast.Name(name) | ast.FunctionDef(name) | ast.ClassDef(name):
            return Effects(writes=frozenset({variable(name, frame)}))
        case ast.Attribute(owner, name, ast.Load()):
            found = frame.resolve(node)
            if _only_checks_or_clears(node, frame):
                return NONE
            return Effects(_attributes(owner, name, frame) | contents(found))
        case ast.Attribute(owner, name):
            return _attribute_store(node, frame)
        case ast.Subscript(_, _, ast.Load()):
            return Effects(contents(frame.resolve(node)))
        case ast.Subscript(whole):
            return _writing(whole, frame)
        case ast.AugAssign(target):
            held = _writing(target, frame)
            return Effects(held.writes, held.writes)
        case ast.Call():
            callees = (*frame.callees(node), *indirect_callees(frame, node))
            return total(_call_effects(node, callee, frame) for callee in callees)
    return NONE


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
        return clearing(gradients) if is_cleared else Effects(writes=contents(gradients))
    written = contents(owners, of_any=True) | _attributes(node.value, node.attr, frame)
    return Effects(
        writes=written | (_writing(node.value, frame).writes if node.attr == "data" else written)
    )


def _writing(target: ast.expr, frame: Frame) -> Effects:
    found = frame.resolve(target)
    written = set(contents(found, of_any=True))
    if OPAQUE in found:
        written.add(Location("memory"))
    # A tensor that is made later has no memory yet, so its variable stands for it.
    root = list(expressions.chain(target))[-1]
    if isinstance(root, ast.Name) and (root is target or values.COMPUTED in found):
        written.add(variable(root.id, frame))
    return Effects(writes=frozenset(written))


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
            if target and name == "zero_" and (cleared := clearing(frame.resolve(target))).writes:
                return cleared
            targets = operands[1:] if name in torch_facts.WRITING_UNDECLARED else [target]
            written = total(_writing(each, frame) for each in targets if each)
            if name.startswith("_foreach_") and target:
                written |= Effects(writes=contents(frame.resolve(target)))
            return written | Effects(draws=torch_facts.draws(name))
        case LayerCall(module):
            return layer_effects(module)
        case LibraryCall():
            given = union(map(frame.resolve, [*call.args, *(k.value for k in call.keywords)]))
            return library_effects(callee, given)
    return UNKNOWN
