"""Finds out whether the gradient that a hook or custom backward got is waited for elsewhere too."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from inplace_magic.model.timeline import Site
from inplace_magic.source.variables import local_variables
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.nodes import Node
from inplace_magic.torch_compat.operators import tensors_in
from inplace_magic.torch_compat.torch_api import is_leaf, storage_of
from inplace_magic.trace.graph import Graph

Edge = tuple[Node, int]  # a node, and one of its inputs in backward


def received(frame: FrameType, site: Site) -> list[Tensor]:
    """Return the gradients that the engine called this frame with, as far as that can be told."""
    caller = frame.f_back
    if caller is not None and caller.f_code.co_name in ("apply", "apply_boxed", "wrapper"):
        return tensors_in(local_variables(caller).get("args", ()))
    local, code = local_variables(frame), frame.f_code
    for name in code.co_varnames[: code.co_argcount]:
        if found := tensors_in([local.get(name)]):
            # A hook that runs after accumulation gets the parameter, and not its gradient.
            is_parameter = is_leaf(found[0]) and found[0].grad is not None
            return [] if is_parameter or _is_assigned(name, site) else found
    return []


def _is_assigned(name: str, site: Site) -> bool:
    """Only a plain assignment counts: after `gradient *= 2` the name has the same tensor."""
    function = site.document.scope_of(site.node) if site.node else site.document.tree
    assignments = (node for node in ast.walk(function) if isinstance(node, ast.Assign))
    return name in {getattr(target, "id", None) for node in assignments for target in node.targets}


class Handovers:
    """Knows which node hands its gradient to which. All the hooks of one pass share this."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @functools.cached_property
    def handed_on(self) -> Callable[[Node], tuple[set[int], list[int]]]:
        return functools.cache(_handed_on)

    @functools.cached_property
    def feeders(self) -> dict[Edge, list[tuple[Node, int]]]:
        found: dict[Edge, list[tuple[Node, int]]] = {}
        for parent in self.graph.running:
            for index, edge in enumerate(parent.next_functions):
                found.setdefault(edge, []).append((parent, index))
        return found


class ForkSearch:
    """Follows one gradient back through the nodes that only hand it on, to where it forks."""

    def __init__(
        self, handovers: Handovers, running: Node, has_accumulated: Callable[[Tensor | None], bool]
    ) -> None:
        self._handovers = handovers
        self._graph = handovers.graph
        self._running = running
        self._has_accumulated = has_accumulated

    def fork(self, gradient: Tensor) -> Node | None:
        """Find the node that gave the running node's `gradient` to another, which still waits."""
        shapes = [tuple(input.shape) for input in self._running._input_metadata]
        edges = ((self._running, i) for i, shape in enumerate(shapes) if shape == gradient.shape)
        return next(filter(None, map(self._fork_above, edges)), None)

    def _fork_above(self, edge: Edge) -> Node | None:
        # A node with several feeders gets their sum, which is a new tensor.
        while len(feeders := self._feeders(edge)) == 1:
            parent, index = feeders[0]
            views, whole = self._handovers.handed_on(parent)
            if index not in views:
                return None
            if any(other != index and self._waits(parent, other) for other in whole):
                return parent
            edge = (parent, 0)
        return None

    def _waits(self, parent: Node, index: int) -> bool:
        edge = parent.next_functions[index]
        node = edge[0]
        if sum(self._has_run(feeder) for feeder, _ in self._feeders(edge)) > 1:
            return False
        if node in self._graph.captured:
            return True
        if node not in self._graph.running or node is self._running:
            return False
        if not self._has_run(node):
            return True
        return any(self._waits(node, index) for index in self._handovers.handed_on(node)[1])

    def _has_run(self, node: Node) -> bool:
        """The engine runs the newest node first, and a leaf's as soon as its gradient is whole."""
        if not node.next_functions:
            return self._has_accumulated(getattr(node, "variable", None))
        if self._running.next_functions:
            return bool(node._sequence_nr() > self._running._sequence_nr())
        feeders = self._graph.parents[self._running]
        return bool(node._sequence_nr() >= min(feeder._sequence_nr() for feeder in feeders))

    def _feeders(self, edge: Edge) -> list[tuple[Node, int]]:
        return self._handovers.feeders.get(edge, [])


def _handed_on(node: Node) -> tuple[set[int], list[int]]:
    """Return the outputs that are the node's input or a view of it, and those that cover it."""
    found = dict(_views_of_input(node))
    return set(found), [index for index, is_whole in found.items() if is_whole]


def _views_of_input(node: Node) -> Iterator[tuple[int, bool]]:
    inputs: list[Any] = node._input_metadata if node.next_functions else []
    if nodes.is_custom(node) or len(inputs) != 1 or type(node).__name__ == "CopySlices":
        return
    probe = torch.empty(inputs[0].shape, dtype=inputs[0].dtype, device="meta")
    try:
        outputs = node(probe)
    except RuntimeError:  # it needs tensors that it has freed, so it computes something new
        return
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for index, (output, edge) in enumerate(zip(outputs, node.next_functions, strict=False)):
        if _is_view(output, probe) and _arrives_unchanged(output, edge):
            yield index, output.numel() >= probe.numel()


def _is_view(output: Tensor | None, probe: Tensor) -> bool:
    return output is not None and storage_of(output) is storage_of(probe)


def _arrives_unchanged(gradient: Tensor, edge: Edge) -> bool:
    """The engine sums or converts a gradient that does not fit the next node."""
    following, index = edge
    if following is None:
        return False
    wanted = following._input_metadata[index]
    return (tuple(wanted.shape), wanted.dtype) == (gradient.shape, gradient.dtype)
