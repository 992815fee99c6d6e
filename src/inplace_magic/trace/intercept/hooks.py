"""Notes what a hook or a custom backward will read, since no version check protects that."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from inplace_magic.model.events import Site
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.patching import Patch, wrapped_on_instances
from inplace_magic.torch_compat.torch_api import grad_fn_of, is_computed, is_leaf, is_out_of_date
from inplace_magic.trace.fingerprint import Fingerprint
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.kept import kept_in, tensor_over
from inplace_magic.trace.ledger import Memory
from inplace_magic.trace.recorder import Interception, Recorder
from inplace_magic.trace.running import noting
from inplace_magic.trace.writes import note

KEPT_KEY = "inplace_magic.kept"


def patches() -> Iterator[Patch]:
    for name in ("register_hook", "retain_grad"):
        yield wrapped_on_instances(Tensor, name, noting(_note_hook))


def _note_hook(recorder: Recorder, frame: FrameType, tensor: Tensor, hook: Any = None) -> None:
    if memory := recorder.ledger.known_memory(tensor):
        recorder.clones.note_use(memory, "has its own gradient")
    if hook is not None and is_computed(tensor) and not is_out_of_date(tensor):
        recorder.part(Hooks).note(grad_fn_of(tensor), hook, frame)
    elif hook is not None and is_leaf(tensor) and (memory := recorder.ledger.memory(tensor)):
        recorder.part(Hooks).note_on_leaf(memory, hook, frame)


@dataclass(slots=True)
class Kept:
    """For a computed tensor, it lives in the `metadata` of the node that will call the hook."""

    site: Site
    time: int
    name: str
    memory: Memory
    array: tuple[Tensor, Fingerprint] | None  # NumPy's writes show only in the values


class Hooks(Interception):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._has_nodes = False
        self._on_leaves: weakref.WeakKeyDictionary[Memory, list[Kept]] = weakref.WeakKeyDictionary()

    def note(self, node: nodes.Node, function: Any, frame: FrameType) -> None:
        if node is not None and (found := list(self._kept_by(function, frame))):
            self._has_nodes = True
            node.metadata.setdefault(KEPT_KEY, []).extend(found)

    def note_on_leaf(self, leaf: Memory, function: Any, frame: FrameType) -> None:
        self._on_leaves[leaf] = [k for k in self._kept_by(function, frame) if k.memory is not leaf]

    def before_backward(self, graph: Graph) -> None:
        for node in (*graph.running, *graph.captured) if self._has_nodes else ():
            for kept in node.metadata.get(KEPT_KEY, ()):
                if kept.array and not kept.array[1].matches(kept.array[0]):
                    self.recorder.trace.changed_under_hooks.setdefault(kept.site, kept.name)
                self._note_writers(kept, kept.time)
        if self._on_leaves and graph.records:
            # A leaf's hook serves every pass, so only writes since this one's forward are in doubt.
            began = min(record.time for record in graph.records.values())
            for memory in filter(None, map(self.recorder.ledger.known_memory, graph.leaves)):
                for kept in self._on_leaves.get(memory, ()):
                    self._note_writers(kept, max(began, kept.time))

    def _kept_by(self, function: Any, frame: FrameType) -> Iterator[Kept]:
        recorder = self.recorder
        found = list(kept_in({"hook": function}))
        if not found:
            return
        recorder.settle()
        call, _ = recorder.call_at(frame)
        for name, value in found:
            tensor = value if isinstance(value, Tensor) else tensor_over(value)
            if tensor is not None and (memory := recorder.ledger.readable_memory(tensor)):
                array = None if tensor is value else (tensor, Fingerprint(tensor))
                yield Kept(call.visit.site, call.time, name, memory, array)

    def _note_writers(self, kept: Kept, since: int) -> None:
        for writer in kept.memory.writers_since(since):
            note(writer, "kept for backward", kept.time, kept.site)
            self.recorder.trace.changed_under_hooks.setdefault(kept.site, kept.name)
