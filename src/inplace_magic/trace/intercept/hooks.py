"""Notes what a hook or a custom backward will read, since no version check protects that."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from inplace_magic.events import Site
from inplace_magic.trace import nodes
from inplace_magic.trace.fingerprint import Fingerprint
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.kept import kept_in, tensor_over
from inplace_magic.trace.ledger import Memory
from inplace_magic.trace.patching import Patch, wrapped_on_instances
from inplace_magic.trace.recorder import Interception, Recorder
from inplace_magic.trace.running import noting
from inplace_magic.trace.torch_api import grad_fn_of, is_computed, is_out_of_date
from inplace_magic.trace.writes import note

KEPT_KEY = "inplace_magic.kept"


def patches() -> Iterator[Patch]:
    for name in ("register_hook", "retain_grad"):
        yield wrapped_on_instances(Tensor, name, noting(_note_hook))


def _note_hook(recorder: Recorder, frame: FrameType, tensor: Tensor, hook: Any = None) -> None:
    if memory := recorder.ledger.known_memory(tensor):
        recorder.clones.note_use(memory, "has its own gradient")
    # A leaf's hook serves every later pass, so it is meant to read the values of the day.
    if hook is not None and is_computed(tensor) and not is_out_of_date(tensor):
        recorder.part(Hooks).note(grad_fn_of(tensor), hook, frame)


@dataclass(slots=True)
class Kept:
    """Lives in the `metadata` of the node that will call the hook."""

    site: Site
    time: int
    name: str
    memory: Memory
    array: tuple[Tensor, Fingerprint] | None  # NumPy's writes show only in the values


class Hooks(Interception):
    _is_needed = False

    def note(self, node: nodes.Node, function: Any, frame: FrameType) -> None:
        recorder = self.recorder
        found = list(kept_in({"hook": function})) if node is not None else []
        if not found:
            return
        self._is_needed = True
        recorder.settle()
        call, _ = recorder.call_at(frame)
        for name, value in found:
            tensor = value if isinstance(value, Tensor) else tensor_over(value)
            if tensor is not None and (memory := recorder.ledger.readable_memory(tensor)):
                array = None if tensor is value else (tensor, Fingerprint(tensor))
                kept = Kept(call.visit.site, call.time, name, memory, array)
                node.metadata.setdefault(KEPT_KEY, []).append(kept)

    def before_backward(self, graph: Graph) -> None:
        for node in (*graph.running, *graph.captured) if self._is_needed else ():
            for kept in node.metadata.get(KEPT_KEY, ()):
                writers = kept.memory.writers_since(kept.time)
                for writer in writers:
                    note(writer, "kept for backward", kept.time, kept.site)
                if writers or (kept.array and not kept.array[1].matches(kept.array[0])):
                    self.recorder.trace.changed_under_hooks.setdefault(kept.site, kept.name)
