"""Tells what a refused write to a leaf is for, as far as the code and the run show it."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import cached_property

from torch import Tensor, nn

from inplace_magic.analysis import values
from inplace_magic.analysis.calls import written_by
from inplace_magic.analysis.effects import Location
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.liveness import is_live, is_read
from inplace_magic.analysis.values import Value, Values
from inplace_magic.diagnose.places import loop_between, loop_passes
from inplace_magic.model.objects import TensorObject
from inplace_magic.rewrite.blocks import statement_in
from inplace_magic.rewrite.candidate import Candidate
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.next_writes import held_by, later_writes, with_next_writes
from inplace_magic.rewrite.rules.copy.copying import memories_of
from inplace_magic.rewrite.rules.leaves.origins import (
    gradients_behind,
    is_grad_call,
    leaves_behind,
    leaves_in,
    parts_behind,
)
from inplace_magic.source import expressions
from inplace_magic.source.expressions import start
from inplace_magic.source.names import bindings_of, names_read, own_nodes
from inplace_magic.words import quoted


class LeafWrite:
    """A leaf write is a write to a leaf that PyTorch refused, with the evidence of its purpose.

    The same line can be an update or an initialisation, which should change the leaf for good, or
    a part of the forward pass, which should make a new tensor. The run stopped at the write, so
    most of the evidence comes from reading the code around it. A *learning* leaf is one that an
    optimizer holds, or any leaf where there is no optimizer.
    """

    def __init__(self, case: Case) -> None:
        self.case = case
        self.site = case.bad_write.visit.site
        if case.bad_write.target is None:
            raise Declined("it is not known which tensor this line writes to", at=self.site)
        self.target = case.bad_write.target
        self.statement = statement_of(self.site)
        self.frame = case.frame(self.site)

    @cached_property
    def holder(self) -> ast.expr | None:
        """Return the variable, attribute or container item through which the write goes."""
        detail = self.case.bad_write.visit.detail
        written = written_by(self.site.node, self.frame)
        parts = expressions.chain(written) if written else expressions.operands(self.site.node)
        known = detail.values if detail else {}
        for part in parts:
            if part in known and known[part].memory == self.target.memory:
                return part
        return None

    @property
    def words(self) -> str:
        """Return what a sentence calls the leaf."""
        if self.holder:
            return quoted(self.site.document.brief(self.holder))
        return quoted(self.case.names.of_memory(self.target.memory, self.case.scope), "the tensor")

    @cached_property
    def can_rebind(self) -> bool:
        """Something would use a new tensor that took the leaf's place in its holder."""
        match self.holder:
            case ast.Name(name):
                node, body = self.site.node, self.frame.body
                is_discarded = expressions.is_discarded(self.statement, node)
                if isinstance(node, ast.Call) and not is_discarded:
                    return True
                is_element = any(each.is_element for each in bindings_of(body).get(name, ()))
                is_used = is_read if is_element else is_live
                return is_used(name, body, self.statement)
            case ast.Attribute():
                return not self.target.is_parameter
        return self.holder is not None

    @cached_property
    def gives_result(self) -> bool:
        """The code goes on with the value of the call, as in `y = F.relu(x, inplace=True)`."""
        call = self.site.node
        if not isinstance(call, ast.Call) or expressions.is_discarded(self.statement, call):
            return False
        is_computation = self.reads_old_values and not (self.is_trained or self.is_gradient_step)
        return is_computation or expressions.keyword(call, "inplace") is not None

    @property
    def reads_old_values(self) -> bool:
        """It computes on the leaf, as `*=` and `clamp_` do, and `zero_` and `normal_` do not."""
        name = expressions.called_name(self.site.node) or ""
        return isinstance(self.site.node, ast.AugAssign) or hasattr(Tensor, name[:-1])

    @property
    def is_trained(self) -> bool:
        program = self.case.program
        is_parameter = any(
            each.info.is_parameter for each in filter(self._is_leaf, program.tensors)
        )
        return is_parameter or self.target.is_parameter or self.target.memory in program.trained

    @cached_property
    def writes_to_leaf(self) -> list[ast.stmt]:
        """Return this statement, and the later ones of its function that may write to the leaf."""
        return self._with_later(lambda held: any(map(self._is_leaf, held)))

    @cached_property
    def refused_writes(self) -> list[ast.stmt]:
        """Return this statement, and the later ones of its function that surely write to a leaf."""
        return self._with_later(lambda held: bool(held) and all(map(self._is_any_leaf, held)))

    def _with_later(self, is_wanted: Callable[[Values], bool]) -> list[ast.stmt]:
        later = (
            self.frame.document.statement_of(node)
            for node, target in later_writes(self.statement, self.frame)
            if is_wanted(held_by(target, self.frame))
        )
        return list(dict.fromkeys([self.statement, *later]))

    def _is_any_leaf(self, value: Value) -> bool:
        """A view of a leaf counts too."""
        is_tracked = isinstance(value, TensorObject) and value.info.requires_grad
        return is_tracked and memories_of([value]) <= self.case.program.leaves

    def may_be_leaf(self, node: ast.AST, frame: Frame) -> bool:
        held = frame.resolve(node) if isinstance(node, ast.Name | ast.Attribute) else ()
        return any(map(self._is_leaf, held))

    def _is_leaf(self, value: Value) -> bool:
        return isinstance(value, TensorObject) and value.info.memory == self.target.memory

    # Does the write apply a gradient?

    @cached_property
    def _gradients(self) -> list[ast.AST]:
        return list(gradients_behind(self.case, self.statement, self.frame))

    @property
    def is_gradient_step(self) -> bool:
        return bool(self._gradients)

    @cached_property
    def is_trained_through(self) -> bool:
        """It is a gradient step that a later backward goes through, as in meta-learning."""
        if not self.is_gradient_step:
            return False
        flags = (expressions.keyword(call, "create_graph") for call in self._gradients)
        tensors = filter(self._is_leaf, self.case.program.tensors)
        has_graph = any(tensor.has_gradient_graph for tensor in tensors)
        return has_graph or any(map(expressions.is_true, flags)) or bool(self.learning_sources)

    @cached_property
    def is_inner_step(self) -> bool:
        """It applies the result of `autograd.grad` to a leaf that an optimizer updates as well."""
        is_stepped = Location("memory", self.target.memory) in self.case.program.everything.steps
        return is_stepped and any(isinstance(gradient, ast.Call) for gradient in self._gradients)

    @cached_property
    def gradient_reader(self) -> ast.AST | None:
        """Return code that may look at the leaf's gradient, other than for an optimizer's sake."""
        for node in own_nodes(*self.frame.statements):
            if isinstance(node, ast.Call) and self._asks_for_gradient(node):
                return node
        if self.target.memory in self.case.program.held:
            return None
        gradient = values.Gradient(self.target.memory)
        for frame in self.case.program.frames:
            for node in own_nodes(*frame.statements):
                if isinstance(node, ast.Attribute) and gradient in frame.resolve(node):
                    return node
        return None

    def _asks_for_gradient(self, call: ast.Call) -> bool:
        inputs = expressions.walk(*call.args[1:], *(keyword.value for keyword in call.keywords))
        return is_grad_call(call, self.frame) and any(
            self.may_be_leaf(part, self.frame) for part in inputs
        )

    # Is the write a part of a forward pass?

    @cached_property
    def is_in_forward(self) -> bool:
        """A function returns something computed from the leaf, or the code computes on an alias."""
        if self._is_working_copy:
            return True
        for level in self.case.bad_write.visit.chain():
            frame = self.case.frame(level.site)
            exits = (node for node in own_nodes(*frame.statements) if isinstance(node, ast.Return))
            if any(self._is_computed_from_leaf(each.value, frame) for each in exits if each.value):
                return True
        return False

    def _is_computed_from_leaf(self, result: ast.expr, frame: Frame) -> bool:
        is_model = all(values.is_a(value, nn.Module) for value in frame.resolve(result))
        is_leaf_itself = isinstance(result, ast.Name) and self.may_be_leaf(result, frame)
        if is_model or is_leaf_itself:
            return False
        return any(self._uses_leaf(part, frame) for part in parts_behind(result, frame))

    def _uses_leaf(self, node: ast.AST, frame: Frame) -> bool:
        if isinstance(node, ast.Call):
            return self.target.memory in self.case.effects([node], frame).forwards
        return self.may_be_leaf(node, frame)

    @property
    def _is_working_copy(self) -> bool:
        """Its author took it for a new tensor, as `h` in `h = position; h += x; loss = f(h)`."""
        if not isinstance(self.holder, ast.Name) or self.is_gradient_step:
            return False
        is_alias = any(
            isinstance(binding.source, ast.Name | ast.Attribute) and not binding.is_element
            for binding in bindings_of(self.frame.body).get(self.holder.id, ())
        )
        later = self._statements_after(besides=self.writes_to_leaf)
        computed = (statement.value for statement in later if isinstance(statement, ast.Assign))
        return is_alias and self.holder.id in names_read(*computed)

    def _statements_after(self, *, besides: list[ast.stmt]) -> list[ast.stmt]:
        """Return the assignments and returns that follow the write in its function."""
        return [
            node
            for node in own_nodes(*self.frame.statements)
            if isinstance(node, ast.Assign | ast.Return)
            and node not in besides
            and start(node) > start(self.statement)
        ]

    @cached_property
    def is_before_backward_in_loop(self) -> bool:
        """A loop repeats it on the same leaf, ahead of the backward of that iteration."""
        visit, origin = self.case.bad_write.visit, self.case.bad_write.origin
        for loop, _, level in loop_passes(visit):
            own = statement_in(loop.body, visit)
            if own is None or (origin and statement_in(loop.body, origin)):
                continue
            rest = loop.body[loop.body.index(own) :]
            if self.case.effects(rest, self.case.frame(level.site)).runs_backward:
                return not self._follows_backward_in(loop.body)
        return False

    def _follows_backward_in(self, block: list[ast.stmt]) -> bool:
        """Say whether `block` has run a backward already in the iteration of the write."""
        return any(
            statement_in(block, backward.visit)
            and not loop_between(backward.visit, self.case.bad_write.visit)
            for backward in self.case.trace.backwards
        )

    # What would `no_grad` cut off?

    @cached_property
    def learning_sources(self) -> frozenset[int]:
        """Return the learning leaves that the written values have a graph to."""
        case, program = self.case, self.case.program
        if not program.everything.runs_backward:
            return frozenset()
        if self.is_gradient_step:
            if self.target.memory in program.held or not self.can_rebind:
                return frozenset()
            # The step may use a learned rate, for example.
            return leaves_in(case, self.statement, self.frame) & program.held
        sources = (leaves_behind(case, statement, self.frame) for statement in self.writes_to_leaf)
        learning = (program.held or program.leaves) - {self.target.memory}
        return learning & frozenset().union(*sources)

    @cached_property
    def cut_off(self) -> frozenset[int]:
        """Return the learning leaves whose only way into a loss is through these writes."""
        reached = (backward.leaves for backward in self.case.trace.backwards)
        unreached = self.learning_sources.difference(*reached)
        if self.can_rebind:
            return unreached
        return unreached - (self._used_later if self.is_in_forward else self.used_elsewhere)

    @cached_property
    def is_filled_with_results(self) -> bool:
        """With `no_grad`, something that learns would lose a path to a loss."""
        origin, backwards = self.case.bad_write.origin, self.case.trace.backwards
        is_new = origin is not None and all(backward.time < origin.time for backward in backwards)
        is_parameter = self.target.is_parameter or self.target.memory in self.case.program.held
        is_scratch = is_new and self.can_rebind and not is_parameter
        return bool(self.cut_off or (is_scratch and self.learning_sources))

    @property
    def _used_later(self) -> frozenset[int]:
        """Return the leaves behind what the rest of the function computes with."""
        later = self._statements_after(besides=self.refused_writes)
        return frozenset().union(*(leaves_in(self.case, each, self.frame) for each in later))

    @cached_property
    def used_elsewhere(self) -> frozenset[int]:
        """Return the parameters of the modules that are called for more than this write."""
        program, own = self.case.program, set(parts_behind(self.statement, self.frame))
        called_for_write = {callee.body for call, _, callee in program.calls if call in own}
        used: set[int] = set()
        for frame in program.frames:
            if frame.body not in called_for_write:
                for node in own_nodes(*frame.statements):
                    if isinstance(node, ast.Call) and node not in own:
                        used |= program.reader.own(node, frame).forwards
        return frozenset(used)


def for_each_leaf(case: Case, mend: Callable[[LeafWrite], Candidate]) -> Candidate:
    return with_next_writes(case, lambda each: mend(LeafWrite(each)), lambda t: t.is_plain_leaf)
