"""Graphs that outlive a cell: those of unchecked cells, and those that a failed run leaves."""

from __future__ import annotations

from torch import Tensor

from inplace_magic.model.events import Trace
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.operators import tensors_in
from inplace_magic.torch_compat.torch_api import base_of, is_computed, values_of
from inplace_magic.torch_compat.versions import READS_SLOTS
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import Ledger
from inplace_magic.trace.writes import note


def note_unchecked_saves(tensors: list[Tensor], trace: Trace, ledger: Ledger, began: int) -> None:
    """Note the writes since `began` to what the graphs of `tensors` saved unobserved.

    This serves a run without a backward pass, where nothing else would tell of them.
    """
    roots = [base_of(tensor) for tensor in tensors if is_computed(tensor)]
    for node in Graph(roots, (), accumulates=True).unknown:
        trace.has_unread_saves |= not READS_SLOTS
        for tensor in tensors_in(value for _, value, _ in nodes.saved_values(node)):
            if memory := ledger.known_memory(values_of(tensor)):
                for writer in memory.writers_since(began):
                    note(writer, "saved before the check", began)


def abandon(ledger: Ledger, began: int) -> None:
    """Mark the slots of a failed run. A traceback may keep them, which says nothing of the next."""
    for memory in list(ledger.memories.values()):
        if memory.slots:
            for slot in memory.live_slots():
                slot.is_abandoned |= slot.time > began
