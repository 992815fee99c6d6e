"""Copies the state around a fault out of the ledger and the graph, as plain events."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from inplace_magic.model.events import BackwardFailure, GraphJoin, Layout, Save, Stale
from inplace_magic.torch_compat import nodes
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import RECORD_KEY, Ledger, Memory, NodeRecord, Slot, layout_of
from inplace_magic.trace.recorder import Recorder

FREED_KEY = "inplace_magic.freed_by"  # in the metadata of a node that has no record


def add_slot(failure: BackwardFailure, slot: Slot, silent_count: int | None = None) -> None:
    silent = not slot.is_stale
    changed, count = (True, silent_count) if silent else slot.compare()
    save = slot.event()
    version = slot.counter._version
    failure.stale.append(
        Stale(
            save, save.node, save.memory, save.layout, save.version, version, silent, changed, count
        )
    )
    _add_memory(failure, slot.first_memory)


def add_stale_nodes(
    failure: BackwardFailure, graph: Graph, recorder: Recorder, passed: set[Slot]
) -> list[nodes.Node]:
    """Every stale slot that the failed pass would have met, and the nodes that hold them."""
    holders = []
    seen: set[Slot] = set()
    for node in graph.running:
        record = graph.records.get(node)
        if record and (record.freed or has_run(node, record)):
            continue
        stale = [slot for slot in record.slots if slot.is_stale] if record else []
        if stale and passed.issuperset(stale):
            continue
        for slot in stale:
            if slot not in seen:
                seen.add(slot)
                add_slot(failure, slot)
        if stale or _add_unobserved_slots(failure, node, recorder):
            holders.append(node)
    return holders


def has_run(node: nodes.Node, record: NodeRecord) -> bool:
    """Known only for a node that has dropped what it saved."""
    return record.saves and type(node).__name__ != "CopySlices" and not nodes.saved_values(node)


def _add_unobserved_slots(failure: BackwardFailure, node: nodes.Node, recorder: Recorder) -> bool:
    """Ask PyTorch itself about slots that we have no record of."""
    found = False
    record = node.metadata.get(RECORD_KEY)
    for name, value, then, now in nodes.stale_values(node):
        memory = None if value.is_nested else recorder.ledger.memory(value)
        slots = record.slots if record else ()
        save = next((slot.event() for slot in slots if slot.name == name), None)
        serial = memory.serial if memory else 0
        layout = layout_of(value) if memory else Layout(0, (), ())
        kind = type(node).__name__
        visit = recorder.maker_of(node)
        if visit and not save:
            save = Save(visit, visit.time, 0, kind, name, "node", serial, layout, 0, then, None)
        failure.stale.append(Stale(save, kind, serial, layout, then, now))
        if memory:
            _add_memory(failure, memory)
        found = True
    return found


def add_freed_nodes(
    failure: BackwardFailure, graph: Graph, already_freed: Iterable[nodes.Node]
) -> None:
    # The engine runs the newest node first.
    for node in sorted(already_freed, key=lambda node: -node._sequence_nr()):
        record = graph.records[node]
        if record.used_by:
            failure.freed.append((record.visit, record.used_by))
    earlier = (node.metadata.get(FREED_KEY) for node in graph.unknown)
    failure.freed_unseen_by = next(filter(None, earlier), None)


def add_shape(
    failure: BackwardFailure, graph: Graph, faulty: list[nodes.Node], ledger: Ledger
) -> None:
    """Where this graph joins earlier ones, and which leaves lie behind the fault."""
    used = {node: record.used_by for node, record in graph.records.items() if record.used_by}
    latest = max(used.values(), key=lambda backward: backward.time, default=None)
    # A carried state may be older than the last backward without having been part of it.
    leading_there = graph.above(used)
    seen = set()
    waiting = list(graph.roots)
    while waiting:
        node = waiting.pop()
        if node in seen or node not in graph.running:
            continue
        seen.add(node)
        record = graph.records.get(node)
        if record and latest and record.time < latest.time and node in leading_there:
            failure.joins.append(GraphJoin(record.visit, record.memories, record.used_by or latest))
        else:
            waiting += graph.edges[node]
    failure.leaves_below_fault = serials(graph.leaves_below(faulty), ledger)


def serials(tensors: Iterable[Tensor], ledger: Ledger) -> frozenset[int]:
    return frozenset(memory.serial for tensor in tensors if (memory := ledger.memory(tensor)))


def _add_memory(failure: BackwardFailure, memory: Memory) -> None:
    if memory.serial not in failure.writes:
        last = [memory.last_write] if memory.last_write else []
        failure.writes[memory.serial] = list(memory.history or last)
        failure.views[memory.serial] = list(memory.views or ())
        if memory.exported:
            failure.exported[memory.serial] = memory.exported
