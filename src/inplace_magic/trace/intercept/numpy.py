"""Catches NumPy writes to saved tensors. They dispatch nothing, so this looks between lines."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from inplace_magic.model.timeline import Layout, Write
from inplace_magic.torch_compat.operators import Arguments, Keywords, Operator
from inplace_magic.torch_compat.patching import Patch, wrapped_on_instances
from inplace_magic.torch_compat.raw_memory import can_read
from inplace_magic.torch_compat.torch_api import (
    base_of,
    plain_dispatch,
    storage_of,
    unobserved,
    version_of,
)
from inplace_magic.trace.fingerprint import Fingerprint
from inplace_magic.trace.ledger import Memory, Slot, counter_of, layout_of
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import noting
from inplace_magic.trace.saves import Call
from inplace_magic.trace.stack import FramePosition
from inplace_magic.trace.writes import note_hit

# Work is counted, and not timed, so that a busy machine gives the same report. Looking at a line,
# at a tensor or at so many of its bytes is one unit each, and takes some 30 µs.
BYTES_PER_UNIT = 1 << 17
FREE_UNITS = 30_000
UNITS_PER_OPERATION = 0.1
MAX_WATCHED_WEIGHT_BYTES = 1 << 20
MAX_LISTED_BYTES = 1 << 18
LOOKS_FOR_THE_TABLE = 200


def patches() -> Iterator[Patch]:
    exporting = noting(NumpyWatch.note_export, _announce_export, on=NumpyWatch)
    for name in ("numpy", "__dlpack__"):
        yield wrapped_on_instances(Tensor, name, exporting)


def _announce_export(listener: Listener, tensor: Tensor, *_: Any) -> None:
    listener.before_write(tensor)  # there will be no later chance


class NumpyWatch(Listener):
    """Compares watched slots after each of the user's lines, within an allowance of work.

    A change is still found without it, by the backward pass; only its line is then unknown.
    """

    def __init__(self, recorder: Recorder, parts: Parts) -> None:
        self._recorder = recorder
        self._trace = parts.trace
        self._ledger = parts.ledger
        self._stack = parts.stack
        self._writes = parts.writes
        self._slots: weakref.WeakSet[Slot] = weakref.WeakSet()
        self._exported: weakref.WeakSet[Memory] = weakref.WeakSet()  # their slots are known
        # Unsaved memory is watched for a while too, so that the table can list its writes.
        self._shared: weakref.WeakKeyDictionary[Memory, _Contents] = weakref.WeakKeyDictionary()
        # A lookup in a large table does not save the table, so it need not be read each time.
        self._unsaved_uses: set[object] = set()
        self._uses: weakref.WeakKeyDictionary[Fingerprint, object] = weakref.WeakKeyDictionary()
        self._skipped: weakref.WeakKeyDictionary[Memory, object] = weakref.WeakKeyDictionary()
        self._looks_left = LOOKS_FOR_THE_TABLE
        self._spent = 0
        self._running_line: tuple[int, int] | None = None  # frame id and instruction
        self._is_on = False

        def on_event(frame: FrameType, event: str, argument: object) -> Any:
            try:
                if not self._is_on or self._stack.document(frame.f_code) is None:
                    return None
                flags["is_idle"] = False
                recorder.observe(self._look, frame, event)
                if not (self._slots or self._shared) or self._is_over_allowance():
                    self.pause()
            except Exception as error:
                recorder.fail(error)
            finally:
                flags["is_idle"] = True
            return on_event if self._is_on else None

        flags = vars(on_event)  # read by `local_variables`
        flags["is_idle"] = True
        self._on_event = on_event

    def note_export(self, frame: FrameType, tensor: Tensor, *_: Any) -> None:
        memory = self._ledger.readable_memory(tensor) if tensor.is_cpu else None
        if memory is None:
            return
        call, positions = self._recorder.call_at(frame)
        self._recorder.note_shared_memory(tensor, memory, call)
        if memory not in self._exported:
            self._exported.add(memory)
            for slot in memory.live_slots():
                self.note_shared_slot(slot)
        if memory.slots:
            self._start(positions)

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
        """NumPy may write to an operand before the next operator lets us read this node."""
        if operator.saves_nothing and not call.visit.detail:
            return
        for index, tensor in enumerate(operands):
            storage = storage_of(tensor)
            known = self._ledger.memories.get(id(storage))  # DLPack leaves a storage resizable
            is_shared = known and known.is_shared_with_numpy
            if storage is None or (storage.resizable() and not is_shared):
                continue
            if memory := self._memory_in_numpys_reach(tensor):
                use = (operator, index, *(operand.requires_grad for operand in operands))
                may_skip = storage.nbytes() > MAX_WATCHED_WEIGHT_BYTES and not hooks
                self._fingerprint(tensor, memory, call, frame, use if may_skip else None)

    def _memory_in_numpys_reach(self, tensor: Tensor) -> Memory | None:
        memory = self._ledger.readable_memory(tensor) if tensor.is_cpu else None
        if memory is None:
            return None
        # Loaded weights and worker batches cannot be resized either, yet are not NumPy's.
        storage = storage_of(tensor)
        is_weight = isinstance(base_of(tensor), nn.Parameter)
        is_large_weight = is_weight and storage.nbytes() > MAX_WATCHED_WEIGHT_BYTES
        is_numpys = memory.is_shared_with_numpy or not (is_large_weight or storage.is_shared())
        return memory if is_numpys and can_read(storage) else None

    def _fingerprint(
        self, tensor: Tensor, memory: Memory, call: Call, frame: FrameType | None, use: object
    ) -> None:
        """Remember an operand's values, unless its `use` is one that has saved nothing so far."""
        memory.is_shared_with_numpy = True
        call.early = call.early or {}
        if use in self._unsaved_uses:
            self._skipped[memory] = use
            return
        with plain_dispatch():
            fingerprint = call.early[memory, layout_of(tensor)] = Fingerprint(tensor)
        if use is not None:
            self._unsaved_uses.add(use)  # until a slot takes its fingerprint
            self._uses[fingerprint] = use
        self._start(self._recorder.positions_at(frame))

    def note_shared_slot(self, slot: Slot) -> None:
        if slot.before is None:  # a result that was dropped unread looked as if it saved nothing
            self._unsaved_uses.discard(self._skipped.get(slot.memory))
        slot.remember()
        if slot.before:
            self._slots.add(slot)
            self._unsaved_uses.discard(self._uses.get(slot.before))

    def note_shared_memory(self, tensor: Tensor, memory: Memory, call: Call) -> None:
        is_wanted = call.visit.detail and self._looks_left > 0 and not tensor.is_inference()
        if is_wanted and memory not in self._shared and (content := _bytes_of(memory)) is not None:
            with plain_dispatch():
                counter = counter_of(tensor)
                self._shared[memory] = _Contents(content.clone(), call.time, counter)
            self._start(self._recorder.positions_at(sys._getframe()))

    def _start(self, positions: list[FramePosition]) -> None:
        if self._is_on or not positions or sys.gettrace() is not None or self._is_over_allowance():
            return  # a debugger or coverage tool keeps its trace function
        self._drop_changed()  # while we were not looking: the line is unknown
        self._changed_memories()
        self._is_on = True
        self._running_line = (id(positions[-1][0]), positions[-1][1])
        for frame, _ in positions:
            frame.f_trace = self._on_event
        sys.settrace(self._on_event)

    def pause(self) -> None:
        self._is_on = False
        if sys.gettrace() is self._on_event:
            sys.settrace(None)
            frame: FrameType | None = sys._getframe()
            while frame is not None:
                if frame.f_trace is self._on_event:
                    frame.f_trace = None
                frame = frame.f_back

    def resume(self, positions: list[FramePosition]) -> None:
        if self._shared or any(slot.before for slot in self._slots):
            self._start(positions)

    def _is_over_allowance(self) -> bool:
        return self._spent > FREE_UNITS + UNITS_PER_OPERATION * self._trace.operations

    def _look(self, frame: FrameType, event: str) -> None:
        self._spent += 1
        changed, memories = self._drop_changed(), self._changed_memories()
        if changed or memories:
            self._blame(changed, memories, frame, event)
        positions = [(frame, frame.f_lasti)]
        if event == "return":
            positions = self._stack.user_positions(frame.f_back)
        self._running_line = (id(positions[-1][0]), positions[-1][1]) if positions else None

    def _drop_changed(self) -> list[Slot]:
        changed = []
        with unobserved():
            for slot in list(self._slots):
                write = slot.memory.last_write
                values = slot.values()
                self._spent += 1 + (0 if values is None else values.nbytes) // BYTES_PER_UNIT
                if slot.before is None or values is None or (write and write.time > slot.time):
                    self._slots.discard(slot)
                elif not slot.before.matches(values):
                    self._slots.discard(slot)
                    changed.append(slot)
        return changed

    def _changed_memories(self) -> dict[Memory, int]:
        """Return the unsaved memories that NumPy has changed, each with its tensor's version."""
        self._looks_left -= len(self._shared)
        changed = {}
        with unobserved():
            for memory, known in list(self._shared.items()):
                content = _bytes_of(memory)
                if content is None or self._looks_left < 0:
                    del self._shared[memory]
                elif not content.equal(known.content):
                    is_explained = memory.last_write and memory.last_write.time > known.time
                    if not is_explained and version_of(known.counter) == known.version:
                        changed[memory] = known.version
                    self._shared[memory] = _Contents(
                        content.clone(), self._ledger.time + 2, known.counter
                    )
        return changed

    def _blame(
        self, changed: list[Slot], memories: dict[Memory, int], frame: FrameType, event: str
    ) -> None:
        if self._running_line is None:
            return
        frame_id, instruction = self._running_line
        positions = self._stack.user_positions(frame.f_back if event == "call" else frame)
        if not positions or id(positions[-1][0]) != frame_id:
            return
        positions[-1] = (positions[-1][0], instruction)
        now = self._ledger.tick()
        visit = self._stack.visit(positions, now)
        visit.site.is_counted = False
        writes = self._writes
        for slot in changed:
            memory, version = slot.memory, slot.counter._version
            write = Write(visit, now, "numpy", memory.serial, slot.layout, 0, version, "numpy")
            write.outcome = "saved"
            note_hit(write, slot)
            memory.log(write)
            writes.enter(memory, write)
            memories.pop(memory, None)
        for memory, version in memories.items():
            write = Write(
                visit, now, "numpy", memory.serial, Layout(0, (), ()), 0, version, "numpy"
            )
            if elsewhere := memory.newest_slot():
                write.outcome = "saved"
                note_hit(write, elsewhere)
            if memory.graph_tensor:
                writes.note_unrecorded(memory, write)
            writes.enter(memory, write)


class _Contents:
    def __init__(self, content: Tensor, time: int, counter: Tensor) -> None:
        self.content = content
        self.time = time
        self.counter = counter
        self.version = version_of(counter)


def _bytes_of(memory: Memory) -> Tensor | None:
    storage = memory.storage()
    if storage is None or storage.nbytes() > MAX_LISTED_BYTES or not can_read(storage):
        return None
    with plain_dispatch():
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
