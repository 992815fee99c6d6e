"""Receives each operator, and hands it to the parts that note saves, writes and views."""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor

from inplace_magic.model.events import BadWrite
from inplace_magic.model.timeline import Detail, Write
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
from inplace_magic.trace.backward_calls import BackwardCall, Run, nested_in
from inplace_magic.trace.ledger import TICK, Memory, Slot
from inplace_magic.trace.listeners import Listener, Own
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.saves import Call
from inplace_magic.trace.scopes import frames_below
from inplace_magic.trace.stack import DETAILED_VISITS, FramePosition

Prepared = Sequence[tuple[Memory, Write]]
# The call, its operands, its writes, and whether autograd records it. A class would be slower.
Begun = tuple[Call, list[Tensor], Prepared, bool]
Result = TypeVar("Result")

_COPYING = frozenset({"clone", "_to_copy"})
_requires_grad = attrgetter("requires_grad")


class Recorder:
    """The recorder is the door through which running code reaches one check's records.

    The mode calls `begin` before each operator and `end` after it. A wrapper comes in through
    `observe`. All of these are guarded: an internal error ends the recording, and the user's
    program goes on.

    The ledger lags behind the program in two ways. Autograd attaches an operator's node only
    after `end`, so that call stays *pending* until the next event. And saves may be *waiting*
    for their slots. `observe` settles both first, so a wrapper always finds every slot.
    """

    def __init__(self, parts: Parts) -> None:
        self._trace = parts.trace
        self._ledger = parts.ledger
        self._listeners = parts.listeners
        self._scopes = parts.scopes
        self._stack = parts.stack
        self._details = parts.details
        self._clones = parts.clones
        self._writes = parts.writes
        self._saves = parts.saves
        self._waiting = parts.waiting
        self._pending: Call | None = None
        self.is_working = True
        self.followers = 0  # listeners that want to hear of every operator for now
        self.reads: set[int] | None = None  # while it is a set, it collects the memories read
        # It hears the operators of each site's first visits, and all that touch gradients.
        self.on_operands: Callable[[Operator, Arguments, list[Tensor], Call], None] | None = None
        self.outer_positions: list[FramePosition] = []  # for operators on autograd's own threads

    # The guarded ways in, for wrappers.

    def observe(self, action: Callable[..., Result], *args: Any) -> Result | None:
        """Bring the ledger up to date, and run `action` where no mode sees it and no error escapes.

        Return None if the recording has ended, or if `action` ends it.
        """
        return self.peek(self._settle_and, action, args)

    def peek(self, action: Callable[..., Result], *args: Any) -> Result | None:
        """Guard `action` as `observe` does, but let saves go on waiting. It must read no slots."""
        if not self.is_working:
            return None
        try:
            with unobserved():
                return action(*args)
        except Exception as error:
            self.fail(error)
            return None

    def _settle_and(self, action: Callable[..., Result], args: Arguments) -> Result:
        self.settle()
        return action(*args)

    def settle(self) -> None:
        """Make the slots of everything that has been saved. The caller is inside a guard."""
        self.read_pending()
        self._waiting.catch_up()

    def read_pending(self) -> None:
        call, self._pending = self._pending, None
        if call is not None:
            self._saves.read_results(call)

    def fail(self, error: Exception) -> None:
        """End the recording after an internal error, and say why in the trace."""
        if self.is_working:
            self._trace.internal_error = describe_internal_error(error)
        self.is_working = False
        self._pending = None
        self._waiting.give_up()
        self.pause()

    # Listeners.

    def listener(self, listener_class: type[Own]) -> Own:
        return self._listeners.own(listener_class)

    def set_guests(self, guests: tuple[Listener, ...]) -> None:
        self._listeners.set_guests(guests)

    @property
    def is_announcing(self) -> bool:
        return bool(self._listeners.of_announcements)

    def announce(self, news: Callable[..., object], *args: Any) -> None:
        """Call `news(listener, *args)` for each listener that hears announcements."""
        for listener in self._listeners.of_announcements:
            try:
                with unobserved():
                    news(listener, *args)
            except Exception as error:
                self.fail(error)

    def wrap_backward(self, call: BackwardCall, run: Run) -> Run:
        return nested_in(self._listeners.own_arounds, call, run)

    def pause(self) -> None:
        self._listeners.tell(Listener.pause)

    def resume(self, positions: list[FramePosition]) -> None:
        self._listeners.tell(Listener.resume, positions)

    def note_unseen(self, reason: str) -> None:
        self._trace.unseen.add(reason)

    def note_shared_memory(self, tensor: Tensor, memory: Memory, call: Call) -> None:
        """Note that the tensor has just come from NumPy, or is about to go there."""
        memory.is_shared_with_numpy, memory.exported = True, call.visit
        self._clones.note_use(memory, "leaves NumPy")
        self._listeners.tell(Listener.note_shared_memory, tensor, memory, call)

    # Where the program is.

    def positions_at(self, frame: FrameType | None) -> list[FramePosition]:
        """Return the user's frames. Autograd's threads go on from those that called backward."""
        positions = self._stack.user_positions(frame)
        outer = self.outer_positions
        if outer and not (positions and positions[0][0] is outer[0][0]):
            return outer + positions
        return positions

    def call_at(
        self, frame: FrameType | None, operator: Operator | None = None
    ) -> tuple[Call, list[FramePosition]]:
        """Advance the clock, and return a call at the user's line that led to `frame`."""
        time = self._ledger.tick()
        positions = self.positions_at(frame)
        call = Call(self._stack.visit(positions, time, operator), time)
        if call.visit.detail:
            self.name_library(call, frame, positions)
        return call, positions

    def name_library(
        self, call: Call, frame: FrameType | None, positions: list[FramePosition]
    ) -> None:
        if positions and frame is not positions[-1][0]:
            call.library = self._scopes.library(list(frames_below(frame, positions[-1][0])))

    # Before an operator. Each Python call on a routine operator's path shows in the benchmarks.

    def begin(
        self, operator: Operator, args: Arguments, kwargs: Keywords, frame: FrameType | None
    ) -> Begun | None:
        """Note what has to be seen before the operator runs. Return None if it needs no `end`."""
        begun = None
        try:
            if self.is_working and operator.is_detach:
                begun = self._begin_detach(operator, args, kwargs, frame)
            elif self.is_working and not operator.ends_range:
                if (earlier := self._pending) is not None:
                    self._pending = None
                    self._saves.read_results(earlier)
                hooks = None if operator.is_view else saved_tensor_hooks()
                begun = self._begin_call(operator, args, kwargs, frame, hooks)
        except Exception as error:
            self.fail(error)
        if operator.written and self._listeners.of_announcements:
            self.announce(_announce_writes, operator, args, kwargs)
        return begun

    def _begin_detach(
        self, operator: Operator, args: Arguments, kwargs: Keywords, frame: FrameType | None
    ) -> Begun | None:
        """Autograd saves a result with a `detach`, so the pending node may not be complete yet."""
        if self._pending is not None and self._pending.position == _position(frame):
            return None
        if getattr(args[0], "requires_grad", False):  # TorchScript detaches numbers too
            self._writes.note_graph_tensor(args[0])
        return self._begin_call(operator, args, kwargs, frame, None)

    def _begin_call(
        self,
        operator: Operator,
        args: Arguments,
        kwargs: Keywords,
        frame: FrameType | None,
        hooks: Any,
    ) -> Begun | None:
        """A routine operator in a late visit takes a shortcut, or is not followed at all."""
        self._trace.operations += 1
        is_watched = hooks or self.followers or self.reads is not None
        time = self._ledger.time + TICK
        visit = self._stack.advance(frame, time, operator) if frame and not is_watched else None
        if visit is None:
            call, positions = self.call_at(frame, operator)
        else:
            self._ledger.time = time
            is_idle = operator.has_one_view or (
                operator.saves_nothing
                and not (operator.written or self._saves.labels_nodes)
                and visit.site.clone_uses != {}  # a clone is followed until it has shown a use
            )
            if is_idle and not visit.site.touches_gradients:
                return None
            call, positions = Call(visit, time), []
        begun = self._note_operands(operator, args, kwargs, frame, hooks, call, positions)
        if (operator.written or is_watched) and not operator.is_view:
            return self._begin_unusual(operator, args, kwargs, frame, positions, begun, is_watched)
        return begun

    def _begin_unusual(
        self,
        operator: Operator,
        args: Arguments,
        kwargs: Keywords,
        frame: FrameType | None,
        positions: list[FramePosition],
        begun: Begun,
        is_watched: object,
    ) -> Begun:
        """Begin an operator that writes, or that runs under hooks or while it is being watched."""
        call, operands, _, records = begun
        targets = operator.targets(args, kwargs) if operator.written else []
        if self._waiting.records and (is_watched or any(map(self._needs_slots, targets))):
            self._waiting.catch_up()
        if self.reads is not None and operator.reads_values:
            self.reads.update(info.memory for info in self._ledger.infos(operands))
        prepared = self._prepare_writes(operator, targets, frame, positions, begun)
        if records and (restriction := operator.restriction_broken_in_backward(args)):
            self._writes.suspects[restriction] = BadWrite(restriction, call.visit, call.library)
        return call, operands, prepared, records

    def _needs_slots(self, target: Tensor) -> bool:
        """Tell whether a write may hit a waiting save, or show what a `.clone()` is good for."""
        if self._writes.in_backward or self._waiting.may_lie_in(target):
            return True
        return self._clones.is_in_question(self._ledger.known_memory(target))

    def _note_operands(
        self,
        operator: Operator,
        args: Arguments,
        kwargs: Keywords,
        frame: FrameType | None,
        hooks: Any,
        call: Call,
        positions: list[FramePosition],
    ) -> Begun:
        """Find the operands, and show them to the listeners or, for a view, to the table."""
        operands = tensors_in((*args, *kwargs.values()) if kwargs else args)
        site = call.visit.site
        if self.on_operands and (site.touches_gradients or site.count <= DETAILED_VISITS):
            self.on_operands(operator, args, operands, call)
        if operator.is_view:
            if call.visit.detail and operands:
                self._details.note_holders(operands[0], call.visit.detail, positions[-1][0])
            return call, operands, (), False
        records = any(map(_requires_grad, operands)) and torch.is_grad_enabled()
        call.position, call.operator = _position(frame), operator
        if records or hooks or self.followers:
            for before_operator in self._listeners.before_operator:
                before_operator(operator, args, kwargs, operands, call, frame, hooks)
        return call, operands, (), records

    def _prepare_writes(
        self,
        operator: Operator,
        targets: list[Tensor],
        frame: FrameType | None,
        positions: list[FramePosition],
        begun: Begun,
    ) -> Prepared:
        call, operands, _, records = begun
        prepared = []
        for target in targets:
            memory = self._ledger.known_memory(target)
            is_routine = memory and memory.writers and not memory.slots
            if not positions and (self._writes.in_backward or not is_routine):
                positions = self.positions_at(frame)  # the shortcut has not read them
            if memory and memory.slots and call.visit.detail is None and call.library is None:
                self.name_library(call, frame, positions)  # a finding may name this write
            if found := self._writes.prepare(
                target, operator.name, operator.route, call, positions, operands, records
            ):
                prepared.append(found)
        return prepared

    # After an operator.

    def end(
        self, operator: Operator, args: Arguments, kwargs: Keywords, begun: Begun, result: Any
    ) -> None:
        """Note what the operator wrote and made. Its node is read at the next event."""
        call, operands, prepared, records = begun
        try:
            results = [result] if type(result) is Tensor else tensors_in((result,))
            for memory, write in prepared:
                self._writes.commit(memory, write)
            if operator.is_view and operands:  # TorchScript views and copies numbers too
                self._note_view(operator, operands, results, call)
            elif operator.name in _COPYING and operands:
                self._note_copy(operator, operands[0], result, call, records)
            if call.recomputation:
                call.recomputation.spread(results)
            if records:
                results = self._await_node(operator, args, kwargs, call, operands, results)
            if call.visit.detail:
                self._note_detail(operator, operands, results, call, call.visit.detail)
        except Exception as error:
            self.fail(error)

    def end_composite(
        self,
        operator: Operator,
        args: Arguments,
        kwargs: Keywords,
        begun: Begun,
        result: Any,
        first_node: int,
    ) -> None:
        """End an operator that ran with the mode off, and read the nodes that it made."""
        self.end(operator, args, kwargs, begun, result)
        self._pending = None
        try:
            if self.is_working:
                made = range(first_node, next_node_number())
                results = tensors_in((result,))
                self._saves.adopt(results, begun[0], lambda node: node._sequence_nr() in made)
        except Exception as error:
            self.fail(error)

    def _await_node(
        self,
        operator: Operator,
        args: Arguments,
        kwargs: Keywords,
        call: Call,
        operands: list[Tensor],
        results: list[Tensor],
    ) -> list[Tensor]:
        """Make the call pending, and return its results: the targets, if a write returns none."""
        owners = results
        if operator.written and operator.route == "counted":
            call.writes = True
            results = results or operator.targets(args, kwargs)
            if len(results) == 1 and results[0]._is_view():
                call.hidden = self._read_hidden(operator, args, kwargs, call)
            # The view of `x[0] = y` is gone before the next operator, and the node is its base's.
            owners = list(map(base_of, results))
        call.results = list(map(weakref.ref, owners))
        call.has_scalar_tensors = 0 in map(Tensor.dim, operands + results)
        self._pending = call
        return results

    def _read_hidden(
        self, operator: Operator, args: Arguments, kwargs: Keywords, call: Call
    ) -> list[Slot]:
        """Return what a write through a view saves. PyTorch hides that node inside another."""
        if operator.saves_nothing:
            return []
        with plain_dispatch():
            is_hooked = saved_tensor_hooks() is not None
            slots = list(self._saves.read_hidden(operator, args, kwargs, call, is_hooked))
            if (detail := call.visit.detail) and not is_hooked:
                self._details.note_private_copies(operator, args, kwargs, call, detail)
        return slots

    def _note_view(
        self, operator: Operator, operands: list[Tensor], results: list[Tensor], call: Call
    ) -> None:
        if operator.name == "lift_fresh":  # how `torch.from_numpy` announces its result
            if is_foreign(storage_of(results[0])) and (memory := self._ledger.memory(results[0])):
                memory.is_from_numpy = True
                self.note_shared_memory(results[0], memory, call)
        elif call.visit.detail or len(results) > 1:
            self._details.note_views(operator.name, operands[0], results, call)

    def _note_copy(
        self, operator: Operator, source: Tensor, copy: Tensor, call: Call, records: bool
    ) -> None:
        if operator.name == "clone" and called_name(call.visit.site.node) == "clone":
            is_in_backward = self._writes.in_backward is not None
            self._clones.note(call, source, copy, is_in_backward=is_in_backward)
        elif operator.name == "_to_copy" and records:
            self._writes.note_cast(source)

    def _note_detail(
        self,
        operator: Operator,
        operands: list[Tensor],
        results: list[Tensor],
        call: Call,
        detail: Detail,
    ) -> None:
        # `torch.tensor` announces its new tensor with a `lift_fresh`, which seems to read it.
        is_new = operator.name == "lift_fresh" and not is_foreign(storage_of(results[0]))
        self._details.note_operator([] if is_new else operands, results, call, detail)


def describe_internal_error(error: Exception) -> str:
    where = traceback.extract_tb(error.__traceback__)[-1]
    name = where.filename.rpartition("inplace_magic")[2].lstrip("/\\")
    return f"{type(error).__name__}: {error} ({name}:{where.lineno})"


def _announce_writes(
    listener: Listener, operator: Operator, args: Arguments, kwargs: Keywords
) -> None:
    for target in operator.targets(args, kwargs):
        listener.before_rebinding(target)
        if not operator.only_reshapes:
            listener.before_write(target, may_grow=operator.may_resize, is_sure=True)


def _position(frame: FrameType | None) -> tuple[int, ...]:
    return (id(frame), id(frame.f_code), frame.f_lasti) if frame else ()
