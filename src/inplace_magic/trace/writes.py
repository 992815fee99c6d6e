"""Records writes per memory, apart from version counters, and what each one endangers."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor
from torch.nn.parameter import Parameter

from inplace_magic.model.events import BadWrite
from inplace_magic.model.timeline import (
    Circumstance,
    Layout,
    Library,
    Route,
    Sighting,
    Site,
    Visit,
    Write,
)
from inplace_magic.model.torch_errors import Restriction
from inplace_magic.torch_compat.nodes import Node
from inplace_magic.torch_compat.torch_api import (
    base_of,
    has_other_holders,
    is_computed,
    is_foreign,
    is_inside_autocast,
    next_node_number,
    plain_dispatch,
    values_of,
    version_of,
)
from inplace_magic.trace.clones import Clones
from inplace_magic.trace.ledger import RECORD_KEY, Ledger, Memory, Slot, layout_of
from inplace_magic.trace.saves import MAX_DETAIL, Call
from inplace_magic.trace.scopes import Scopes
from inplace_magic.trace.stack import FramePosition

SURVEYS_PER_SITE = 3

# It gets the target, the write, the slots saved since the last write, and the recorded operands.
Lend = Callable[[Tensor, Memory, Write, list[Slot], Sequence[Tensor]], None]


class RunningPass(Protocol):
    """A backward pass, which has to hear of what hooks and custom Functions write."""

    def before_write(
        self, target: Tensor, write: Write, threatened: list[Slot], positions: list[FramePosition]
    ) -> None: ...

    def after_write(self) -> None: ...


class WriteLog:
    """Each write is described by `prepare` before it happens, and entered by `commit` after."""

    def __init__(self, ledger: Ledger, scopes: Scopes, clones: Clones, began: int) -> None:
        self._ledger = ledger
        self._scopes = scopes
        self._clones = clones
        self._began = began
        self._surveys: Counter[tuple[Site, bool]] = Counter()
        self.stepped: weakref.WeakSet[Memory] = weakref.WeakSet()  # leaves that were written to
        self.accumulated: weakref.WeakSet[Memory] = weakref.WeakSet()  # leaves whose `.grad` was
        # When each detached memory was last seen in a graph that no backward had run through.
        self._awaiting: weakref.WeakKeyDictionary[Memory, int] = weakref.WeakKeyDictionary()
        self._autocast: tuple[Visit | None, bool] = (None, False)
        self.latest: Write | None = None
        self.in_backward: RunningPass | None = None
        self.lend: Lend | None = None  # hears of every write beforehand, to go on past a fault
        self.functions_running = 0
        self.suspects: dict[Restriction, BadWrite] = {}  # the line to blame if PyTorch raises later
        # The last write to each leaf inside `autocast`, with the number of the next node.
        self.under_autocast: dict[int, tuple[int, Write]] = {}

    def note_graph_tensor(self, tensor: Tensor) -> None:
        if is_computed(tensor) and (memory := self._ledger.memory(tensor)):
            memory.graph_tensor = memory.graph_tensor or base_of(tensor)._cdata
            if _awaits_backward(tensor):
                self._awaiting[memory] = self._ledger.time

    def note_cast(self, source: Tensor) -> None:
        if not is_computed(source) and (memory := self._ledger.memory(source)):
            memory.is_cast = True

    def prepare(
        self,
        target: Tensor,
        operation: str,
        route: Route,
        call: Call,
        positions: list[FramePosition],
        operands: Sequence[Tensor] = (),
        records: bool = False,
    ) -> tuple[Memory, Write] | None:
        """Describe a write that is about to happen, while the old values are still there."""
        located = self._ledger.locate(target)
        if located is None:
            return None
        memory, values = located
        memory, layout, route = self._follow_to_lender(memory, values, route)
        time, version = call.time + 1, version_of(target)
        write = Write(
            call.visit, time, operation, memory.serial, layout, target._cdata, version, route
        )
        write.library = call.library
        threatened = self._meet_slots(target, memory, write)
        if self.lend:
            self.lend(values, memory, write, threatened, operands if records else ())
        is_leaf = memory.is_leaf or type(target) is Parameter
        if (is_leaf or memory.is_cast) and self._is_autocasting(call.visit):
            self.under_autocast[memory.serial] = (next_node_number(), write)
        # A recurrent layer writes to several parts of one memory, each with a history of its own.
        goes_on = records and memory.last_write and memory.last_write.visit is call.visit
        if not goes_on and self._is_unrecorded(target, memory, route, operands, records, is_leaf):
            self.note_unrecorded(memory, write, is_early=_awaits_backward(target))
        if self.in_backward:
            self.in_backward.before_write(values, write, threatened, positions)
        self._survey_aliases(memory, write, positions, operands)
        return memory, write

    def note_unrecorded(self, memory: Memory, write: Write, *, is_early: bool = False) -> None:
        """Note a write behind autograd's back. It `is_early` if the graph has yet to run."""
        site = write.visit.site
        note(site, "in a Function" if self.functions_running else "unrecorded", write.time)
        if is_early or self._awaiting.get(memory, -1) >= self._ledger.last_backward_time:
            site.last_early_write = write.time

    def _follow_to_lender(
        self, memory: Memory, values: Tensor, route: Route
    ) -> tuple[Memory, Layout, Route]:
        """Return where the write lands. A DLPack alias has a storage of its own over another's."""
        layout = layout_of(values)
        is_known = memory.slots or memory.writers or memory.is_from_numpy
        may_be_lent = not is_known and route != "assignment" and is_foreign(memory.storage())
        if may_be_lent and (found := self._ledger.lender(values)):
            lender, shift = found
            return lender, layout._replace(offset=layout.offset + shift // layout.width), "alias"
        return memory, layout, route

    def _meet_slots(self, target: Tensor, memory: Memory, write: Write) -> list[Slot]:
        """Note who has saved the memory, and fingerprint and return the newly threatened slots."""
        newest = memory.newest_slot() if memory.slots else None
        threatened = []
        if newest:
            note_hit(write, newest)
            with plain_dispatch():
                if write.route == "counted" and not memory.shares_counter(target):
                    write.route = "alias"
                threatened = memory.fingerprint_slots()
        if newest and not newest.is_abandoned:
            write.outcome = "saved" if newest.time > self._began else "saved before the check"
        elif memory.last_use > self._began:
            write.outcome = "after backward"
        return threatened

    def _is_unrecorded(
        self,
        target: Tensor,
        memory: Memory,
        route: Route,
        operands: Sequence[Tensor],
        records: bool,
        is_leaf: bool,
    ) -> bool:
        """Tell whether the write changes what is computed, but not what is differentiated."""
        # Most writes are to parameters and plain buffers, which no graph has computed.
        is_in_graph = memory.graph_tensor or (target.requires_grad and not is_leaf)
        may_matter = is_in_graph or records or self.functions_running
        if may_matter and self._changes_graph_unseen(target, memory, route, records):
            return True
        return not records and route == "counted" and any(map(is_computed, operands[1:]))

    def _changes_graph_unseen(
        self, target: Tensor, memory: Memory, route: Route, records: bool
    ) -> bool:
        """Tell whether a graph's tensor changes unrecorded. A recorded write makes it a graph's."""
        base = base_of(target)._cdata
        is_detached = memory.graph_tensor not in (0, base)
        if is_detached and (route == "alias" or has_other_holders(values_of(target))):
            return True
        if records and route == "counted":
            memory.graph_tensor = base
            return False
        return target.requires_grad and (self.functions_running > 0 or is_computed(target))

    def _survey_aliases(
        self,
        memory: Memory,
        write: Write,
        positions: list[FramePosition],
        operands: Sequence[Tensor],
    ) -> None:
        """Find the user's names for the memory, at the first few writes of each site."""
        is_saved = write.hit is not None
        if not ((write.visit.detail or is_saved) and _is_worth_a_survey(write.library)):
            return
        key = (write.visit.site, is_saved)
        if self._surveys[key] < SURVEYS_PER_SITE:
            self._surveys[key] += 1
            # In `x.mul_(x)` the write itself saves what it overwrites.
            uses = sum(self._ledger.known_memory(tensor) is memory for tensor in operands)
            is_for_table = not is_saved and uses < 2
            write.scope = self._scopes.aliases(positions, memory, is_for_table=is_for_table)

    def commit(self, memory: Memory, write: Write) -> None:
        visit = write.visit
        is_new_call = self.latest is None or self.latest.visit is not visit
        memory.last_write = self.latest = write
        self.enter(memory, write)
        if write.hit:
            memory.log(write)
        else:
            memory.history = None
        if memory.is_leaf:
            self.stepped.add(memory)
        if is_new_call and write.library and write.library.is_optimizer:
            self._clones.note_step()
        if self.in_backward:
            self.in_backward.after_write()

    def enter(self, memory: Memory, write: Write) -> None:
        """Note what the table needs to know of a write."""
        visit, site = write.visit, write.visit.site
        if write.outcome not in site.circumstances:
            note(site, write.outcome, write.time, write.hit)
        if memory.writers is None:
            memory.writers = {}
        memory.writers[site] = site.last_write = write.time
        if memory.clones:
            self._clones.note_write(memory, site)
        if visit.detail and len(visit.detail.writes) < MAX_DETAIL:
            visit.detail.writes.append(write)

    def _is_autocasting(self, visit: Visit) -> bool:
        if self._autocast[0] is not visit:  # asked once for a whole step of an optimizer
            self._autocast = (visit, is_inside_autocast())
        return self._autocast[1]


def note(site: Site, circumstance: Circumstance, time: int, saver: Site | None = None) -> None:
    site.circumstances.setdefault(circumstance, Sighting(time, saver))


def note_hit(write: Write, slot: Slot) -> None:
    """Note that a write lands in the memory of a saved tensor."""
    write.hit = slot.visit.site
    if slot.time > slot.memory.last_use:
        write.visit.site.last_early_write = write.time


def _awaits_backward(tensor: Tensor) -> bool:
    """Tell whether a tensor is part of a graph, and no backward was seen to run through it."""
    if not is_computed(tensor):
        return False
    node: Node = base_of(tensor).grad_fn
    record = node.metadata.get(RECORD_KEY)
    return record is None or record.used_by is None


def _is_worth_a_survey(library: Library | None) -> bool:
    """Aliases matter for writes that the user typed or switched on; libraries write a lot."""
    if library is None:
        return True
    return library.module.in_place if library.module else not library.is_optimizer
