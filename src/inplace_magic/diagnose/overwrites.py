"""Pairs each stale saved tensor with the writes that made it so, and merges the pairs."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from inplace_magic.diagnose.regions import may_overlap
from inplace_magic.model.events import BackwardFailure, Save, Site, Stale, Write
from inplace_magic.source.document import Document

T = TypeVar("T")
PAIRS_EXAMINED = 200
SHAPE_ONLY = frozenset(
    {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"}
)
_SILENT_WRITES_TRIED = 256


@dataclass(eq=False)
class Pair:
    stale: Stale
    writes: list[Write]  # the first from each site, earliest first


@dataclass(eq=False)
class Overwrite:
    """Stale tensors that share a memory or a writing line: one finding."""

    failure: BackwardFailure
    pairs: list[Pair]

    @property
    def is_silent(self) -> bool:
        return self.pairs[0].stale.silent

    @cached_property
    def saves(self) -> list[Save]:
        """One for each saving operation, whatever the number of iterations."""
        saves = (pair.stale.save for pair in self.pairs)
        return first_of_each(((s.visit.site, s.ordinal), s) for s in saves if s)

    @cached_property
    def writes(self) -> list[Write]:
        """The earliest from each site."""
        writes = sorted((w for pair in self.pairs for w in pair.writes), key=lambda w: w.time)
        return first_of_each((write.visit.site, write) for write in writes)

    @cached_property
    def memories(self) -> set[int]:
        return {pair.stale.memory for pair in self.pairs}


def first_of_each(keyed: Iterable[tuple[Hashable, T]]) -> list[T]:
    first: dict[Hashable, T] = {}
    for key, value in keyed:
        first.setdefault(key, value)
    return list(first.values())


def line_of(site: Site) -> tuple[Document, int]:
    return site.document, site.line


def find_overwrites(failure: BackwardFailure) -> list[Overwrite]:
    by_site: dict[int, dict[Site, list[Write]]] = {}
    for memory, writes in failure.writes.items():
        for write in writes:
            by_site.setdefault(memory, {}).setdefault(write.visit.site, []).append(write)
    ordered = sorted(failure.stale, key=lambda stale: stale.save.time if stale.save else 0)
    pairs = [Pair(stale, _blame(stale, by_site.get(stale.memory, {}))) for stale in ordered]

    leader: dict[Hashable, Hashable] = {}

    def group_of(key: Hashable) -> Hashable:
        while leader.setdefault(key, key) != key:
            leader[key] = leader[leader[key]]
            key = leader[key]
        return key

    for pair in pairs:
        lines: list[Hashable] = [line_of(write.visit.site) for write in pair.writes]
        for key in lines or ["unseen"]:
            leader[group_of(pair.stale.memory)] = group_of(key)
    groups: dict[Hashable, list[Pair]] = {}
    for pair in pairs:
        groups.setdefault(group_of(pair.stale.memory), []).append(pair)
    return [Overwrite(failure, group) for group in groups.values()]


def _blame(stale: Stale, by_site: dict[Site, list[Write]]) -> list[Write]:
    saved_at = stale.save.time if stale.save else 0
    blamed = []
    for site, writes in by_site.items():
        start = bisect(writes, saved_at, key=lambda write: write.time)
        later = (writes[i] for i in range(start, min(len(writes), start + _SILENT_WRITES_TRIED)))
        if site.line and (write := next((w for w in later if _explains(w, stale)), None)):
            blamed.append(write)
    counted = [write for write in blamed if write.route == "counted"]
    return sorted(blamed if stale.silent else counted or blamed, key=lambda write: write.time)


def _explains(write: Write, stale: Stale) -> bool:
    if stale.silent:
        return write.route == "assignment" or may_overlap(write.layout, stale.layout)
    if write.route in ("alias", "assignment", "numpy"):
        return False
    return stale.saved_version <= write.version < stale.version
