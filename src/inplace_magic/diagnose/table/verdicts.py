"""Whether a write was harmless and a clone needless. Without evidence, only what was seen.

A write is harmless if the gradient is that of the computation as written. A clone is needless if
deleting it would change no value, gradient or error of this run.
"""

from __future__ import annotations

import ast
from functools import cached_property

from inplace_magic.diagnose.places import in_short, line_words
from inplace_magic.model.events import Circumstance, CloneUse, Detail, Sighting, Site, Trace, Write
from inplace_magic.report import Finding, Note

_CLONE_USES: dict[CloneUse, str] = {
    "protects a save": "protects what {saver} saved from the write on {writer}",
    "parts a write": "keeps the write on {writer} from reaching both the copy and its source",
    "saved apart from NumPy": "protects what {saver} saved from writes to the NumPy array",
    "leaves NumPy": "parts a tensor from memory that NumPy, a file or another process can change",
    "leaves the graph": "gives a copy without a gradient, since grad mode is off",
    "has its own gradient": "gives a tensor whose gradient or hooks are its own",
    "changes layout": "also changes how the elements lie in memory",
}
_DOUBTS: dict[Circumstance, str] = {
    "kept for backward": "changes what {saver} left for backward to read",
    "in backward": "writes to a gradient that the engine handed in, and may hand to others",
    "in a Function": "autograd leaves this write to the Function's own `backward`",
    "unrecorded": "autograd does not record this write, so the gradient leaves it out",
}
_UNJUDGED = Note("write", "nothing observed had saved it")


class Verdicts:
    def __init__(self, trace: Trace, home: str, findings: list[Finding]) -> None:
        self._trace = trace
        self._home = home
        self._at_fault = {(p.file, p.line) for f in findings for p in f.writes} | {
            (p.file, p.line) for f in findings if f.kind == "graph-reused" for p in f.saves
        }
        is_blind = trace.unseen or trace.internal_error or trace.has_unread_saves
        # Any write may be behind an error that no finding has a line for.
        is_unexplained = any(not f.writes and f.kind != "graph-reused" for f in findings)
        self._can_tell = not (is_blind or is_unexplained or (trace.error and not findings))
        self._went_well = not (findings or trace.is_cut_short)

    def on_clones(self, sites: list[Site]) -> list[Note]:
        clones = {site.node: site for site in sites if site.clone_uses is not None}
        return list(dict.fromkeys(filter(None, map(self._on_clone, clones.values()))))

    def on_writes(self, sites: list[Site], writes: list[Write]) -> list[Note]:
        if not writes or (sites[0].document.name, sites[0].line) in self._at_fault:
            return []
        seen: dict[Circumstance, Sighting] = {}
        for site in sites:
            for circumstance, sighting in site.circumstances.items():
                seen[circumstance] = min(seen.get(circumstance, sighting), sighting, key=_time)
        return [self._doubt(seen, writes) or self._verdict(seen)]

    def _on_clone(self, site: Site) -> Note | None:
        assert site.node is not None and site.clone_uses is not None
        code = f"`{in_short(site.document, site.node)}`"
        for use, words in _CLONE_USES.items():
            if use in site.clone_uses:
                return Note("clone", f"{code} {self._filled(words, site.clone_uses[use])}")
        if site.clone_uses or not (self._can_tell and self._went_well):
            return None
        copies = {detail.result.memory for detail in self._trace.details(site) if detail.result}
        computed_with, placed = self._uses_of_memory
        if copies.isdisjoint(computed_with) or copies & placed:
            return None  # it is for something that we do not see, such as a file or a later cell
        return Note("needless-clone", f"{code} is needless here: this run is the same without it")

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

    def _doubt(self, seen: dict[Circumstance, Sighting], writes: list[Write]) -> Note | None:
        trace = self._trace
        if "unrecorded" in seen and 0 < trace.last_backward_time < seen["unrecorded"].time:
            del seen["unrecorded"]  # every gradient had been computed by then
        for circumstance, words in _DOUBTS.items():
            if circumstance in seen:
                return Note("write", self._filled(words, seen[circumstance]))
        if any(write.route == "assignment" and self._assigns_graph(write) for write in writes):
            return Note(
                "write", "`.data =` takes the values alone: no gradient reaches their source"
            )
        if "saved before the check" in seen and not trace.backward_passes:
            return Note("write", "a graph from an earlier cell saved it, and may still need it")
        return None

    def _verdict(self, seen: dict[Circumstance, Sighting]) -> Note:
        trace = self._trace
        if "saved" in seen:
            words = self._filled("depended on this change to what {saver} saved", seen["saved"])
            if self._can_tell and trace.backward_passes and not trace.failures:
                return Note("harmless-write", f"harmless: no later backward {words}")
            return Note("write", self._filled("{saver} had saved this memory", seen["saved"]))
        if not self._can_tell:
            return _UNJUDGED
        if "after backward" in seen:
            return Note("harmless-write", "harmless: backward had already run")
        scope = " in this run" * ("saved before the check" in seen)
        return Note("harmless-write", f"harmless: nothing{scope} had saved it")

    def _assigns_graph(self, write: Write) -> bool:
        """Whether the value of a `.data =` was computed with a graph."""
        statement, detail = write.visit.site.statement, write.visit.detail
        value = statement.value if isinstance(statement, ast.Assign) else None
        if detail is None or value is None:
            return False
        if tensor := detail.values.get(value):
            return tensor.requires_grad and not tensor.is_plain_leaf
        callers = (
            caller.site.statement
            for site in self._trace.sites
            for visit in site.visits
            if visit.detail and (visit.detail.records or _views_graph(visit.detail))
            for caller in visit.chain()
        )
        return statement in callers

    def _filled(self, words: str, sighting: Sighting) -> str:
        saver, writer = (
            line_words(site, self._home) if site and site.line else "installed code"
            for site in (sighting.saver, sighting.writer)
        )
        return words.format(saver=saver, writer=writer)


def _views_graph(detail: Detail) -> bool:
    views = (view for view in detail.views if view.operation != "detach")
    return any(v.source.requires_grad and not v.source.is_parameter for v in views)


def _time(sighting: Sighting) -> int:
    return sighting.time
