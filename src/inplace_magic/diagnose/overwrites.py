"""Pairs each stale saved tensor with the writes that made it so, and merges the pairs."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from inplace_magic.diagnose.grouping import first_of_each, grouped
from inplace_magic.diagnose.places import line_of
from inplace_magic.diagnose.regions import may_overlap
from inplace_magic.model.events import BackwardFailure, Stale
from inplace_magic.model.timeline import Save, Site, Write

PAIRS_EXAMINED = 200
SHAPE_ONLY = frozenset(
    {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"}
)
_WRITES_TRIED_PER_SITE = 256


@dataclass(eq=False)
class Pair:
    """A pair holds one stale saved tensor and the writes that are to blame for it."""

    stale: Stale
    writes: list[Write]  # the first from each site, earliest first


@dataclass(eq=False)
class Overwrite:
    """An overwrite is the fault of writing to tensors that backward needs.

    One mistake often spoils many saved tensors: an optimizer's step writes every weight, and a loop
    repeats its write. Pairs that share a memory or a writing line therefore belong to one
    overwrite, which becomes one finding. The pairs are in the order of their saves.
    """

    failure: BackwardFailure
    pairs: list[Pair]

    @property
    def is_silent(self) -> bool:
        return self.pairs[0].stale.silent

    @property
    def count(self) -> int:
        """The number of backward passes that met this fault."""
        repeats = self.failure.repeats
        counts = (repeats[site] for site in map(_site, self.writes) if site in repeats)
        return max(counts, default=self.failure.count)

    @cached_property
    def lead(self) -> Pair:
        """The pair that the finding speaks of: the first whose write was seen, if there is one."""
        return next((pair for pair in self.pairs if pair.writes), self.pairs[0])

    @cached_property
    def saves(self) -> list[Save]:
        """The first save of each saving operation, however often a loop repeated it."""
        saves = (pair.stale.save for pair in self.pairs if pair.stale.save)
        return first_of_each(saves, key=lambda save: (save.visit.site, save.ordinal))

    @cached_property
    def writes(self) -> list[Write]:
        """The earliest write from each site."""
        writes = (write for pair in self.pairs for write in pair.writes)
        return first_of_each(sorted(writes, key=_time), key=_site)

    @cached_property
    def writes_by_line(self) -> list[Write]:
        """The earliest write from each line."""
        return first_of_each(self.writes, key=lambda write: line_of(write.visit.site))

    @cached_property
    def memories(self) -> set[int]:
        return {pair.stale.memory for pair in self.pairs}


def save_time(stale: Stale) -> int:
    """Return when the tensor was saved. A save that was not observed comes before everything."""
    return stale.save.time if stale.save else 0


def find_overwrites(failure: BackwardFailure) -> list[Overwrite]:
    by_memory = {memory: grouped(writes, key=_site) for memory, writes in failure.writes.items()}
    pairs = [
        Pair(stale, _blamed_writes(stale, by_memory.get(stale.memory, {})))
        for stale in sorted(failure.stale, key=save_time)
    ]
    return [Overwrite(failure, group) for group in _connected(pairs)]


def _connected(pairs: list[Pair]) -> list[list[Pair]]:
    """Group the pairs that share a memory or a writing line, directly or through other pairs."""
    leader: dict[Hashable, Hashable] = {}

    def group_of(key: Hashable) -> Hashable:
        while leader.setdefault(key, key) != key:
            leader[key] = leader[leader[key]]
            key = leader[key]
        return key

    for pair in pairs:
        lines: list[Hashable] = [line_of(write.visit.site) for write in pair.writes]
        for line in lines or ["unseen"]:
            leader[group_of(pair.stale.memory)] = group_of(line)
    return list(grouped(pairs, key=lambda pair: group_of(pair.stale.memory)).values())


def _blamed_writes(stale: Stale, by_site: dict[Site, list[Write]]) -> list[Write]:
    firsts = (_first_to_blame(stale, writes) for site, writes in by_site.items() if site.line)
    blamed = sorted(filter(None, firsts), key=_time)
    if stale.silent:
        return blamed
    # PyTorch raised because the version moved, so the writes that moved it come first.
    return [write for write in blamed if write.route == "counted"] or blamed


def _first_to_blame(stale: Stale, writes: list[Write]) -> Write | None:
    start = bisect(writes, save_time(stale), key=_time)
    later = writes[start : start + _WRITES_TRIED_PER_SITE]
    return next((write for write in later if _explains(write, stale)), None)


def _explains(write: Write, stale: Stale) -> bool:
    if stale.silent:
        return write.route == "assignment" or may_overlap(write.layout, stale.layout)
    if write.route in ("alias", "assignment", "numpy"):
        return False
    return stale.saved_version <= write.version < stale.version


def _time(write: Write) -> int:
    return write.time


def _site(write: Write) -> Site:
    return write.visit.site
