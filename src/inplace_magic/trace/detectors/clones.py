"""Follows each `.clone()` that the user typed, for ways in which the run would differ without it.

Without the clone, its source and copy would be one memory, and so would all that the same
expression links in a loop. Those memories are a family. A write to one of them matters if another
is still alive, since only a live memory can be read or be saved.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

from inplace_magic.model.events import Backward, CloneUse, Sighting, Site
from inplace_magic.torch_compat.torch_api import ORDINARY, is_computed, is_foreign, storage_of
from inplace_magic.trace.ledger import Ledger, Memory, Slot
from inplace_magic.trace.saves import Call

EXAMINED = 8

Uses = dict[CloneUse, Sighting]


@dataclass(eq=False)
class Family:
    uses: Uses
    is_differentiable: bool
    members: weakref.WeakSet[Memory] = field(default_factory=weakref.WeakSet)
    began_as_view: bool = False

    def others(self, memory: Memory | None) -> list[Memory]:
        return [m for m in self.members if m is not memory and m.storage() is not None]


class Clones:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._uses: dict[object, Uses] = {}  # by expression: deleting it affects every caller
        self._families: weakref.WeakSet[Family] = weakref.WeakSet()
        # Those that have grown since, so that kept clones do not slow a long loop down.
        self._since_step: weakref.WeakSet[Family] = weakref.WeakSet()
        self._since_backward: weakref.WeakSet[Family] = weakref.WeakSet()

    def note(self, call: Call, source: Tensor, copy: Tensor, *, is_in_backward: bool) -> None:
        site = call.visit.site
        uses = site.clone_uses = self._uses.setdefault(site.node, {})
        if "protects a save" in uses or (uses and not call.visit.detail):
            return
        first, second = map(self._ledger.readable_memory, (source, copy))
        if not (first and second) or call.library or is_in_backward or type(source) not in ORDINARY:
            uses.setdefault("unknown", Sighting(call.time))
            return
        if use := _use_at_once(source, copy):
            uses.setdefault(use, Sighting(call.time))
        family = self._family(first, site)
        if family is None:
            family = Family(uses, source.requires_grad)
            self._families.add(family)
            family.members.add(first)
            # Those of earlier checks would pile up on a parameter.
            kept = {node: f for node, f in (first.clones or {}).items() if f in self._families}
            first.clones = kept | {site.node: family}
        family.began_as_view |= source._base is not None
        family.members.add(second)
        if not (uses or family.is_differentiable):
            self._since_step.add(family)
        elif "leaves NumPy" in uses:
            self._since_backward.add(family)
        second.clones = {site.node: family}

    def note_write(self, memory: Memory, writer: Site) -> None:
        now = self._ledger.time
        for family in self._of(memory):
            if "protects a save" in family.uses:
                continue
            others = family.others(memory)
            if slot := _saved(others):
                family.uses["protects a save"] = Sighting(now, slot.visit.site, writer)
            elif others:
                family.uses.setdefault("parts a write", Sighting(now, writer=writer))
            elif family.began_as_view:  # PyTorch refuses writes to some views
                family.uses.setdefault("unknown", Sighting(now))
            if (
                len(others) > EXAMINED
            ):  # its use is known, and a loop must not get slower and slower
                family.members = weakref.WeakSet([memory, *others[:EXAMINED]])

    def note_use(self, memory: Memory, use: CloneUse) -> None:
        for family in self._of(memory):
            family.uses.setdefault(use, Sighting(self._ledger.time))

    def note_step(self) -> None:
        """An optimizer's writes to its own state and to gradients are not followed one by one."""
        for family in self._since_step:
            if not (family.uses or family.is_differentiable) and len(family.others(None)) > 1:
                family.uses["unknown"] = Sighting(self._ledger.time)
        self._since_step.clear()

    def needs_slots(self) -> bool:
        return bool(self._since_backward)

    def before_backward(self, event: Backward, leaves: list[Tensor], inputs: list[Tensor]) -> None:
        if not self._families:
            return
        self._note_saves()
        memory_of = self._ledger.known_memory
        for tensor in (*leaves, *inputs):
            for family in self._of(memory_of(tensor)):
                # One side alone was made a leaf, or has its gradient asked for.
                if is_computed(tensor) or not family.is_differentiable:
                    family.uses.setdefault("has its own gradient", Sighting(event.time))
        for leaf in leaves if event.accumulates else ():
            if leaf.grad is not None and (memory := memory_of(leaf.grad)):
                self.note_write(memory, event.visit.site)

    def _note_saves(self) -> None:
        for family in self._since_backward:
            if "leaves NumPy" in family.uses:
                copies = [m for m in family.others(None) if not is_foreign(m.storage())]
                if slot := _saved(copies):
                    sighting = Sighting(slot.time, slot.visit.site)
                    family.uses.setdefault("saved apart from NumPy", sighting)
        self._since_backward.clear()

    def _of(self, memory: Memory | None) -> list[Family]:
        families = memory.clones.values() if memory and memory.clones else ()
        return [family for family in families if family in self._families]

    def _family(self, memory: Memory, site: Site) -> Family | None:
        family: Family | None = (memory.clones or {}).get(site.node)
        return family if family in self._families else None


def _saved(memories: list[Memory]) -> Slot | None:
    slots = (memory.newest_slot() for memory in memories)
    return next((slot for slot in slots if slot and not slot.is_abandoned), None)


def _use_at_once(source: Tensor, copy: Tensor) -> CloneUse | None:
    if is_foreign(storage_of(source)):
        return "leaves NumPy"
    if source.requires_grad and not torch.is_grad_enabled():
        return "leaves the graph"
    if source.stride() != copy.stride() or source.is_conj() or source.is_neg():
        return "changes layout"
    return None
