"""Turns new graph nodes into slots in the ledger."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from inplace_magic.model.events import Trace
from inplace_magic.model.timeline import Keeper, Layout, Library, Visit
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.operators import (
    STATISTICS,
    Arguments,
    Keywords,
    Operator,
    tensors_in,
)
from inplace_magic.torch_compat.slot_handles import Handles
from inplace_magic.torch_compat.torch_api import base_of, grad_fn_of, values_of
from inplace_magic.torch_compat.versions import note_new_node
from inplace_magic.trace.fingerprint import Fingerprint
from inplace_magic.trace.graph import note_record_on
from inplace_magic.trace.kept import kept_in, tensor_over
from inplace_magic.trace.ledger import RECORD_KEY, Ledger, Memory, NodeRecord, Slot
from inplace_magic.trace.waiting import Waiting, WaitingRecord, versions_of

MAX_DETAIL = 5000  # events of one kind in one visit: `trainer.fit()` is a single visit


class Recomputation(Protocol):
    """Stands for a call that backward will run again, in place of keeping what it saves."""

    def spread(self, results: Iterable[Tensor]) -> None: ...

    def slots_for(self, names: Iterable[str]) -> list[Slot]:
        """Return what its node depends on, given the names of the slots to be recomputed."""


@dataclass(slots=True)
class Call:
    """One operator call. Autograd attaches its node only after the handler has returned."""

    visit: Visit
    time: int
    library: Library | None = None
    results: Sequence[weakref.ref[Tensor]] = ()
    position: tuple[int, ...] | None = None  # the calling frame and its instruction
    operator: Operator | None = None
    writes: bool = False
    has_scalar_tensors: bool = True  # else a saved scalar is a Python number that autograd wrapped
    recomputation: Recomputation | None = None
    hidden: list[Slot] | None = None
    hides_saves: bool = False
    early: dict[tuple[Memory, Layout], Fingerprint] | None = None  # if NumPy can reach an operand


Saved = list[tuple[str, Any, Any]]  # as `nodes.saved_values` gives it


class SaveReader:
    """Reads what each new node saved, and gives the node a record with a slot for each tensor."""

    def __init__(self, trace: Trace, ledger: Ledger, on_shared: Callable[[Slot], None]) -> None:
        """`on_shared` gets each new slot whose memory can change without any operator."""
        self._trace = trace
        self._ledger = ledger
        self._on_shared = on_shared
        self.labels_nodes = True  # with their results' memory, to find the variable that holds one
        self.waiting = Waiting(ledger, self._make_slots)
        # A check that keeps going sets this, to hear of slots that their own operator wrote to.
        self.lend: Callable[[Slot], None] | None = None

    def read_results(self, call: Call) -> None:
        """Read the nodes that autograd has attached to the results of a finished call."""
        for reference in call.results:
            tensor = reference()
            if tensor is None or not tensor.requires_grad or (node := tensor.grad_fn) is None:
                continue
            record = self.read(node, call)
            if record.slots:
                _link_saved_result(record.slots[-1], call, tensor)
            if self.labels_nodes:
                self.label(record, tensor)
            elif not record.saves:
                _learn_if_it_saves_nothing(call, node)

    def label(self, record: NodeRecord, result: Tensor) -> None:
        if memory := self._ledger.memory(result):
            record.memories += (memory.serial,)

    def adopt(
        self, results: list[Tensor], call: Call, is_new: Callable[[nodes.Node], bool]
    ) -> None:
        """Read every new node behind `results`: they were made while the mode was off."""
        unread = [grad_fn_of(tensor) for tensor in results if tensor.requires_grad]
        while unread:
            node = unread.pop()
            if node is not None and is_new(node) and RECORD_KEY not in node.metadata:
                self.read(node, call)
                unread += [following for following, _ in node.next_functions]
        if self.labels_nodes:
            self._label_makers(results)

    def _label_makers(self, results: list[Tensor]) -> None:
        for tensor in results:
            maker: nodes.Node = base_of(tensor).grad_fn
            if maker is not None and (record := maker.metadata.get(RECORD_KEY)):
                self.label(record, tensor)

    def read(self, node: nodes.Node, call: Call) -> NodeRecord:
        """Return the node's record, which is made now if the node has none."""
        metadata = node.metadata
        record: NodeRecord | None = metadata.get(RECORD_KEY)
        if record is not None:
            return record
        note_new_node(node)
        saved = nodes.saved_values(node)
        first = call.visit.saved
        call.visit.saved += len(saved)
        if saved and self.waiting.is_open and not (self.labels_nodes or call.visit.detail):
            record = self._waiting_record(node, call, saved, first)
        if record is None:
            record = self._full_record(node, call, saved, first)
        metadata[RECORD_KEY] = record
        if not saved:
            note_record_on(node)
        if saved and self.lend:
            record.handles = weakref.ref(Handles(node, saved, first))
            _share_handles(record)
        return record

    def _waiting_record(
        self, node: nodes.Node, call: Call, saved: Saved, first: int
    ) -> NodeRecord | None:
        """Let the saves wait, unless a write, a checkpoint, NumPy or a hook has a part in them."""
        operator = call.operator
        if operator is None or operator.written or call.recomputation or call.early is not None:
            return None
        names, values, raws = zip(*saved, strict=True)
        for raw in raws:
            if raw.unpack_hook is not None:
                return None
        record = WaitingRecord(call.visit, call.time, (), True)
        record.node_class, record.library = type(node), call.library
        record.names, record.values, record.versions = names, values, versions_of(values)
        record.first_ordinal, record.has_scalar_tensors = first, call.has_scalar_tensors
        self.waiting.add(record)
        return record

    def _full_record(self, node: nodes.Node, call: Call, saved: Saved, first: int) -> NodeRecord:
        slots = call.hidden or []
        is_legible = bool(slots) or not call.hides_saves
        packed: list[str] = []
        if saved:
            is_legible &= self._read_saved(node, call, enumerate(saved, first), slots, packed)
        if detail := call.visit.detail:
            detail.records = True
            detail.hides_saves |= bool(packed) or not is_legible
        if call.recomputation or call.operator is None:
            slots += self._unchecked_slots(node, call, packed)
        saves = bool(saved) or _hides_a_node(node, call)
        # An empty list for each node would bring on the garbage collector sooner.
        return NodeRecord(call.visit, call.time, slots or (), saves)

    def _read_saved(
        self,
        node: nodes.Node,
        call: Call,
        numbered: Iterable[tuple[int, tuple[str, Any, Any]]],
        slots: list[Slot],
        packed: list[str],
    ) -> bool:
        """Add to `slots`, and to the names that hooks have `packed`. Tell whether all were read."""
        is_legible = True
        for ordinal, (name, value, raw) in numbered:
            keeper: Keeper = "node"
            if raw.unpack_hook is not None:
                packed.append(name)
                keeper, tensors = "hooks", tensors_in((value,))
            elif call.has_scalar_tensors or value.dim():
                tensors = [value]
            else:
                continue
            for tensor in tensors:
                place = ordinal if tensor is tensors[0] else None
                if slot := self._slot(tensor, call, type(node).__name__, name, keeper, 0, place):
                    slots.append(slot)
                    if name in STATISTICS and nodes.is_training(node):
                        slot.values_matter = False
                else:
                    is_legible = False
                    self._trace.has_unread_saves = True
        return is_legible

    def _unchecked_slots(self, node: nodes.Node, call: Call, packed: list[str]) -> list[Slot]:
        """Return what the node needs besides its saved tensors, through a checkpoint or `ctx`."""
        slots = []
        if call.recomputation and (packed or call.hides_saves):
            slots += call.recomputation.slots_for(packed or ["*"])
        # A reentrant checkpoint comes with its slots: what its function reads has been followed.
        if call.operator is None and call.hidden is None and nodes.is_custom(node):
            slots += self._kept_on_context(node, call)
        return slots

    def _make_slots(self, record: WaitingRecord) -> None:
        call, slots = Call(record.visit, record.time, record.library), []
        node = record.node_class.__name__
        saved = zip(record.names, record.values, record.versions, strict=False)
        for ordinal, (name, value, then) in enumerate(saved, record.first_ordinal):
            if record.has_scalar_tensors or value.dim():
                bumps = then - value._version  # by a write that was not seen
                if slot := self._slot(value, call, node, name, "node", bumps, ordinal):
                    slots.append(slot)
                else:
                    self._trace.has_unread_saves = True
        record.slots = slots
        _share_handles(record)

    def read_hidden(
        self, operator: Operator, args: Arguments, kwargs: Keywords, call: Call, is_hooked: bool
    ) -> Iterator[Slot]:
        """Make the slots of a write through a view, before its version is bumped."""
        operands = tensors_in((*args, *kwargs.values()))
        hidden = nodes.hidden_slots(operator, args, kwargs)
        call.hides_saves = bool(hidden)
        if is_hooked:
            return
        for name, index in hidden:
            if index is None:
                continue
            # Autograd bumps the version of a result, and only then saves it.
            later = int(name.startswith("result"))
            if slot := self._slot(operands[index], call, operator.name, name, "node", later):
                yield slot

    def new_slot(
        self,
        tensor: Tensor,
        memory: Memory,
        call: Call,
        node: str,
        name: str,
        keeper: Keeper,
        bumps: int = 0,
        ordinal: int | None = None,
    ) -> Slot:
        if self.waiting.records:  # a memory's slots stay in the order of their saves
            self.waiting.catch_up()
        if ordinal is None:
            ordinal = call.visit.saved
            call.visit.saved += 1
        # An operator's inputs are saved just before its own write, and its result just after.
        time = call.time + 2 if name.startswith("result") else call.time
        slot = Slot(tensor, memory, call.visit, time, node, name, keeper, ordinal)
        slot.version += bumps
        if call.writes and keeper == "node":
            _note_own_write(slot, self.lend)
        if call.early:
            slot.before = call.early.get((memory, slot.layout))
        if memory.is_shared_with_numpy:
            self._on_shared(slot)
        slot.library = call.library
        detail = call.visit.detail
        if detail and len(detail.saves) < MAX_DETAIL:
            detail.saves.append(slot.event())
        return slot

    def _slot(
        self,
        tensor: Tensor,
        call: Call,
        node: str,
        name: str,
        keeper: Keeper,
        bumps: int = 0,
        ordinal: int | None = None,
    ) -> Slot | None:
        memory = self._ledger.readable_memory(tensor)
        if memory is None:
            tensor = values_of(tensor)
            memory = self._ledger.readable_memory(tensor)
        if memory is None:
            return None
        return self.new_slot(tensor, memory, call, node, name, keeper, bumps, ordinal)

    def _kept_on_context(self, node: nodes.Node, call: Call) -> Iterator[Slot]:
        """Make a slot for each tensor and array that a custom Function stored on `ctx`."""
        for name, value in kept_in(vars(node)):
            tensor = value if isinstance(value, Tensor) else tensor_over(value)
            if tensor is None or (memory := self._ledger.readable_memory(tensor)) is None:
                continue
            is_array = tensor is not value
            if is_array and not nodes.reads_attribute(node, name):
                continue
            memory.is_shared_with_numpy |= is_array
            slot = self.new_slot(tensor, memory, call, type(node).__name__, name, "ctx")
            if is_array:
                slot.array = tensor
            yield slot


