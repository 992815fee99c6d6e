"""The part of the autograd graph that one backward pass will run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from inplace_magic.torch_compat.nodes import Node, slot_names
from inplace_magic.torch_compat.torch_api import C, grad_fn_of
from inplace_magic.trace.ledger import RECORD_KEY, NodeRecord

# Reading a node's `metadata` makes a dict, and one for each node would set off the collector. So
# for each class of node that has no slots, this holds the highest number that was given a record.
_newest_recorded: dict[type, int] = {}


def note_record_on(node: Node) -> None:
    if not slot_names(node.__class__):
        _newest_recorded[type(node)] = max(_newest_recorded.get(type(node), 0), node._sequence_nr())


class Graph:
    """A graph sorts the nodes that a backward call will run into leaves, records and the rest.

    It holds those nodes, so it must not outlive the backward call.
    """

    def __init__(self, outputs: Sequence[Any], inputs: Sequence[Any], accumulates: bool) -> None:
        self.roots = [node for output in outputs if (node := _node_of(output)) is not None]
        self.nodes = _walk(self.roots, _oldest_needed(outputs, inputs))
        self.captured: list[Node] = []  # those whose incoming gradient `autograd.grad` returns
        self.running = self._leading_to(inputs, accumulates) if inputs else self.nodes

        self.leaves: list[Tensor] = []
        self.records: dict[Node, NodeRecord] = {}
        self.unknown: list[Node] = []  # they can save tensors, and have no record
        for node in self.running:
            if type(node) is _Accumulator:
                self.leaves.append(node.variable)
            elif not slot_names(node.__class__) and _is_newer_than_records(node):
                continue
            elif (record := node.metadata.get(RECORD_KEY)) is not None:
                self.records[node] = record
            elif slot_names(node.__class__):
                self.unknown.append(node)

    def _leading_to(self, inputs: Sequence[Any], accumulates: bool) -> dict[Node, None]:
        targets = self._nodes_of(inputs)
        parents = _parents(self.nodes)
        # `grad` only captures what flows into a target's node; `backward` runs that node too.
        starts = targets if accumulates else [p for t in targets for p in parents.get(t, ())]
        self.captured = [] if accumulates else targets
        reached = _reachable(starts, parents)
        return {node: None for node in self.nodes if node in reached}

    def _nodes_of(self, inputs: Sequence[Any]) -> list[Node]:
        leaves, wanted = set(map(id, inputs)), set(map(_node_of, inputs))
        return [
            node
            for node in self.nodes
            if node in wanted or (type(node) is _Accumulator and id(node.variable) in leaves)
        ]

    @cached_property
    def edges(self) -> dict[Node, list[Node]]:
        """The edges are found on demand: an ordinary backward pass has no use for them."""
        return {
            node: [child for child, _ in node.next_functions if child is not None]
            for node in _walk(self.roots)
        }

    @cached_property
    def parents(self) -> dict[Node, list[Node]]:
        return _parents(self.edges)

    def above(self, starts: Iterable[Node]) -> set[Node]:
        """Return `starts` and every node that leads to one of them."""
        return _reachable(starts, self.parents)

    def leaves_below(self, starts: Iterable[Node]) -> list[Tensor]:
        reached = _reachable(starts, self.edges)
        return [node.variable for node in reached if type(node) is _Accumulator]


_Accumulator = C._functions.AccumulateGrad


def _is_newer_than_records(node: Node) -> bool:
    return bool(node._sequence_nr() > _newest_recorded.get(type(node), -1))


def _node_of(value: Any) -> Node:
    return grad_fn_of(value) if isinstance(value, Tensor) else value.node


def _oldest_needed(outputs: Sequence[Any], inputs: Sequence[Any]) -> int:
    """Return the number of the oldest node that can lead to an input, or 0 if it is not known.

    Only one thread's numbers can be compared, and other devices make nodes on threads of their own.
    """
    if not all(isinstance(value, Tensor) and value.is_cpu for value in (*outputs, *inputs)):
        return 0
    return min((node._sequence_nr() if node else 0 for node in map(_node_of, inputs)), default=0)


def _walk(roots: list[Node], oldest: int = 0) -> dict[Node, None]:
    """Return the nodes below `roots` as an ordered set, down to the first older than `oldest`."""
    nodes: dict[Node, None] = {}
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes[node] = None
            if not oldest or node._sequence_nr() >= oldest:
                for child, _ in node.next_functions:
                    waiting.append(child)
    return nodes


def _parents(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    parents: dict[Node, list[Node]] = {}
    for node in nodes:
        for child, _ in node.next_functions:
            if child is not None:
                parents.setdefault(child, []).append(node)
    return parents


def _reachable(starts: Iterable[Node], edges: dict[Node, list[Node]]) -> set[Node]:
    reached: set[Node] = set()
    waiting = list(starts)
    while waiting:
        node = waiting.pop()
        if node not in reached:
            reached.add(node)
            waiting += edges.get(node, ())
    return reached
