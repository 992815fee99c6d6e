"""Judges whether a write was harmless and whether a clone was needless.

A write is harmless if the gradient is that of the computation as written. A clone is needless if
deleting it would change no value, gradient or error of this run.
"""

from __future__ import annotations

import ast
from functools import cached_property

from inplace_magic.diagnose.places import in_short, line_words
from inplace_magic.model.events import Trace
from inplace_magic.model.timeline import Circumstance, CloneUse, Detail, Sighting, Site, Write
from inplace_magic.report import Finding, Note

_CLONE_USES: dict[CloneUse, str] = {
    "protects a save": "stops the write on {writer} from changing what {saver} saved",
    "parts a write": "stops the write on {writer} from changing both the copy and the original",
    "saved apart from NumPy": "stops writes to the NumPy array from changing what {saver} saved",
    "leaves NumPy": "separates a tensor from memory that NumPy, a file or a process can change",
    "leaves the graph": "gives a copy without a gradient, since gradients are switched off here",
    "has its own gradient": "gives a tensor whose gradient or hooks are its own",
    "changes layout": "also changes how the elements lie in memory",
}
_DOUBTS: dict[Circumstance, str] = {
    "kept for backward": "changes what {saver} left for backward to read",
    "in backward": "changes a gradient that PyTorch handed in, and may hand to other code too",
    "in a Function": "PyTorch leaves this write to the Function's own `backward`",
    "unrecorded": "PyTorch does not record this write, so the gradient leaves it out",
}
_BETWEEN_PASSES = "comes between two backward passes through one graph, and may spoil the second"


