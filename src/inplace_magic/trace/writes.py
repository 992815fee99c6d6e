"""Records writes per memory, apart from version counters, and what each one endangers."""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Callable

from torch import Tensor
from torch.nn.parameter import is_lazy

from inplace_magic.events import Route, Site, Write
from inplace_magic.trace.ledger import Ledger, Memory, Slot, layout_of
from inplace_magic.trace.saves import MAX_DETAIL, Call
from inplace_magic.trace.scopes import Scopes
from inplace_magic.trace.stack import Step
from inplace_magic.trace.torch_api import plain_dispatch, version_of

SURVEYS_PER_SITE = 3
CLONES_PER_SITE = 8


class WriteLog:
    def __init__(self, ledger: Ledger, scopes: Scopes) -> None:
        self._ledger = ledger
        self._scopes = scopes
        self._surveys: Counter[tuple[Site, bool]] = Counter()
        self.stepped: weakref.WeakSet[Memory] = weakref.WeakSet()
        self.on_threat: Callable[[list[Slot]], None] | None = None  # set during a backward pass

    def prepare(
        self, target: Tensor, operation: str, route: Route, call: Call, steps: list[Step]
    ) -> tuple[Memory, Write] | None:
        """Describe a write that is about to happen, while the old values are still there."""
        memory = None if target.is_nested or is_lazy(target) else self._ledger.memory(target)
        if memory is None:
            return None
        visit = call.visit
        write = Write(
            visit,
            call.time + 1,
            operation,
            memory.serial,
            layout_of(target),
            target._cdata,
            version_of(target),
            route,
        )
        write.library = call.library
        witness = memory.newest_slot() if memory.slots else None
        if witness:
            write.outcome, write.hit = "hit", witness.visit.site
            with plain_dispatch():
                if route == "counted" and not memory.shares_counter(target):
                    write.route = "alias"
                threatened = memory.fingerprint_slots()
            if self.on_threat:
                self.on_threat(threatened)
        else:
            write.outcome = "after backward" if memory.was_used else "unsaved"
        if (visit.detail or witness) and _is_worth_a_survey(call):
            key = (visit.site, witness is not None)
            if self._surveys[key] < SURVEYS_PER_SITE:
                self._surveys[key] += 1
                write.scope = self._scopes.aliases(steps, memory)
        return memory, write

    def commit(self, memory: Memory, write: Write) -> None:
        memory.last_write = write
        visit = write.visit
        visit.site.write_outcomes.add(write.outcome)
        if write.hit:
            memory.log(write)
        else:
            memory.history = None
        if memory.is_leaf:
            self.stepped.add(memory)
        if memory.clones:
            _credit_clones(memory.clones, visit.site)
        if visit.detail and len(visit.detail.writes) < MAX_DETAIL:
            visit.detail.writes.append(write)

    def note_clone(self, site: Site, source: Tensor, copy: Tensor) -> None:
        """Without this clone the two would be one memory, so watch each for the other's sake."""
        first, second = self._ledger.memory(source), self._ledger.memory(copy)
        if first and second and site.protected is None:
            for memory, other in ((first, second), (second, first)):
                if memory.clones is None:
                    memory.clones = {}
                others = memory.clones.setdefault(site, deque(maxlen=CLONES_PER_SITE))
                others.append(weakref.ref(other))


def _is_worth_a_survey(call: Call) -> bool:
    """Aliases matter for writes that the user typed or switched on; libraries write a lot."""
    library = call.library
    if library is None:
        return True
    return library.module.in_place if library.module else not library.is_optimizer


def _credit_clones(clones: dict[Site, deque[weakref.ref[Memory]]], writer: Site) -> None:
    for site, others in list(clones.items()):
        for reference in others if site.protected is None else ():
            other = reference()
            if other and (slot := other.newest_slot()):
                site.protected = (slot.visit.site, writer)
        if site.protected:
            del clones[site]
