"""Finds the outside tensors that a checkpointed region will read again during backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from inplace_magic.events import Layout
from inplace_magic.trace.ledger import Ledger, Memory, Slot, layout_of
from inplace_magic.trace.operators import Arguments, Keywords, Operator

Reads = frozenset[Slot]
# The gradients of these do not depend on the values that go in.
_SUMMING = ("add", "add_", "sub", "sub_", "neg", "sum", "mean")
_LINEAR = frozenset({*_SUMMING, "cat", "stack", "clone", "copy_", "_to_copy"})


def is_checkpoint_hook(hooks: Any) -> bool:
    return hooks is not None and "_checkpoint_hook" in getattr(hooks[0], "__qualname__", "")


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
        self.needed: set[Slot] = set()  # a reentrant region has no nodes to hand its reads to

    def follow(
        self,
        operator: Operator,
        args: Arguments,
        kwargs: Keywords,
        new_slot: Callable[[Tensor, Memory], Slot],
    ) -> dict[str, Reads]:
        """The outside reads behind each argument of a call that is about to run."""
        skipped = operator.targets(args, kwargs)
        if not (operator.route == "statistics" or operator.replaces_target):
            skipped = []
        found: dict[str, Reads] = {}
        for name, tensor in operator.named_operands(args, kwargs) if operator.reads_values else ():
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
        for tensor in results:
            if (memory := self._ledger.readable_memory(tensor)) is None:
                continue
            if not operator.written or operator.replaces_target or operator.route == "statistics":
                self._inside.add(memory)
            self._reads[memory] = self._reads.get(memory, frozenset()) | everything
            if self.is_reentrant and operator.name not in _LINEAR:
                self.needed |= everything

    def slots_for(self, names: Iterable[str], reads: dict[str, Reads]) -> list[Slot]:
        """What a node depends on, given the names of the slots that it left to be recomputed."""
        everything = frozenset().union(*reads.values())
        needed = frozenset().union(*(reads.get(name, everything) for name in names))
        return [*self.inputs, *sorted(needed, key=lambda slot: slot.time)]
