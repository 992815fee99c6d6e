"""Whether a write was harmless and a clone needless. Without evidence, only what was seen."""

from __future__ import annotations

from inplace_magic.diagnose.places import line_words
from inplace_magic.events import Site, Trace, Write
from inplace_magic.report import Finding, Note


class Verdicts:
    def __init__(self, trace: Trace, home: str, findings: list[Finding]) -> None:
        self._trace = trace
        self._home = home
        self._blamed = {(p.file, p.line) for finding in findings for p in finding.writes}

    def on_clones(self, sites: list[Site]) -> list[Note]:
        notes = []
        for site in sites:
            if site.protected and site.node:
                code = site.document.brief(site.node)
                saver, writer = (line_words(each, self._home) for each in site.protected)
                words = f"`{code}` protects what {saver} saved from the write on {writer}"
                notes.append(Note("clone", words))
        return list(dict.fromkeys(notes))

    def on_writes(self, sites: list[Site], writes: list[Write]) -> list[Note]:
        trace = self._trace
        if not writes or (sites[0].document.name, sites[0].line) in self._blamed:
            return []
        outcomes = set().union(*(site.write_outcomes for site in sites))
        if "hit" in outcomes:
            hit = next((write for write in writes if write.hit), None)
            saver = line_words(hit.hit, self._home) if hit and hit.hit else "an earlier line"
            if any(failure.raised for failure in trace.failures) or not trace.backward_passes:
                return [Note("write", f"no backward has needed what {saver} saved so far")]
            return [Note("harmless-write", f"harmless: backward never needed what {saver} saved")]
        if "after backward" in outcomes:
            return [Note("harmless-write", "harmless: backward had already run")]
        if trace.unseen or trace.internal_error:
            return [Note("write", "nothing observed had saved it")]
        return [Note("harmless-write", "harmless: nothing had saved it")]
