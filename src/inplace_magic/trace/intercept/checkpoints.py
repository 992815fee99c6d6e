"""Finds the outside tensors that a checkpointed region will read again during backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from inplace_magic.model.timeline import Layout
from inplace_magic.source.variables import local_variables
from inplace_magic.torch_compat.operators import Arguments, Keywords, Operator, tensors_in
from inplace_magic.torch_compat.patching import Patch, wrapped
from inplace_magic.torch_compat.torch_api import plain_dispatch, saved_tensor_hooks
from inplace_magic.trace.ledger import Ledger, Memory, Slot, layout_of
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import noting
from inplace_magic.trace.saves import Call

Reads = frozenset[Slot]
# The gradients of these do not depend on the values that go in.
_SUMMING = ("add", "add_", "sub", "sub_", "neg", "sum", "mean")
_TO_PYTHON = ("_local_scalar_dense", "equal")
_LINEAR = frozenset({*_SUMMING, "cat", "stack", "clone", "copy_", "_to_copy"})


def patches() -> Iterator[Patch]:
    beginning = noting(Checkpoints.note_checkpoint, on=Checkpoints)
    yield wrapped(torch.utils.checkpoint._CheckpointFrame, "__init__", beginning)


class Checkpoints(Listener):
    """Gives each checkpoint a `Region`, and hands it the operators that run inside."""

    def __init__(self, recorder: Recorder, parts: Parts) -> None:
        self._recorder = recorder
        self._ledger = parts.ledger
        self._saves = parts.saves
        self._coming: Region | None = None  # made before its hooks are in place
        self._reentrant: Region | None = None
        self._regions: weakref.WeakKeyDictionary[Any, Region] = weakref.WeakKeyDictionary()

    def note_checkpoint(self, frame: FrameType, *_: Any) -> None:
        """A checkpoint saves its positional arguments outside any node."""
        call, _positions = self._recorder.call_at(frame)
        ledger = self._ledger
        arguments = local_variables(frame).get("args", ()) if torch.is_grad_enabled() else ()
        if saved_tensor_hooks():  # then those keep the arguments, perhaps as copies
            memories = map(ledger.memory, tensors_in(arguments))
            self._coming = Region(ledger, [], filter(None, memories))
            return
        inputs = [
            self._saves.new_slot(tensor, memory, call, "checkpoint", "input", "checkpoint-input")
            for tensor in arguments
            if isinstance(tensor, Tensor) and (memory := ledger.readable_memory(tensor))
        ]
        self._coming = Region(ledger, inputs, (slot.memory for slot in inputs))

    def enter_function(self, function: type, arguments: Arguments) -> Region | None:
        """A reentrant checkpoint is a custom Function. If this is one, `leave_function` ends it."""
        if self._reentrant or "Checkpoint" not in function.__name__ or not torch.is_grad_enabled():
            return None
        ledger = self._ledger
        passed = (ledger.memory(value) for value in arguments if isinstance(value, Tensor))
        self._reentrant = Region(ledger, [], filter(None, passed), is_reentrant=True)
        self._recorder.followers += 1
        return self._reentrant

    def leave_function(self) -> None:
        self._reentrant = None
        self._recorder.followers -= 1

    def pause(self) -> None:
        self._coming = None

    def before_operator(
        self,
        operator: Operator,
        args: Arguments,
        kwargs: Keywords,
        operands: list[Tensor],
        call: Call,
        frame: FrameType | None,
        hooks: Any,
    ) -> None:
        region = self._reentrant or (hooks and self._region_of(hooks[0]))
        if not region:
            return
        saves = self._saves

        def new_slot(tensor: Tensor, memory: Memory) -> Slot:
            return saves.new_slot(tensor, memory, call, operator.name, "operand", "checkpoint")

        with plain_dispatch():
            reads = region.follow(operator, args, kwargs, new_slot)
        call.recomputation = _Recomputed(region, operator, reads)

    def _region_of(self, pack_hook: Any) -> Region | None:
        if "_checkpoint_hook" not in getattr(pack_hook, "__qualname__", ""):
            return None
        if self._coming and pack_hook not in self._regions:
            self._regions[pack_hook], self._coming = self._coming, None
        return self._regions.get(pack_hook)


class Region:
    """Follows each outside tensor through the region, to see which saved values depend on it."""

    def __init__(
        self,
        ledger: Ledger,
        inputs: list[Slot],
        passed: Iterable[Memory],
        *,
        is_reentrant: bool = False,
    ) -> None:
        """What is `passed` as an argument is saved in the ordinary way, and not read again."""
        self._ledger = ledger
        self._reads: dict[Memory, Reads] = {}
        self._inside: set[Memory] = set(passed)
        self._outside: dict[tuple[Memory, Layout], Slot] = {}
        self.inputs = inputs
        self.is_reentrant = is_reentrant
        # No node is handed these: reads that left as a number, and those of a reentrant region.
        self.needed: set[Slot] = set()

    def follow(
        self,
        operator: Operator,
        args: Arguments,
        kwargs: Keywords,
        new_slot: Callable[[Tensor, Memory], Slot],
    ) -> dict[str, Reads]:
        """Return the outside reads behind each argument of a call that is about to run."""
        if not operator.reads_values:
            return {}
        ignores_targets = operator.route == "statistics" or operator.replaces_target
        skipped = operator.targets(args, kwargs) if ignores_targets else []
        found: dict[str, Reads] = {}
        for name, tensor in operator.named_operands(args, kwargs):
            memory = self._ledger.readable_memory(tensor)
            if memory is None or any(tensor is other for other in skipped):
                continue
            reads = self._reads.get(memory, frozenset())
            if memory not in self._inside:
                key = (memory, layout_of(tensor))
                if key not in self._outside:
                    self._outside[key] = new_slot(tensor, memory)
                reads |= {self._outside[key]}
            found[name] = found.get(name, frozenset()) | reads
        return found

    def spread(
        self, operator: Operator, reads: dict[str, Reads], results: Iterable[Tensor]
    ) -> None:
        everything = frozenset().union(*reads.values())
        if operator.name in _TO_PYTHON:
            self.needed |= everything
        for tensor in results:
            if (memory := self._ledger.readable_memory(tensor)) is None:
                continue
            if not operator.written or operator.replaces_target or operator.route == "statistics":
                self._inside.add(memory)
            self._reads[memory] = self._reads.get(memory, frozenset()) | everything
            if self.is_reentrant and operator.name not in _LINEAR:
                self.needed |= everything


@dataclass(slots=True)
class _Recomputed:
    region: Region
    operator: Operator
    reads: dict[str, Reads]

    def spread(self, results: Iterable[Tensor]) -> None:
        self.region.spread(self.operator, self.reads, results)

    def slots_for(self, names: Iterable[str]) -> list[Slot]:
        everything = frozenset().union(*self.reads.values())
        needed = frozenset().union(*(self.reads.get(name, everything) for name in names))
        needed |= self.region.needed
        return [*self.region.inputs, *sorted(needed, key=lambda slot: slot.time)]