class Verdicts:
    """Verdicts writes the table's notes on the writes and clones that no finding blames.

    "Harmless" and "needless" are claims about the whole run, so they are made only when the check
    saw all of it and every error has an explanation. Otherwise a note says just what was seen.
    """

    def __init__(self, trace: Trace, home: str, findings: list[Finding]) -> None:
        self._trace = trace
        self._home = home
        self._at_fault = _lines_at_fault(findings)
        self._can_tell = _has_seen_everything(trace, findings)
        self._went_well = not (findings or trace.is_cut_short)

    def on_clones(self, sites: list[Site]) -> list[Note]:
        clones = {site.node: site for site in sites if site.clone_uses is not None}
        return list(dict.fromkeys(filter(None, map(self._on_clone, clones.values()))))

    def on_writes(self, sites: list[Site], writes: list[Write]) -> list[Note]:
        if not writes or (sites[0].document.name, sites[0].line) in self._at_fault:
            return []
        seen = _first_sightings(sites)
        # Only a backward that has run can show that a write did no harm to its graph.
        is_open = max(site.last_early_write for site in sites) > self._trace.last_backward_time
        if "after backward" in seen and self._is_between_passes(sites, seen["after backward"]):
            return [Note("write", _BETWEEN_PASSES)]
        return [self._doubt(seen, writes, is_open) or self._verdict(seen, is_open)]

    def _is_between_passes(self, sites: list[Site], first: Sighting) -> bool:
        """Return whether the line wrote after a graph was freed, and before it was needed again."""
        last = max(site.last_write for site in sites)
        return any(
            freed_by and freed_by.time < last and first.time < failure.began
            for failure in self._trace.failures
            for freed_by in (failure.freed_unseen_by, *(by for _, by in failure.freed))
        )

    def _on_clone(self, site: Site) -> Note | None:
        assert site.node is not None and site.clone_uses is not None
        code = f"`{in_short(site.document, site.node)}`"
        for use, words in _CLONE_USES.items():
            if use in site.clone_uses:
                return Note("clone", f"{code} {self._filled(words, site.clone_uses[use])}")
        if site.clone_uses or not (
            self._can_tell and self._went_well and self._is_only_computed_with(site)
        ):
            return None
        return Note("needless-clone", f"{code} is needless here: this run is the same without it")

    def _is_only_computed_with(self, clone: Site) -> bool:
        """Return whether the run computed with the clone's values and had no other use for it.

        Any other clone may be for something that we do not see, such as a file or a later cell.
        """
        copies = {detail.result.memory for detail in self._trace.details(clone) if detail.result}
        computed_with, placed = self._uses_of_memory
        return bool(copies & computed_with) and not copies & placed

    @cached_property
    def _uses_of_memory(self) -> tuple[set[int], set[int]]:
        """The memories whose values were computed with, and those whose very place mattered."""
        computed_with, placed = set(), set()
        for detail in self._trace.details():
            if detail.born or detail.writes or detail.result is None:
                computed_with |= detail.read
            for view in detail.views:
                is_cast = any(made.dtype != view.source.dtype for made in view.results)
                if is_cast or view.operation == "as_strided":
                    placed.add(view.source.memory)
        return computed_with, placed

    def _doubt(
        self, seen: dict[Circumstance, Sighting], writes: list[Write], is_open: bool
    ) -> Note | None:
        """Return a note on a way in which the write may have changed a gradient unnoticed."""
        trace = self._trace
        is_late = "unrecorded" in seen and 0 < trace.last_backward_time < seen["unrecorded"].time
        if is_late and not is_open:
            del seen["unrecorded"]  # every gradient had been computed by then
        for circumstance, words in _DOUBTS.items():
            if circumstance in seen:
                return Note("write", self._filled(words, seen[circumstance]))
        if any(write.route == "assignment" and self._assigns_graph(write) for write in writes):
            words = "`.data =` takes the values alone: no gradient reaches their source"
            return Note("write", words)
        if "saved before the check" in seen and not trace.backward_passes:
            return Note("write", "a graph from an earlier cell saved it, and may still need it")
        return None

    def _verdict(self, seen: dict[Circumstance, Sighting], is_open: bool) -> Note:
        trace = self._trace
        if "saved" in seen:
            saved = self._filled("{saver} had saved it", seen["saved"])
            if is_open and not trace.is_cut_short:
                return Note("write", f"{saved}, so this matters if a backward follows")
            if self._can_tell and trace.backward_passes and not (trace.failures or is_open):
                return Note("harmless-write", f"harmless: {saved}, but no backward was affected")
            return Note("write", saved)
        if not self._can_tell:
            return Note("write", "nothing that the check saw had saved it")
        if "after backward" in seen:
            return Note("harmless-write", "harmless: backward had already run")
        if "saved before the check" in seen:
            return Note("harmless-write", "harmless: nothing in this run had saved it")
        return Note("harmless-write", "harmless: nothing had saved it")

    def _assigns_graph(self, write: Write) -> bool:
        """Return whether the value of a `.data =` was computed with a graph."""
        statement, detail = write.visit.site.statement, write.visit.detail
        if detail is None or not isinstance(statement, ast.Assign):
            return False
        if tensor := detail.values.get(statement.value):
            return tensor.requires_grad and not tensor.is_plain_leaf
        return statement in self._statements_with_graph

    @cached_property
    def _statements_with_graph(self) -> set[ast.stmt | None]:
        """The statements that added to a graph, themselves or in a function that they called."""
        return {
            level.site.statement
            for site in self._trace.sites
            for visit in site.visits
            if visit.detail and (visit.detail.records or _views_graph(visit.detail))
            for level in visit.chain()
        }

    def _filled(self, words: str, sighting: Sighting) -> str:
        saver, writer = (
            line_words(site, self._home) if site and site.line else "installed code"
            for site in (sighting.saver, sighting.writer)
        )
        return words.format(saver=saver, writer=writer)


def _lines_at_fault(findings: list[Finding]) -> set[tuple[str, int]]:
    blamed = []
    for finding in findings:
        blamed += finding.writes
        if finding.kind == "graph-reused":
            blamed += finding.saves
    return {(place.file, place.line) for place in blamed}


def _has_seen_everything(trace: Trace, findings: list[Finding]) -> bool:
    if trace.unseen or trace.internal_error or trace.has_unread_saves:
        return False
    # Any write may be behind an error that no finding has a line for.
    if not findings:
        return not trace.error
    return all(finding.writes or finding.kind == "graph-reused" for finding in findings)


def _first_sightings(sites: list[Site]) -> dict[Circumstance, Sighting]:
    first: dict[Circumstance, Sighting] = {}
    for site in sites:
        for circumstance, sighting in site.circumstances.items():
            if circumstance not in first or sighting.time < first[circumstance].time:
                first[circumstance] = sighting
    return first


def _views_graph(detail: Detail) -> bool:
    viewed = (view.source for view in detail.views if view.operation != "detach")
    return any(tensor.requires_grad and not tensor.is_parameter for tensor in viewed)
