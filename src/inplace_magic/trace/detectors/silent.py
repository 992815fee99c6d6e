"""Finds out whether a backward pass really computed with changed values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from inplace_magic.model.wrappers import is_refill
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.torch_api import C, set_data
from inplace_magic.torch_compat.versions import is_held_by_node
from inplace_magic.trace.fingerprint import count_differences
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import Ledger, Slot
from inplace_magic.trace.recorder import Recorder


class SilentWatch:
    """Hooks only those nodes whose slots were written to, and only for one backward pass."""

    def __init__(self, recorder: Recorder, ledger: Ledger, graph: Graph) -> None:
        self._ledger = ledger
        self._recorder = recorder
        self._graph = graph
        self._handles: dict[nodes.Node, list[Any]] = {}
        self._changed: dict[nodes.Node, list[Slot]] = {}
        self._owners: dict[Slot, nodes.Node] = {}
        self._entered: set[nodes.Node] = set()
        self.ran_before_write: set[Slot] = set()
        self.used: dict[Slot, None] = {}  # an ordered set
        for node, record in graph.records.items():
            for slot in record.slots:
                if slot.before is not None:
                    self._hook(node)

    def add(self, slots: Iterable[Slot]) -> None:
        """Watch slots that a hook writes to while the pass is running."""
        if not self._owners:
            records = self._graph.records.items()
            self._owners = {slot: node for node, record in records for slot in record.slots}
        running = C._current_autograd_node()
        for slot in slots:
            if (node := self._owners.get(slot)) is None:
                continue
            self._hook(node)
            # The engine runs newer nodes first, and a custom backward has unpacked its own.
            is_writer = node is running and nodes.is_custom(node)
            if is_writer or (running is not None and node._sequence_nr() > running._sequence_nr()):
                self.ran_before_write.add(slot)

    def changed_and_unused(self) -> frozenset[int]:
        """Return the memories whose changed values a failed pass did not come to."""
        watched = (node for node in self._handles if node not in self._entered)
        slots = (slot for node in watched for slot in self._graph.records[node].slots)
        changed = (slot for slot in slots if _has_changed_silently(slot))
        return frozenset(slot.first_memory.serial for slot in changed)

    def close(self) -> None:
        for handles in self._handles.values():
            for handle in handles:
                handle.remove()
        if self._changed:  # a node raised while we were listening
            self._recorder.reads = None

    def _hook(self, node: nodes.Node) -> None:
        if node not in self._handles:
            peek = self._recorder.peek  # the slots that are watched have been made already
            self._handles[node] = [
                node.register_prehook(lambda _: peek(self._before, node)),
                node.register_hook(lambda new, given: peek(self._after, node, new, given)),
            ]

    def _before(self, node: nodes.Node) -> None:
        self._entered.add(node)
        changed = self._changed[node] = [
            slot
            for slot in self._graph.records[node].slots
            if slot not in self.used and _has_changed_silently(slot)
        ]
        if changed and nodes.is_custom(node):
            self._recorder.reads = set()

    def _after(self, node: nodes.Node, gradients: Any, incoming: Any) -> None:
        changed = self._changed.pop(node, [])
        if not changed:
            return
        if nodes.is_custom(node):
            reads, self._recorder.reads = self._recorder.reads, None
            if reads is not None:
                self.used |= {slot: None for slot in changed if self._was_read(slot, reads)}
                return
        elif all(gradient is None for gradient in gradients):
            return
        if not _gives_same_gradients(node, changed, gradients, incoming):
            self.used |= dict.fromkeys(changed)

    def _was_read(self, slot: Slot, reads: set[int]) -> bool:
        """Tell whether a custom backward read a slot. An array counts: its reads are unseen."""
        handed = slot.loan.handed if slot.loan else None
        memory = slot.memory if handed is None else self._ledger.known_memory(handed)
        return slot.array is not None or (memory is not None and memory.serial in reads)


def _has_changed_silently(slot: Slot) -> bool:
    """The fingerprint of a weight that FSDP was about to refill shows only unset memory."""
    if slot.is_stale or not slot.compare()[0]:
        return False
    return not any(map(is_refill, slot.first_memory.history or ()))


def _swappable_tensor(node: nodes.Node, slot: Slot) -> Tensor | None:
    """Return the very tensor that the node will read for `slot`, if it can be had."""
    if slot.keeper != "node" or not is_held_by_node(slot.name):
        return None
    saved = (value for _, value, _ in nodes.saved_values(node) if isinstance(value, Tensor))
    return next((value for value in saved if value._cdata == slot.identity), None)


def _other_values(node: nodes.Node, slot: Slot) -> AbstractContextManager[None] | None:
    """Give the node the values that it did not get: the old ones, or after a loan the new."""
    loan = slot.loan
    if loan and loan.covers_silent:
        present = slot.values() if loan.is_hooked else None
        return None if present is None else loan.replaced_by(present)
    tensor = loan.original if loan and loan.is_hooked else _swappable_tensor(node, slot)
    if tensor is None or not (slot.before and slot.before.is_copy):
        return None
    return _holding(tensor, slot.before.values)


@contextmanager
def _holding(tensor: Tensor, values: Tensor) -> Iterator[None]:
    present = tensor.detach()
    try:
        set_data(tensor, values)
        yield
    finally:
        set_data(tensor, present)


def _gives_same_gradients(
    node: nodes.Node, slots: list[Slot], gradients: Any, incoming: Any
) -> bool:
    """Run a built-in node once more on the other values: ReLU, say, looks only at their signs."""
    try:
        with ExitStack() as swaps, torch.no_grad():
            for slot in slots:
                if (swap := _other_values(node, slot)) is None:
                    return False
                swaps.enter_context(swap)
            expected = node(*incoming)
    except RuntimeError:
        return False
    expected = expected if isinstance(expected, tuple) else (expected,)
    return not any(map(_differ, expected, gradients))


def _differ(right: Tensor | None, got: Tensor | None) -> bool:
    if right is None or got is None:
        return False
    # The engine has already summed `got` over broadcast dimensions and cast it.
    right, got = right.to_dense(), got.detach().to_dense()
    right = right.real if right.is_complex() and not got.is_complex() else right
    return count_differences(right.sum_to_size(got.shape).to(got.dtype), got) > 0
