"""Turns new graph nodes into slots in the ledger."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from inplace_magic.model.events import Keeper, Layout, Library, Trace, Visit
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.operators import (
    STATISTICS,
    Arguments,
    Keywords,
    Operator,
    tensors_in,
)
from inplace_magic.torch_compat.torch_api import base_of, grad_fn_of, values_of
from inplace_magic.torch_compat.versions import note_new_node
from inplace_magic.trace.fingerprint import Fingerprint
from inplace_magic.trace.kept import kept_in, tensor_over
from inplace_magic.trace.ledger import RECORD_KEY, Ledger, Memory, NodeRecord, Slot
from inplace_magic.trace.waiting import Waiting, WaitingRecord, version

MAX_DETAIL = 5000  # events of one kind in one visit: `trainer.fit()` is a single visit


class Recomputation(Protocol):
    """Of a call that backward will run again, in place of keeping what it saves."""

    def spread(self, results: Iterable[Tensor]) -> None: ...

    def slots_for(self, names: Iterable[str]) -> list[Slot]:
        """What its node depends on, given the names of the slots left to be recomputed."""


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


class SaveReader:
    def __init__(self, trace: Trace, ledger: Ledger, on_shared: Callable[[Slot], None]) -> None:
        """`on_shared` gets each new slot whose memory can change without any operator."""
        self._trace = trace
        self._ledger = ledger
        self._on_shared = on_shared
        self.labels_nodes = True  # with their results' memory, to find the variable that holds one
        self.waiting = Waiting(ledger, self._make_slots)

    def settle(self, call: Call) -> None:
        for reference in call.results:
            tensor = reference()
            if tensor is None or not tensor.requires_grad:
                continue
            node = tensor.grad_fn
            if node is not None:
                record = self.read(node, call)
                is_whole = record.slots and len(call.results) == 1 and call.hidden is None
                if is_whole and record.slots[-1].name == "result":
                    record.slots[-1].stands_for = tensor._cdata
                if self.labels_nodes:
                    self.label(record, tensor)
                elif not (record.saves or call.writes) and call.operator:
                    is_wanted = call.operator.name == "clone"  # for what it protects
                    call.operator.saves_nothing = not (
                        is_wanted or nodes.slot_names(node.__class__)
                    )

    def label(self, record: NodeRecord, result: Tensor) -> None:
        if memory := self._ledger.memory(result):
            record.memories += (memory.serial,)

    def adopt(self, results: list[Tensor], call: Call, is_new: Any) -> None:
        """Read every new node behind `results`: they were made while the mode was off."""
        waiting: list[nodes.Node] = [
            grad_fn_of(tensor) for tensor in results if tensor.requires_grad
        ]
        while waiting:
            node = waiting.pop()
            if node is not None and is_new(node) and RECORD_KEY not in node.metadata:
                self.read(node, call)
                waiting += [following for following, _ in node.next_functions]
        for tensor in results if self.labels_nodes else ():
            made_by: nodes.Node = base_of(tensor).grad_fn
            if made_by is not None and (record := made_by.metadata.get(RECORD_KEY)):
                self.label(record, tensor)

    def read(self, node: nodes.Node, call: Call) -> NodeRecord:
        metadata = node.metadata
        record: NodeRecord | None = metadata.get(RECORD_KEY)
        if record is not None:
            return record
        note_new_node(node)
        values, kind = nodes.saved_values(node), type(node).__name__
        first = call.visit.saved
        call.visit.saved += len(values)
        if values and self._may_wait(call) and (record := self._wait(call, kind, values, first)):
            metadata[RECORD_KEY] = record
            return record
        slots = call.hidden or []
        # A backward pass frees the node inside `CopySlices`, even if that one saves nothing.
        saves = bool(values) or call.hides_saves or kind == "CopySlices"
        packed: list[str] = []
        is_legible = not (call.hides_saves and not slots)
        for ordinal, (name, value, raw) in enumerate(values, first):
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
                if slot := self._slot(tensor, call, kind, name, keeper, ordinal=place):
                    slots.append(slot)
                    if name in STATISTICS and nodes.is_training(node):
                        slot.values_matter = False
                else:
                    is_legible = False
                    self._trace.has_unread_saves = True
        if detail := call.visit.detail:
            detail.records = True
            detail.hides_saves |= bool(packed) or not is_legible
        if call.recomputation and (packed or call.hides_saves):
            slots += call.recomputation.slots_for(packed or ["*"])
        # A reentrant checkpoint comes with its slots: what its function reads has been followed.
        if call.operator is None and call.hidden is None and nodes.is_custom(node):
            slots += self._kept_on_context(node, call)
        record = metadata[RECORD_KEY] = NodeRecord(call.visit, call.time, slots, saves)
        return record

    def _may_wait(self, call: Call) -> bool:
        """For a plain operator in a late visit, none of whose operands NumPy can reach."""
        if self.labels_nodes or not self.waiting.is_open or call.operator is None:
            return False
        is_plain = not (call.operator.written or call.visit.detail or call.recomputation)
        return is_plain and call.early is None

    def _wait(self, call: Call, kind: str, saved: list[Any], first: int) -> NodeRecord | None:
        names, values, raws = zip(*saved, strict=True)
        for raw in raws:
            if raw.unpack_hook is not None:
                return None
        record = WaitingRecord(call.visit, call.time, (), True)
        record.kind, record.library, record.first_ordinal = kind, call.library, first
        record.names, record.values, record.versions = names, values, tuple(map(version, values))
        record.has_scalar_tensors = call.has_scalar_tensors
        self.waiting.add(record)
        return record

    def _make_slots(self, record: WaitingRecord) -> None:
        call, slots = Call(record.visit, record.time, record.library), []
        saved = zip(record.names, record.values, record.versions, strict=False)
        for ordinal, (name, value, then) in enumerate(saved, record.first_ordinal):
            if record.has_scalar_tensors or value.dim():
                bumps = then - value._version  # by a write that was not seen
                if slot := self._slot(value, call, record.kind, name, "node", bumps, ordinal):
                    slots.append(slot)
                else:
                    self._trace.has_unread_saves = True
        record.slots = slots

    def read_hidden(
        self, operator: Operator, args: Arguments, kwargs: Keywords, call: Call, is_hooked: bool
    ) -> None:
        """Make the slots of a write through a view, before its version is bumped."""
        operands = tensors_in((*args, *kwargs.values()))
        hidden = nodes.hidden_slots(operator, args, kwargs)
        call.hides_saves = bool(hidden)
        call.hidden = []
        for name, index in () if is_hooked else hidden:
            if index is None:
                continue
            # Autograd bumps the version of a result, and only then saves it.
            later = int(name.startswith("result"))
            if slot := self._slot(operands[index], call, operator.name, name, "node", later):
                call.hidden.append(slot)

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
        if (
            call.writes
            and (write := memory.last_write)
            and slot.time < write.time
            and keeper == "node"
        ):
            if slot.version == write.version + 1:
                slot.version = write.version
            slot.threatened = True  # too late for a fingerprint
            if not memory.history or memory.history[-1] is not write:
                memory.log(write)
        if call.early or memory.is_shared_with_numpy:
            slot.before = (call.early or {}).get((memory, slot.layout))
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
        """The tensors and arrays that a custom Function stored on `ctx`, however wrapped."""
        for name, value in kept_in(vars(node)):
            tensor = value if isinstance(value, Tensor) else tensor_over(value)
            is_array = tensor is not value
            memory = None if tensor is None else self._ledger.readable_memory(tensor)
            if (
                tensor is None
                or memory is None
                or (is_array and not nodes.reads_attribute(node, name))
            ):
                continue
            memory.is_shared_with_numpy |= is_array
            slot = self.new_slot(tensor, memory, call, type(node).__name__, name, "ctx")
            if is_array:
                slot.array = tensor
            yield slot
