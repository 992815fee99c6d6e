"""Receives each operation and hands it to the parts that note saves, writes and views."""

from __future__ import annotations

import ast
import traceback
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from inplace_magic.model.events import BadWrite, Detail, Trace, View, Visit, Write
from inplace_magic.source.expressions import called_name
from inplace_magic.torch_compat.operators import Arguments, Keywords, Operator, tensors_in
from inplace_magic.torch_compat.torch_api import (
    base_of,
    is_foreign,
    next_node_number,
    plain_dispatch,
    saved_tensor_hooks,
    storage_of,
    unobserved,
)
from inplace_magic.trace.detectors.clones import Clones
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import RECORD_KEY, TICK, Ledger, Memory, Slot
from inplace_magic.trace.saves import MAX_DETAIL, Call, SaveReader
from inplace_magic.trace.scopes import Scopes, frames_below
from inplace_magic.trace.stack import FramePosition, Stack
from inplace_magic.trace.writes import WriteLog

VIEWS_PER_MEMORY = 64
_TUPLE_MODULES = ("RNN", "GRU", "LSTM", "Attention", "Adaptive")

Prepared = Sequence[tuple[Memory, Write]]
Begun = tuple[Call, list[Tensor], Prepared, bool]


class Interception:
    """What one module of `intercept/` remembers during one check. Each method is optional."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def before_operator(
        self,
        operator: Operator,
        args: Arguments,
        kwargs: Keywords,
        operands: list[Tensor],
        call: Call,
        frame: FrameType | None,
        hooks: Any,
    ) -> None:
        """For one that autograd records, and for all under saved-tensor `hooks` or a follower."""

    def note_shared_slot(self, slot: Slot) -> None:
        """Its memory can change without any operator."""

    def note_shared_memory(self, tensor: Tensor, memory: Memory, call: Call) -> None:
        """It has just come from NumPy, or is about to go there."""

    def pause(self) -> None:
        """Before a backward pass or a nested check, and at the end."""

    def before_backward(self, graph: Graph) -> None:
        """After `pause`."""

    def resume(self, steps: list[FramePosition]) -> None:
        """After a backward pass or a custom Function."""


Part = TypeVar("Part", bound=Interception)


class Recorder:
    def __init__(
        self, ledger: Ledger, root: FrameType | None, parts: Iterable[type[Interception]]
    ) -> None:
        self.trace = Trace()
        self.ledger = ledger
        self.scopes = Scopes(ledger)
        self.stack = Stack(self.trace, root, self.scopes.detail)
        self.saves = SaveReader(self.trace, ledger, self._note_shared_slot)
        self.began = ledger.tick()
        self.clones = Clones(ledger)
        self.writes = WriteLog(ledger, self.scopes, self.clones, self.began)
        self.is_working = True
        self._makers: dict[int, Visit] = {}  # by node number, for nodes that cannot be read
        self._last_detailed = (0, next_node_number())
        self.accumulated: weakref.WeakSet[Memory] = weakref.WeakSet()
        self.pending: Call | None = None
        self.followers = 0  # interceptions that want to see every operator for now
        self.heard: set[int] | None = None  # memories read, while somebody listens
        self.outer_steps: list[FramePosition] = []  # for operations on autograd's own threads
        self._parts = {kind: kind(self) for kind in parts}
        self._listeners = [
            part.before_operator
            for kind, part in self._parts.items()
            if "before_operator" in vars(kind)
        ]

    def part(self, kind: type[Part]) -> Part:
        return cast(Part, self._parts[kind])

    def pause(self) -> None:
        for part in self._parts.values():
            part.pause()

    def before_backward(self, graph: Graph) -> None:
        for part in self._parts.values():
            part.before_backward(graph)

    def resume(self, steps: list[FramePosition]) -> None:
        for part in self._parts.values():
            part.resume(steps)

    def note_shared_memory(self, tensor: Tensor, memory: Memory, call: Call) -> None:
        self.clones.note_use(memory, "leaves NumPy")
        for part in self._parts.values():
            part.note_shared_memory(tensor, memory, call)

    def _note_shared_slot(self, slot: Slot) -> None:
        for part in self._parts.values():
            part.note_shared_slot(slot)

    def fail(self, error: Exception) -> None:
        """An internal error must not reach the user's program: stop recording, and say why."""
        if self.is_working:
            where = traceback.extract_tb(error.__traceback__)[-1]
            name = where.filename.rpartition("inplace_magic")[2].lstrip("/\\")
            self.trace.internal_error = f"{type(error).__name__}: {error} ({name}:{where.lineno})"
        self.is_working = False
        self.pending = None
        self.saves.waiting.give_up()
        self.pause()

    def settle(self) -> None:
        """Brings the ledger up to date. Call it before looking at a memory's slots."""
        self.read_pending()
        if self.saves.waiting.records:
            with unobserved():
                self.saves.waiting.catch_up()

    def read_pending(self) -> None:
        call, self.pending = self.pending, None
        if call is not None:
            with unobserved():
                self.saves.settle(call)

    def steps(self, frame: FrameType | None) -> list[FramePosition]:
        steps = self.stack.user_steps(frame)
        outer = self.outer_steps
        if outer and not (steps and steps[0][0] is outer[0][0]):
            return outer + steps
        return steps

    def call_at(
        self, frame: FrameType | None, operation: Operator | None = None
    ) -> tuple[Call, list[FramePosition]]:
        time = self.ledger.tick()
        steps = self.steps(frame)
        call = Call(self.stack.visit(steps, time, operation), time)
        if call.visit.detail:
            self.name_library(call, frame, steps)
        return call, steps

    def name_library(self, call: Call, frame: FrameType | None, steps: list[FramePosition]) -> None:
        if steps and frame is not steps[-1][0]:
            call.library = self.scopes.library(list(frames_below(frame, steps[-1][0])))

    def begin(
        self, operator: Operator, args: Arguments, kwargs: Keywords, frame: FrameType | None
    ) -> Begun | None:
        """Everything that has to be seen before the operator runs."""
        earlier = self.pending
        # Autograd saves an operator's result with a `detach`, before that node is complete.
        if earlier is not None:
            if not operator.is_detach:
                self.pending = None
                self.saves.settle(earlier)
            elif earlier.position == _position(frame):
                return None
        self.trace.operations += 1
        if operator.is_detach and args[0].requires_grad:
            self.writes.note_graph_tensor(args[0])
        hooks = None if operator.is_view else saved_tensor_hooks()
        is_routine = not (operator.written or hooks or self.followers or self.heard is not None)
        time = self.ledger.time + TICK
        visit = self.stack.advance(frame, time, operator) if frame and is_routine else None
        if visit is None:
            call, steps = self.call_at(frame, operator)
        else:
            self.ledger.time = time
            if operator.has_one_view or (operator.saves_nothing and not self.saves.labels_nodes):
                return None
            call, steps = Call(visit, time), []
        operands = tensors_in((*args, *kwargs.values()) if kwargs else args)
        if operator.is_view:
            if steps and operands and call.visit.detail:
                self._note_holders(operands[0], call.visit.detail, steps[-1][0])
            return call, operands, (), False

        records = False
        for tensor in operands:
            records = records or tensor.requires_grad
        records = records and torch.is_grad_enabled()
        call.position, call.operator = _position(frame), operator
        if records or hooks or self.followers:
            for listener in self._listeners:
                listener(operator, args, kwargs, operands, call, frame, hooks)
        if is_routine:
            return call, operands, (), records
        self.saves.waiting.catch_up()
        if self.heard is not None and operator.reads_values:
            self.heard.update(info.memory for info in self.ledger.infos(operands))
        prepared = []
        for target in operator.targets(args, kwargs) if operator.written else ():
            memory = self.ledger.known_memory(target)
            if memory and memory.slots and call.visit.detail is None and call.library is None:
                self.name_library(call, frame, steps)
            if found := self.writes.prepare(
                target, operator.name, operator.route, call, steps, operands, records
            ):
                prepared.append(found)
        if records and (rule := operator.rule_broken_in_backward(args)):
            self.writes.suspects[rule] = BadWrite(rule, call.visit, call.library)
        return call, operands, prepared, records

    def end(
        self, operator: Operator, args: Arguments, kwargs: Keywords, begun: Begun, result: Any
    ) -> list[Tensor]:
        call, operands, prepared, records = begun
        results = [result] if type(result) is Tensor else tensors_in((result,))
        for memory, write in prepared:
            self.writes.commit(memory, write)
        if operator.is_view:
            self._note_view(operator, operands, results, call)
        elif operator.name == "clone" and called_name(call.visit.site.node) == "clone":
            is_in_backward = self.writes.in_backward is not None
            self.clones.note(call, operands[0], result, is_in_backward=is_in_backward)
        elif operator.name == "_to_copy" and records:
            self.writes.note_cast(operands[0])
        if call.recomputation:
            call.recomputation.spread(results)
        if records:
            if operator.written and operator.route == "counted":
                call.writes = True
                results = results or operator.targets(args, kwargs)
                if len(results) == 1 and results[0]._is_view():
                    with plain_dispatch():
                        is_hooked = saved_tensor_hooks() is not None
                        self.saves.read_hidden(operator, args, kwargs, call, is_hooked)
            # The view of `x[0] = y` is gone before the next operator, and the node is its base's.
            call.results = list(map(weakref.ref, map(base_of, results) if call.writes else results))
            call.has_scalar_tensors = 0 in map(Tensor.dim, operands + results)
            self.pending = call
        if call.visit.detail:
            is_made = operator.name == "lift_fresh" and not is_foreign(storage_of(results[0]))
            self._note_detail([] if is_made else operands, results, call, call.visit.detail)
        return results

    def maker_of(self, node: Any) -> Visit | None:
        record = node.metadata.get(RECORD_KEY)
        return record.visit if record else self._makers.get(node._sequence_nr())

    def note_view(self, view: View, memory: Memory) -> None:
        if memory.views is None:
            memory.views = deque(maxlen=VIEWS_PER_MEMORY)
        memory.views.append(view)
        detail = view.visit.detail
        if detail and len(detail.views) < MAX_DETAIL:
            detail.views.append(view)

    def _note_holders(self, source: Tensor, detail: Detail, frame: FrameType) -> None:
        """A view of a view has to name the owner, which its expression does not mention."""
        memory = self.ledger.known_memory(source)
        if memory and memory.serial not in detail.holders:
            is_typed = any(info.memory == memory.serial for info in detail.values.values())
            if is_typed and (memory.views or source._base is not None):
                detail.holders[memory.serial] = self.scopes.holders(memory, frame)

    def _note_view(
        self, operator: Operator, operands: list[Tensor], results: list[Tensor], call: Call
    ) -> None:
        if operator.name == "lift_fresh":  # how `torch.from_numpy` announces its result
            if is_foreign(storage_of(results[0])) and (memory := self.ledger.memory(results[0])):
                memory.is_shared_with_numpy = memory.is_from_numpy = True
                memory.exported = call.visit
                self.note_shared_memory(results[0], memory, call)
        elif call.visit.detail or len(results) > 1:
            source, memory = self.ledger.info(operands[0]), self.ledger.memory(operands[0])
            if source and memory:
                made = self.ledger.infos(results)
                enabled = torch.is_grad_enabled()
                view = View(
                    call.visit, call.time, operator.name, source, made, enabled, call.library
                )
                self.note_view(view, memory)

    def _note_detail(
        self, operands: list[Tensor], results: list[Tensor], call: Call, detail: Detail
    ) -> None:
        if detail.operations >= MAX_DETAIL:
            return
        library = call.library
        detail.operations += 1
        # Autograd makes an operator's node just before the handler runs.
        (operations, first), number = self._last_detailed, next_node_number()
        if operations == self.trace.operations - 1 and number > first:
            self._makers[number - 1] = call.visit
        self._last_detailed = (self.trace.operations, number)
        detail.direct &= library is None
        read = {memory.serial for t in operands if (memory := self.ledger.memory(t))}
        born = set()
        for tensor in results:
            if (memory := self.ledger.memory(tensor)) and memory.serial not in read:
                memory.born = call.visit
                born.add(memory.serial)
        for visit in call.visit.chain():
            if visit.detail and len(visit.detail.read) < MAX_DETAIL:
                visit.detail.read |= read
                visit.detail.born |= born
                visit.detail.result, visit.detail.result_is_value = None, False
        if results:
            detail.result = self.ledger.info(results[0])
            detail.result_is_value = len(results) == 1 and _returns_last_result(call)


def _position(frame: FrameType | None) -> tuple[int, ...]:
    return (id(frame), id(frame.f_code), frame.f_lasti) if frame else ()


def _returns_last_result(call: Call) -> bool:
    """Whether the user's expression evaluates to the tensor that its last operator made."""
    library = call.library
    if library is None:
        return not isinstance(call.visit.site.node, ast.stmt)
    if library.module:
        return library.is_torch and not any(word in library.call for word in _TUPLE_MODULES)
    return library.is_torch and "." not in library.call.removeprefix("Tensor.")
