"""Notes what a hook or a custom backward will read, since no version check protects that."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from inplace_magic.model.timeline import Site
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.patching import Patch, wrapped_on_instances
from inplace_magic.torch_compat.torch_api import grad_fn_of, is_computed, is_leaf, is_out_of_date
from inplace_magic.trace.fingerprint import Fingerprint
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.kept import kept_in, tensor_over
from inplace_magic.trace.ledger import Memory
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import noting
from inplace_magic.trace.writes import note

KEPT_KEY = "inplace_magic.kept"


def patches() -> Iterator[Patch]:
    for name in ("register_hook", "retain_grad"):
        yield wrapped_on_instances(
            Tensor, name, noting(Hooks.note_hook, on=Hooks, reads_slots=False)
        )


@dataclass(slots=True)
class Kept:
    """A tensor or array that a hook holds. If a node calls the hook, its `metadata` has this."""

    site: Site
    time: int
    name: str
    memory: Memory
    array: tuple[Tensor, Fingerprint] | None  # NumPy's writes show only in the values


class Hooks(Listener):
    def __init__(self, recorder: Recorder, parts: Parts) -> None:
        self._recorder = recorder
        self._trace = parts.trace
        self._ledger = parts.ledger
        self._clones = parts.clones
        self._has_nodes = False
        self._on_leaves: weakref.WeakKeyDictionary[Memory, list[Kept]] = weakref.WeakKeyDictionary()

    def note_hook(self, frame: FrameType, tensor: Tensor, hook: Any = None) -> None:
        """`retain_grad` comes here too, with no hook."""
        if memory := self._ledger.known_memory(tensor):
            self._clones.note_use(memory, "has its own gradient")
        if hook is None:
            return
        if is_computed(tensor) and not is_out_of_date(tensor):
            self.note_on_node(grad_fn_of(tensor), hook, frame)
        elif is_leaf(tensor) and (leaf := self._ledger.memory(tensor)):
            found = self._kept_by(hook, frame)
            self._on_leaves[leaf] = [kept for kept in found if kept.memory is not leaf]

    def note_on_node(self, node: nodes.Node, function: Any, frame: FrameType) -> None:
        if node is not None and (found := self._kept_by(function, frame)):
            self._has_nodes = True
            node.metadata.setdefault(KEPT_KEY, []).extend(found)

    def before_pass(self, graph: Graph) -> None:
        if self._has_nodes:
            self._check_nodes(graph)
        if self._on_leaves and graph.records:
            self._check_leaves(graph)

    def _check_nodes(self, graph: Graph) -> None:
        for node in (*graph.running, *graph.captured):
            for kept in node.metadata.get(KEPT_KEY, ()):
                if kept.array and not kept.array[1].matches(kept.array[0]):
                    self._trace.changed_under_hooks.setdefault(kept.site, kept.name)
                self._note_writers(kept, kept.time)

    def _check_leaves(self, graph: Graph) -> None:
        """A leaf's hook serves every pass, so only writes since this one's forward are in doubt."""
        began = min(record.time for record in graph.records.values())
        for memory in filter(None, map(self._ledger.known_memory, graph.leaves)):
            for kept in self._on_leaves.get(memory, ()):
                self._note_writers(kept, max(began, kept.time))

    def _kept_by(self, function: Any, frame: FrameType) -> list[Kept]:
        """A hook that holds no tensor or array lets saves go on waiting."""
        held = list(kept_in({"hook": function}))
        if not held:
            return []
        return self._recorder.observe(self._describe, held, frame) or []

    def _describe(self, held: list[tuple[str, Any]], frame: FrameType) -> list[Kept]:
        call, _ = self._recorder.call_at(frame)
        found = []
        for name, value in held:
            tensor = value if isinstance(value, Tensor) else tensor_over(value)
            if tensor is not None and (memory := self._ledger.readable_memory(tensor)):
                array = None if tensor is value else (tensor, Fingerprint(tensor))
                found.append(Kept(call.visit.site, call.time, name, memory, array))
        return found

    def _note_writers(self, kept: Kept, since: int) -> None:
        for writer in kept.memory.writers_since(since):
            note(writer, "kept for backward", kept.time, kept.site)
            self._trace.changed_under_hooks.setdefault(kept.site, kept.name)
