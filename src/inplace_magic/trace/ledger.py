"""Which saved tensors are alive in which memory. Outlives a check, so that cells can be joined.

Nothing here keeps a tensor's memory or a graph node alive: a node owns its record through its
`metadata`, the record owns its slots, and the ledger refers to slots and storages weakly.
"""

from __future__ import annotations

import itertools
import weakref
from bisect import bisect
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from inplace_magic.model.timeline import (
    Backward,
    Keeper,
    Layout,
    Library,
    Save,
    Site,
    TensorInfo,
    View,
    Visit,
    Write,
)
from inplace_magic.torch_compat.raw_memory import can_read
from inplace_magic.torch_compat.slot_handles import Handles
from inplace_magic.torch_compat.torch_api import (
    ORDINARY,
    is_leaf,
    is_plain,
    plain_dispatch,
    set_data,
    set_version,
    storage_of,
    values_of,
    version_of,
)
from inplace_magic.trace.fingerprint import Fingerprint
from inplace_magic.trace.loans import Loan

RECORD_KEY = "inplace_magic"
TICK = 3  # a call has three moments: it saves its inputs, writes, and saves its result
CHECKED: tuple[Keeper, ...] = ("node", "checkpoint-input")
_COPY_ALLOWANCE = 1 << 22  # elements copied for the fingerprints of one memory
_NOTHING = torch.empty(0, device="cpu")
_SERIALS = itertools.count(1)
_dtype_name = cache(str)


class Memory:
    """A memory is our record of one storage: the slots that lie in it, and what wrote to it."""

    # Most memories never need these, so they start as class defaults.
    last_write: Write | None = None
    born: Visit | None = None
    made_leaf: tuple[Visit, str | None] | None = None
    exported: Visit | None = None  # to NumPy
    views: deque[View] | None = None
    clones: dict[object, Any] | None = None  # its family under each `.clone()`: see clones.py
    writers: dict[Site, int] | None = None  # with the time of each one's last write
    graph_tensor = 0  # the identity of a computed tensor in it that may have detached aliases
    history: list[Write] | None = None
    is_readable: bool | None = None
    compact_at = 64
    last_use = 0  # by a backward pass
    is_leaf = False
    is_cast = False  # as a leaf, so that `autocast` may have kept the result
    is_shared_with_numpy = False
    is_from_numpy = False
    # These serve only a check that keeps going: see lending/.
    kept: weakref.WeakSet[Slot] | None = None  # the slots of kept graphs that have no loan yet
    journal: weakref.ref[Any] | None = None
    last_reshape = 0

    def __init__(self, storage: weakref.ref[Any]) -> None:
        self.serial = next(_SERIALS)
        self.storage = storage
        self.slots: dict[weakref.ref[Slot], None] = {}  # an ordered set, oldest first
        self.forget = self.slots.pop

    def live_slots(self) -> list[Slot]:
        return [slot for reference in list(self.slots) if (slot := reference())]

    def newest_slot(self) -> Slot | None:
        for reference in reversed(self.slots):
            return reference()
        return None

    def shares_counter(self, tensor: Tensor) -> bool:
        """Tell whether a write to `tensor` bumps the version of a recently saved tensor."""
        recent = (reference() for reference in itertools.islice(newest_first(self.slots), 8))
        return any(is_counter_of(slot.counter, tensor) for slot in recent if slot)

    def fingerprint_slots(self) -> list[Slot]:
        """Remember the values of slots saved since the last write, and return those slots."""
        fresh = []
        for reference in newest_first(self.slots):
            slot = reference()
            if slot is None:
                continue
            if slot.threatened:
                break
            slot.threatened = True
            slot.remember()
            fresh.append(slot)
        return fresh

    def writers_since(self, time: int) -> list[Site]:
        return [site for site, last in (self.writers or {}).items() if last > time]

    def log(self, write: Write) -> None:
        if self.history is None:
            self.history = []
        self.history.append(write)
        if len(self.history) >= self.compact_at:
            self._compact(self.history)

    def _compact(self, history: list[Write]) -> None:
        """Keep, after each live slot, the first write of each line to each region."""
        times = sorted(slot.time for slot in self.live_slots())
        kept: dict[tuple[object, ...], Write] = {}
        for write in history:
            if after := bisect(times, write.time):
                kept.setdefault((after, write.visit.site, write.layout, write.route), write)
        history[:] = kept.values()
        self.compact_at = max(64, 2 * len(history))


def newest_first(references: dict[weakref.ref[Any], None]) -> Any:
    # A collection can remove entries at any time, so iterate over copies of growing length.
    done, size = 0, 8
    while batch := list(itertools.islice(reversed(references), done, done + size)):
        yield from batch
        done, size = done + size, size * 4


