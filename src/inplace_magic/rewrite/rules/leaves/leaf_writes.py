"""What a refused write to a leaf is for, as far as the code and the run show it."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property

from torch import nn

from inplace_magic.analysis import values
from inplace_magic.analysis.bindings import bindings_of, own_nodes
from inplace_magic.analysis.calls import is_grad, written_by
from inplace_magic.analysis.effects import Location
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.kinds import without_grad
from inplace_magic.analysis.liveness import is_live, is_read
from inplace_magic.diagnose.places import loop_between, loop_passes
from inplace_magic.model.objects import TensorObject, leaves_below
from inplace_magic.rewrite.blocks import around, statement_in
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.source import expressions
from inplace_magic.source.expressions import start

_CUTTING = ("data", "detach", "item", "grad", "tolist", "numpy", *values.METADATA)


class LeafWrite:
    def __init__(self, case: Case) -> None:
        if case.bad_write.target is None:
            raise Declined
        self.case = case
        self.target = case.bad_write.target
        self.site = case.bad_write.visit.site
        self.statement = statement_of(self.site)
        self.frame = case.frame(self.site)

    @cached_property
    def holder(self) -> ast.expr | None:
        """The variable, attribute or container item through which the write goes."""
        visit = self.case.bad_write.visit
        written = written_by(self.site.node, self.frame)
        parts = expressions.chain(written) if written else expressions.operands(self.site.node)
        known = visit.detail.values if visit.detail else {}
        return next(
            (p for p in parts if p in known and known[p].memory == self.target.memory), None
        )

    @cached_property
    def is_gradient_step(self) -> bool:
        return next(self._gradients(self.statement), None) is not None

    @cached_property
    def is_trained_through(self) -> bool:
        """As in meta-learning, where the gradient has a graph of its own."""
        asked = (
            expressions.keyword(call, "create_graph") for call in self._gradients(self.statement)
        )
        has_graph = any(
            t.has_gradient_graph
            for t in self.case.program.tensors
            if t.info.memory == self.target.memory
        )
        is_asked = any(map(expressions.is_true, asked))
        return self.is_gradient_step and (has_graph or is_asked or bool(self.learning_sources))

    @cached_property
    def is_in_forward(self) -> bool:
        """Whether a function returns something computed from the leaf, or computes on an alias."""
        if self._is_working_copy:
            return True
        for level in self.case.bad_write.visit.chain():
            frame = self.case.frame(level.site)
            exits = (n.value for n in own_nodes(*frame.statements) if isinstance(n, ast.Return))
            for result in filter(None, exits):
                parts = list(_sources(result, frame))
                is_model = all(values.is_a(each, nn.Module) for each in frame.resolve(result))
                is_leaf_itself = isinstance(result, ast.Name) and self._is_target(result, frame)
                if not (is_model or is_leaf_itself) and any(
                    self._uses_target(p, frame) for p in parts
                ):
                    return True
        return False

    @property
    def _is_working_copy(self) -> bool:
        """As `h` in `h = position; h += x; loss = f(h)`, which its author took for a new tensor."""
        if not isinstance(self.holder, ast.Name) or self.is_gradient_step:
            return False
        name, own = self.holder.id, self.companions(same_leaf=True)
        bound = bindings_of(self.frame.body).get(name, ())
        is_alias = any(
            isinstance(b.source, ast.Name | ast.Attribute) and not b.is_element for b in bound
        )
        later = (
            node.value
            for node in own_nodes(*self.frame.statements)
            if isinstance(node, ast.Assign)
            and node not in own
            and start(node) > start(self.statement)
        )
        return is_alias and name in expressions.names_read(*later)

    @cached_property
    def is_inner_step(self) -> bool:
        """One by `autograd.grad`, on parameters that an optimizer's step updates as well."""
        is_stepped = Location("memory", self.target.memory) in self.case.program.everything.steps
        return is_stepped and any(isinstance(g, ast.Call) for g in self._gradients(self.statement))

    @cached_property
    def is_before_backward_in_loop(self) -> bool:
        """Whether a loop repeats it on the same leaf, ahead of that pass's backward."""
        visit, born = self.case.bad_write.visit, self.case.bad_write.born
        for loop, _, level in loop_passes(visit):
            frame, own = self.case.frame(level.site), statement_in(loop.body, visit)
            later = loop.body[loop.body.index(own) :] if own else []
            is_new_each_time = born is not None and statement_in(loop.body, born) is not None
            if self.case.effects(later, frame).runs_backward and not is_new_each_time:
                passes = (each.visit for each in self.case.trace.backwards)
                return not any(
                    statement_in(loop.body, v) and not loop_between(v, visit) for v in passes
                )
        return False

    @cached_property
    def can_rebind(self) -> bool:
        """Whether anything would use a new tensor that took the leaf's place in its holder."""
        match self.holder:
            case ast.Name(name):
                is_value = isinstance(self.site.node, ast.Call) and not expressions.is_discarded(
                    self.statement, self.site.node
                )
                is_element = any(b.is_element for b in bindings_of(self.frame.body).get(name, ()))
                is_used = is_read if is_element else is_live
                return is_value or is_used(name, self.frame.body, self.statement)
            case ast.Attribute():
                return not self.target.is_parameter
        return self.holder is not None

    @cached_property
    def has_read_gradient(self) -> bool:
        """Whether the code looks at the leaf's gradient for something else than an update."""
        program = self.case.program
        asked = (
            node.args[1:] + [keyword.value for keyword in node.keywords]
            for node in own_nodes(*self.frame.statements)
            if isinstance(node, ast.Call) and any(map(is_grad, self.frame.callees(node)))
        )
        is_asked = any(
            self._is_target(p, self.frame)
            for found in asked
            for each in found
            for p in ast.walk(each)
        )
        gradient = values.Gradient(self.target.memory)
        is_read = any(
            isinstance(node, ast.Attribute) and gradient in frame.resolve(node)
            for frame in program.frames
            for node in own_nodes(*frame.statements)
        )
        return is_asked or (is_read and self.target.memory not in program.held)

    @cached_property
    def cut_off(self) -> frozenset[int]:
        """The learning leaves whose only way into a loss is through the writes to this one."""
        reached = frozenset().union(*(backward.leaves for backward in self.case.trace.backwards))
        if self.can_rebind:
            return self.learning_sources - reached
        spared = self._used_later if self.is_in_forward else self._used_elsewhere
        return self.learning_sources - reached - spared

    @cached_property
    def is_filled_with_results(self) -> bool:
        """Whether `no_grad` would take a path to a loss from something that learns."""
        born, passes = self.case.bad_write.born, self.case.trace.backwards
        is_new = born is not None and all(backward.time < born.time for backward in passes)
        is_scratch = is_new and self.can_rebind and not self.target.is_parameter
        is_scratch &= self.target.memory not in self.case.program.held
        return bool(self.cut_off or (is_scratch and self.learning_sources))

    @cached_property
    def is_simulated(self) -> bool:
        """Whether a loop without a backward computes on from each of its values."""
        own = self.companions(same_leaf=True)
        for loop in self.site.loops[-1:]:
            if self.case.effects([loop], self.frame).runs_backward or not self.can_rebind:
                return False
            others = (
                s for s in loop.body if s not in own and isinstance(s, ast.Assign | ast.AugAssign)
            )
            return any(self._is_target(n, self.frame) for s in others for n in ast.walk(s.value))
        return False

    @property
    def _used_later(self) -> frozenset[int]:
        """The leaves behind what the rest of its function computes with."""
        writes = self.companions(same_leaf=False)
        statements = (
            n for n in own_nodes(*self.frame.statements) if isinstance(n, ast.Assign | ast.Return)
        )
        later = (s for s in statements if s not in writes and start(s) > start(self.statement))
        return frozenset().union(*(self._leaves_in(each, None) for each in later))

    @cached_property
    def learning_sources(self) -> frozenset[int]:
        """The learning leaves that the written values have a graph to."""
        program = self.case.program
        if not program.everything.runs_backward:
            return frozenset()
        if self.is_gradient_step:  # such as a learned rate
            is_stepped = self.target.memory in program.held or not self.can_rebind
            return (
                frozenset() if is_stepped else self._leaves_in(self.statement, None) & program.held
            )
        sources = frozenset().union(*map(self._leaves_behind, self.companions(same_leaf=True)))
        return sources & (program.held or program.leaves) - {self.target.memory}

    @property
    def is_computed_from_learner(self) -> bool:
        """By a forward pass, and not just from the values of other parameters."""
        parts = list(_sources(self.statement, self.frame))
        has_graph = any(
            isinstance(v, TensorObject) and v.node for p in parts for v in self.frame.resolve(p)
        )
        return bool(
            self.learning_sources
            and (has_graph or self.case.effects([self.statement], self.frame).forwards)
        )

    @cached_property
    def _used_elsewhere(self) -> frozenset[int]:
        """The parameters of the modules that are called for another reason than this write."""
        program, own = self.case.program, set(_sources(self.statement, self.frame))
        inside = {callee.body for call, _, callee in program.calls if call in own}
        return frozenset().union(
            *(
                program.reader.own(node, frame).forwards
                for frame in program.frames
                for node in own_nodes(*frame.statements)
                if isinstance(node, ast.Call) and node not in own and frame.body not in inside
            )
        )

    def companions(self, *, same_leaf: bool) -> list[ast.stmt]:
        """This statement, and the later ones of its function that PyTorch would refuse next."""
        found = [self.statement]
        for node in own_nodes(*self.frame.statements):
            target = written_by(node, self.frame) if isinstance(node, ast.stmt | ast.expr) else None
            if target is None or isinstance(node, ast.Attribute) or without_grad(node, self.frame):
                continue
            statement = self.frame.document.statement_of(node)
            held = self.frame.resolve(target)
            leaves = {
                v.info.memory for v in held if isinstance(v, TensorObject) and v.info.is_plain_leaf
            }
            is_cut = any(
                getattr(p, "attr", expressions.called_name(p)) in _CUTTING
                for p in expressions.chain(target)
            )
            if len(leaves) == 1 and self._is_bound_once(target):
                held = held - {values.COMPUTED}  # the run shows what that one assignment gave
            is_wanted = self.target.memory in leaves if same_leaf else len(leaves) == len(held) > 0
            if is_wanted and not is_cut and start(statement) > start(self.statement):
                found.append(statement)
        return list(dict.fromkeys(found))

    def _is_bound_once(self, target: ast.expr) -> bool:
        root = list(expressions.chain(target))[-1]
        bound = bindings_of(self.frame.body).get(getattr(root, "id", ""), ())
        return sum(not each.is_update for each in bound) == 1

    def is_like(self, statement: ast.stmt) -> bool:
        """Whether `no_grad` would cut off no more at `statement` than it does here."""
        is_step = next(self._gradients(statement), None) is not None
        return is_step or self._leaves_behind(statement) & self.case.program.held <= self._spared

    @cached_property
    def _spared(self) -> frozenset[int]:
        return frozenset() if self.can_rebind else self._used_elsewhere

    def _leaves_behind(self, statement: ast.stmt) -> frozenset[int]:
        return self._leaves_in(statement, set())

    def _leaves_in(self, tree: ast.AST, followed: set[str] | None) -> frozenset[int]:
        """With `followed`, also those behind the variables that have yet to be computed."""
        found: set[int] = set()
        targets = filter(None, (written_by(node, self.frame) for node in own_nodes(tree)))
        written = values.union(map(self.frame.resolve, targets))
        for node in own_nodes(tree):
            if not isinstance(node, ast.expr) or self._is_cut(node):
                continue
            parent, held = self.frame.document.parent(node), self.frame.resolve(node)
            if isinstance(parent, ast.Call) and parent.func is node:
                found |= self.case.effects([parent], self.frame).forwards
            for value in held - written:
                if isinstance(value, TensorObject):
                    found |= leaves_below([value.node]) if value.node else set()
                    found |= {value.info.memory} if value.info.is_plain_leaf else set()
            if (
                followed is not None
                and isinstance(node, ast.Name)
                and node.id not in followed
                and values.COMPUTED in held
            ):
                followed.add(node.id)
                for source in (b.source for b in bindings_of(self.frame.body).get(node.id, ())):
                    if source and not without_grad(source, self.frame):
                        found |= self._leaves_in(source, followed)
        return frozenset(found)

    def _is_cut(self, node: ast.expr) -> bool:
        """Whether only its values or its shape get any further."""
        return any(
            getattr(parent, "attr", None) in _CUTTING
            or (expressions.called_name(parent) or "").endswith("_like")
            for parent in self.frame.document.ancestors(node)
        )

    def _gradients(self, statement: ast.stmt) -> Iterator[ast.AST]:
        """The `.grad` attributes and `autograd.grad` calls that `statement` is computed from."""
        frames = [(statement, self.frame)]
        frames += [(call, frame) for call, frame, _ in self.case.program.callers(self.frame.body)]  # type: ignore[misc]
        for origin, frame in frames:
            for node in _sources(origin, frame):
                if (isinstance(node, ast.Call) and any(map(is_grad, frame.callees(node)))) or (
                    isinstance(node, ast.Attribute) and node.attr == "grad"
                ):
                    yield node

    def _is_target(self, node: ast.AST, frame: Frame) -> bool:
        held = frame.resolve(node) if isinstance(node, ast.Name | ast.Attribute) else ()
        return any(
            isinstance(v, TensorObject) and v.info.memory == self.target.memory for v in held
        )

    def _uses_target(self, node: ast.AST, frame: Frame) -> bool:
        is_call = isinstance(node, ast.Call)
        return self._is_target(node, frame) or (
            is_call and self.target.memory in self.case.effects([node], frame).forwards
        )

    @property
    def outermost_copy_point(self) -> ast.stmt:
        """One copy serves a whole loop, unless the loop gives the holder other tensors."""
        point = self.statement
        names = expressions.names_read(self.holder) if self.holder else set()
        for loop in (s for s in around(self.site) if isinstance(s, ast.For | ast.While)):
            rebound = {
                n.id
                for n in ast.walk(loop)
                if isinstance(n, ast.Name)
                and isinstance(n.ctx, ast.Store)
                and not isinstance(self.frame.document.parent(n), ast.AugAssign)
            }
            if names & rebound or self.case.effects([loop], self.frame).runs_backward:
                break
            point = loop
        return point


def _sources(origin: ast.AST, frame: Frame) -> Iterator[ast.AST]:
    """The parts of `origin`, and of all that is assigned to the variables in it."""
    seen: set[str] = set()
    waiting = [origin]
    while waiting:
        for node in ast.walk(waiting.pop()):
            yield node
            if isinstance(node, ast.Name) and node.id not in seen:
                seen.add(node.id)
                bound = bindings_of(frame.body).get(node.id, ())
                waiting += [
                    b.source for b in bound if isinstance(b.source, ast.expr | ast.AugAssign)
                ]
