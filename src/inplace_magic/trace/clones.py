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

from inplace_magic.model.timeline import Backward, CloneUse, Sighting, Site
from inplace_magic.torch_compat.torch_api import ORDINARY, is_computed, is_foreign, storage_of
from inplace_magic.trace.ledger import Ledger, Memory, Slot
from inplace_magic.trace.saves import Call

EXAMINED = 8

Uses = dict[CloneUse, Sighting]


@dataclass(eq=False)
class Family:
    """The memories that would be one without a clone, and what that clone was seen to do."""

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
        # Only families that have grown are looked at, so kept clones do not slow a long loop down.
        self._since_step: weakref.WeakSet[Family] = weakref.WeakSet()
        self._since_backward: weakref.WeakSet[Family] = weakref.WeakSet()

    def note(self, call: Call, source: Tensor, copy: Tensor, *, is_in_backward: bool) -> None:
        site = call.visit.site
        uses = site.clone_uses = self._uses.setdefault(site.node, {})
        if _is_explained(uses, call):
            return
        first, second = map(self._ledger.readable_memory, (source, copy))
        is_ordinary = type(source) in ORDINARY and not (call.library or is_in_backward)
        if not (first and second and is_ordinary):
            uses.setdefault("unknown", Sighting(call.time))
            return
        if use := _use_at_once(source, copy):
            uses.setdefault(use, Sighting(call.time))
        family = self._family(first, site) or self._new_family(first, site, uses, source)
        family.began_as_view |= source._base is not None
        self._join(family, second, site)

    def _new_family(self, memory: Memory, site: Site, uses: Uses, source: Tensor) -> Family:
        family = Family(uses, source.requires_grad)
        self._families.add(family)
        family.members.add(memory)
        # The families of earlier checks are dropped, or they would pile up on a parameter.
        earlier = (memory.clones or {}).items()
        memory.clones = {node: other for node, other in earlier if other in self._families}
        memory.clones[site.node] = family
        return family

    def _join(self, family: Family, copy: Memory, site: Site) -> None:
        family.members.add(copy)
        copy.clones = {site.node: family}
        if not (family.uses or family.is_differentiable):
            self._since_step.add(family)
        elif "leaves NumPy" in family.uses:
            self._since_backward.add(family)

    def is_in_question(self, memory: Memory | None) -> bool:
        """Tell whether a write to the memory may yet show that a clone protects a save."""
        if not (memory and memory.clones):
            return False
        return any("protects a save" not in family.uses for family in self._of(memory))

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
            # Its use is known by now, and a loop must not get slower and slower.
            if len(others) > EXAMINED:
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


def _is_explained(uses: Uses, call: Call) -> bool:
    """Tell whether enough is known of a clone: its best use, or any use after the first visits."""
    return "protects a save" in uses or (bool(uses) and not call.visit.detail)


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