@lru_cache(maxsize=4096)
def _layout(offset: int, shape: torch.Size, stride: tuple[int, ...], width: int) -> Layout:
    """Share one tuple among equal layouts: each object that a slot keeps slows the collector."""
    return Layout(offset, tuple(shape), stride, width)


class Slot:
    """A slot is our record of one saved tensor: where it lies, and its version when it was saved.

    It does not hold the tensor. `counter` is an empty one that shares its version counter.
    """

    before: Fingerprint | None = None
    stands_for = 0  # autograd saves an alias of a result; this is the result's own identity
    threatened = False
    is_abandoned = False  # by a run that failed
    values_matter = True
    library: Library | None = None
    array: Tensor | None = None  # over a NumPy array, which the node holds just as long
    moved_to: Layout | None = None  # after `tensor.data = ...`
    # These serve only a check that keeps going.
    handles: weakref.ref[Handles] | None = None
    loan: Loan | None = None
    is_idle = False  # retained, though no pass comes back to it, and too large to copy in case

    def __init__(
        self,
        tensor: Tensor,
        memory: Memory,
        visit: Visit,
        time: int,
        node: str,
        name: str,
        keeper: Keeper,
        ordinal: int,
    ) -> None:
        self.memory = self.first_memory = memory
        self.visit = visit
        self.time = time
        self.node = node
        self.name = name
        self.keeper = keeper
        self.ordinal = ordinal
        self.identity: int = tensor._cdata
        self.dtype = tensor.dtype
        self.version: int = tensor._version
        self.layout: Layout
        self.counter: Tensor
        twin = memory.newest_slot() if memory.slots else None
        # A node keeps the tensor that it saved, so an equal address means the same tensor.
        is_twin = (
            twin
            and self.identity in (twin.identity, twin.stands_for)
            and twin.version == self.version
        )
        if twin and is_twin and twin.keeper == "node" and not twin.threatened:
            self.layout, self.counter = twin.layout, twin.counter
        else:
            self.layout = layout_of(tensor)
            self.counter = counter_of(tensor)
        # A callback written in C: one in Python could swallow a KeyboardInterrupt.
        memory.slots[weakref.ref(self, memory.forget)] = None

    @property
    def is_stale(self) -> bool:
        return self.keeper in CHECKED and self.counter._version != self.version

    def values(self) -> Tensor | None:
        """Return the values that backward would read now."""
        storage = self.memory.storage()
        layout = self.moved_to or self.layout
        if storage is None or layout.end * layout.width > storage.nbytes():
            return None  # `set_` would grow a storage that was freed by resizing
        if not can_read(storage):
            return None
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, layout.offset, layout.shape, layout.stride)

    def remember(self) -> None:
        if self.before is None and self.values_matter and (values := self.values()) is not None:
            may_copy = values.numel() * len(self.memory.slots) <= _COPY_ALLOWANCE
            self.before = Fingerprint(values, may_copy=may_copy, with_sums=True)

    def compare(self) -> tuple[bool | None, int | None]:
        """Tell whether the values differ from the fingerprint, and how many do, where known."""
        values = self.values() if self.before else None
        if self.before is None or values is None:
            return None, None
        memories = {self.first_memory, self.memory}
        recent = [write for memory in memories for write in (memory.history or [])[-2:]]
        writes_since = sum(write.time > self.time for write in recent)
        return self.before.compare(values, may_be_undone=writes_since > 1)

    def move(self, memory: Memory, tensor: Tensor) -> None:
        self.memory.slots.pop(weakref.ref(self), None)
        self.memory, self.moved_to, self.dtype = memory, layout_of(tensor), tensor.dtype
        memory.slots[weakref.ref(self, memory.forget)] = None

    def release(self) -> None:
        self.memory.slots.pop(weakref.ref(self), None)
        self.before = None

    def event(self) -> Save:
        return Save(
            self.visit,
            self.time,
            self.ordinal,
            self.node,
            self.name,
            self.keeper,
            self.first_memory.serial,
            self.layout,
            self.identity,
            self.version,
            self.library,
        )


@dataclass(slots=True, weakref_slot=True, eq=False)
class Kept:
    """A node still has these slots, though the backward pass at `site` was meant to free them."""

    site: Site
    slots: Sequence[Slot]


class NodeRecord:
    """A node's record owns its slots. It lives in the node's `metadata`, and dies with it."""

    __slots__ = (
        "freed",
        "handles",
        "kept",
        "memories",
        "saves",
        "slots",
        "time",
        "used_by",
        "visit",
    )

    def __init__(self, visit: Visit, time: int, slots: Sequence[Slot], saves: bool) -> None:
        self.time = time
        self.visit = visit
        self.slots = slots
        self.saves = saves  # true also for what could not be read into a slot
        self.memories: tuple[int, ...] = ()
        self.used_by: Backward | None = None
        self.freed = False
        self.kept: Kept | None = None
        self.handles: weakref.ref[Handles] | None = None


