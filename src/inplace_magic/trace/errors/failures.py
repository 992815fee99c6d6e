"""Copies the state around a fault out of the ledger and the graph, as plain events."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from inplace_magic.model.events import BackwardFailure, GraphJoin, Stale
from inplace_magic.model.timeline import Backward, Layout, Save
from inplace_magic.torch_compat import nodes
from inplace_magic.trace.details import Details
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import RECORD_KEY, Ledger, Memory, NodeRecord, Slot, layout_of

FREED_KEY = "inplace_magic.freed_by"  # in the metadata of a node that has no record


def add_slot(failure: BackwardFailure, slot: Slot) -> None:
    silent = not slot.is_stale
    changed = silent or slot.compare()[0]
    save = slot.event()
    version = slot.counter._version
    failure.stale.append(
        Stale(save, save.node, save.memory, save.layout, save.version, version, silent, changed)
    )
    _add_memory(failure, slot.first_memory)


def add_stale_nodes(
    failure: BackwardFailure, graph: Graph, passed: set[Slot], ledger: Ledger, details: Details
) -> list[nodes.Node]:
    """Add every stale slot that the failed pass would have met, and return the nodes with one.

    The slots in `passed` were written to only after the pass had used them.
    """
    holders = []
    seen: set[Slot] = set()
    for node, stale in _nodes_to_come(graph):
        if stale and passed.issuperset(stale):
            continue
        for slot in stale:
            if slot not in seen:
                seen.add(slot)
                add_slot(failure, slot)
        if stale or _add_unobserved_slots(failure, node, ledger, details):
            holders.append(node)
    return holders


def _nodes_to_come(graph: Graph) -> Iterator[tuple[nodes.Node, list[Slot]]]:
    """Yield each node that is not known to have run, with its stale slots."""
    for node in graph.running:
        record = graph.records.get(node)
        if record is None:
            yield node, []
        elif not (record.freed or has_run(node, record)):
            yield node, [slot for slot in record.slots if slot.is_stale]


def has_run(node: nodes.Node, record: NodeRecord) -> bool:
    """A node is known to have run only if it has dropped what it saved."""
    return record.saves and type(node).__name__ != "CopySlices" and not nodes.saved_values(node)


def _add_unobserved_slots(
    failure: BackwardFailure, node: nodes.Node, ledger: Ledger, details: Details
) -> bool:
    """Ask PyTorch itself about slots that we have no record of, and tell whether it had any."""
    found = list(nodes.stale_values(node))
    for name, value, then, now in found:
        memory = None if value.is_nested else ledger.memory(value)
        serial, layout = (memory.serial, layout_of(value)) if memory else (0, Layout(0, (), ()))
        node_name, visit = type(node).__name__, details.maker_of(node)
        save = _recorded_save(node, name)
        if visit and not save:
            save = Save(
                visit, visit.time, 0, node_name, name, "node", serial, layout, 0, then, None
            )
        failure.stale.append(Stale(save, node_name, serial, layout, then, now))
        if memory:
            _add_memory(failure, memory)
    return bool(found)


def _recorded_save(node: nodes.Node, name: str) -> Save | None:
    record = node.metadata.get(RECORD_KEY)
    slots = record.slots if record else ()
    return next((slot.event() for slot in slots if slot.name == name), None)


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
    """Add where this graph joins earlier ones, and which leaves lie behind the fault."""
    used = {node: record.used_by for node, record in graph.records.items() if record.used_by}
    if used:
        failure.joins += _joins(graph, used)
    memories = map(ledger.memory, graph.leaves_below(faulty))
    failure.leaves_below_fault = frozenset(memory.serial for memory in memories if memory)


def _joins(graph: Graph, used: dict[nodes.Node, Backward]) -> Iterator[GraphJoin]:
    """Yield the first nodes below the roots that are older than the last pass through `used`."""
    latest = max(used.values(), key=lambda backward: backward.time)
    # A carried state may be older than the last backward without having been part of it.
    leading_there = graph.above(used)
    seen = set()
    to_visit = list(graph.roots)
    while to_visit:
        node = to_visit.pop()
        if node in seen or node not in graph.running:
            continue
        seen.add(node)
        record = graph.records.get(node)
        if record and record.time < latest.time and node in leading_there:
            yield GraphJoin(record.visit, record.memories, record.used_by or latest)
        else:
            to_visit += graph.edges[node]


def _add_memory(failure: BackwardFailure, memory: Memory) -> None:
    if memory.serial not in failure.writes:
        last = [memory.last_write] if memory.last_write else []
        failure.writes[memory.serial] = list(memory.history or last)
        failure.views[memory.serial] = list(memory.views or ())
        if memory.exported:
            failure.exported[memory.serial] = memory.exported