def _share_handles(record: NodeRecord) -> None:
    for slot in record.slots if record.handles else ():
        if slot.keeper == "node":  # others may belong to several nodes
            slot.handles = record.handles


def _hides_a_node(node: nodes.Node, call: Call) -> bool:
    """A backward pass frees the node inside `CopySlices`, even if that one saves nothing."""
    return call.hides_saves or type(node).__name__ == "CopySlices"


def _link_saved_result(slot: Slot, call: Call, result: Tensor) -> None:
    """Autograd saves an alias of a result, so the slot is told which tensor it stands for."""
    if slot.name == "result" and len(call.results) == 1 and call.hidden is None:
        slot.stands_for = result._cdata


def _learn_if_it_saves_nothing(call: Call, node: nodes.Node) -> None:
    """Let later calls of the operator go unfollowed, if its type of node has no slots at all."""
    if call.operator and not call.writes:
        call.operator.saves_nothing = not nodes.slot_names(node.__class__)


def _note_own_write(slot: Slot, lend: Callable[[Slot], None] | None) -> None:
    """Correct a slot that was read only after the operator which saved it had written to it."""
    memory, write = slot.memory, slot.memory.last_write
    if write is None or write.time <= slot.time:
        return
    if slot.version == write.version + 1:
        slot.version = write.version
    slot.threatened = True  # too late for a fingerprint
    if not memory.history or memory.history[-1] is not write:
        memory.log(write)
    if lend:
        lend(slot)