class Ledger:
    """A ledger holds a `Memory` for each live storage that a check has met, and keeps the time.

    Through a tensor's memory, a write finds the slots that it endangers. An entry goes when its
    storage dies. Time counts calls, and puts saves, writes and backward passes in order. All the
    checks of a process share one ledger, except trials and light checks.
    """

    def __init__(self) -> None:
        self.memories: dict[int, Memory] = {}
        self._forget = self.memories.pop
        self.time = 0
        self.last_backward_time = 0

    def tick(self) -> int:
        self.time += TICK
        return self.time

    def memory(self, tensor: Tensor) -> Memory | None:
        storage = storage_of(tensor)
        return None if storage is None else self.memory_in(storage)

    def memory_in(self, storage: Any) -> Memory:
        key = id(storage)
        memory = self.memories.get(key)
        if memory is None:
            forget = MethodType(self._forget, key)  # as `partial`, in one object and not three
            memory = self.memories[key] = Memory(weakref.ref(storage, forget))
        return memory

    def known_memory(self, tensor: Tensor) -> Memory | None:
        return self.memories.get(id(storage_of(tensor)))

    def readable_memory(self, tensor: Tensor) -> Memory | None:
        """Return the tensor's memory, if a slot can be made for the tensor."""
        storage = storage_of(tensor)
        if storage is None:
            return None
        memory = self.memory_in(storage)
        if type(tensor) not in ORDINARY:
            return memory if is_plain(tensor) and not tensor.is_inference() else None
        if memory.is_readable is None:
            is_odd = tensor.is_quantized or tensor.is_meta
            memory.is_readable = not (is_odd or tensor.is_inference())
        return memory if memory.is_readable and not tensor.is_nested else None

    def locate(self, tensor: Tensor) -> tuple[Memory, Tensor] | None:
        """Return the memory of the tensor's values, and the dense tensor that holds them."""
        if tensor.is_nested or (type(tensor) not in ORDINARY and nn.parameter.is_lazy(tensor)):
            return None
        storage = storage_of(tensor)
        if storage is None:
            tensor = values_of(tensor)
            storage = storage_of(tensor)
        return None if storage is None else (self.memory_in(storage), tensor)

    def lender(self, tensor: Tensor) -> tuple[Memory, int] | None:
        """Find the memory in use that a DLPack alias lies in, and how many bytes into it."""
        address = storage_of(tensor).data_ptr()
        for memory in list(self.memories.values()):
            if (storage := _lendable_storage(memory)) is not None:
                shift = address - storage.data_ptr()
                if storage.device == tensor.device and 0 <= shift < storage.nbytes():
                    return memory, shift
        return None

    def info(self, tensor: Tensor) -> TensorInfo | None:
        located = self.locate(tensor)
        if located is None:
            return None
        memory, values = located
        base, requires_grad = tensor._base, tensor.requires_grad
        owner = tensor if base is None else base
        return TensorInfo(
            memory.serial,
            layout_of(values),
            tensor._cdata,
            requires_grad,
            type(owner) is not Tensor and isinstance(owner, nn.Parameter),
            _dtype_name(tensor.dtype),
            requires_grad and is_leaf(tensor),
            owner._cdata,
            version_of(tensor),
        )

    def infos(self, tensors: Any) -> list[TensorInfo]:
        return [info for tensor in tensors if (info := self.info(tensor))]


def _lendable_storage(memory: Memory) -> Any:
    """Return the storage of a memory that is in use and that PyTorch owns, or else None."""
    is_used = memory.slots or memory.clones or memory.graph_tensor
    if not is_used or memory.is_shared_with_numpy:
        return None
    storage = memory.storage()
    return storage if storage is not None and storage.resizable() and can_read(storage) else None


def counter_of(tensor: Tensor) -> Tensor:
    """Return a tensor that shares the version counter of `tensor`, but none of its storage."""
    with plain_dispatch():
        counter = tensor.detach()
        set_data(counter, _NOTHING)
    return counter


def is_counter_of(counter: Tensor, tensor: Tensor) -> bool:
    """Tell whether the two share a version counter, by moving it for a moment."""
    version = counter._version
    if tensor.is_inference() or tensor._version != version:
        return False
    try:
        set_version(counter, version + 1)
        return tensor._version != version
    finally:
        set_version(counter, version)


def layout_of(tensor: Tensor) -> Layout:
    make = _layout if type(tensor) in ORDINARY else _layout.__wrapped__  # sizes may be symbols
    return make(int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.itemsize)


SHARED_LEDGER = Ledger()
