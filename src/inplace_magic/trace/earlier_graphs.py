"""Graphs that outlive a cell: those of unchecked cells, and those that a failed run leaves."""

from __future__ import annotations

from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.operators import tensors_in
from inplace_magic.torch_compat.torch_api import base_of, is_computed, values_of
from inplace_magic.torch_compat.versions import READS_SLOTS
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.stack import FramePosition
from inplace_magic.trace.writes import note


def note_unchecked_saves(recorder: Recorder, steps: list[FramePosition]) -> None:
    """Notes the writes to what a live graph saved unobserved, which only a backward would tell."""
    if recorder.trace.backward_passes or recorder.writes.latest is None:
        return
    roots = [base_of(tensor) for tensor in recorder.scopes.tensors(steps) if is_computed(tensor)]
    for node in Graph(roots, (), accumulates=True).unknown:
        recorder.trace.has_unread_saves |= not READS_SLOTS
        for tensor in tensors_in(value for _, value, _ in nodes.saved_values(node)):
            memory = recorder.ledger.known_memory(values_of(tensor))
            for writer in memory.writers_since(recorder.began) if memory else ():
                note(writer, "saved before the check", recorder.began)


def abandon(recorder: Recorder) -> None:
    """A traceback or a variable may keep this run's graph, which says nothing about the next."""
    for memory in list(recorder.ledger.memories.values()):
        for slot in memory.live_slots() if memory.slots else ():
            slot.is_abandoned |= slot.time > recorder.began
