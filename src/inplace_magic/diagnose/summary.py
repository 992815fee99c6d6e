"""Everything that a trace shows, gathered into a report."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from inplace_magic.diagnose.findings import light
from inplace_magic.diagnose.findings.bad_writes import restriction_finding
from inplace_magic.diagnose.findings.refused import refusal_finding
from inplace_magic.diagnose.findings.reuse import carried_note, reuse_finding
from inplace_magic.diagnose.findings.stale import stale_finding, unexplained_finding
from inplace_magic.diagnose.names import Names
from inplace_magic.diagnose.overwrites import Overwrite, find_overwrites, first_of_each
from inplace_magic.diagnose.places import counted, line_words, listed_code, loop_between
from inplace_magic.model.events import NOT_SEEN, BackwardFailure, BadWrite, Trace
from inplace_magic.report import Finding, Report
from inplace_magic.source.document import Document

Fault = Overwrite | BackwardFailure | BadWrite

_UNSEEN = {
    "thread": "Code ran in another thread, which the check does not observe.",
    "process": "Code ran in another process, which the check does not observe.",
    "compiled": "Compiled code ran. Writes inside its kernels are not observed.",
    "graph": "A backward used saved tensors that the check could not follow: from an unchecked "
    "cell, another thread or a `torch.func` transform.",
    "old torch": "Before torch 2.11, such tensors cannot be read even when PyTorch raises.",
}


@dataclass
class Diagnosis:
    """A diagnosis holds the findings of one trace, each with the fault that it describes."""

    names: Names
    home: str
    documents: Callable[[], Iterable[Document]]  # where a distant origin may stand, latest first
    findings: list[tuple[Finding, Fault]] = field(default_factory=list)
    without_rules: list[Finding] = field(default_factory=list)  # these carry their own advice

    @property
    def all_findings(self) -> list[Finding]:
        return [*self.without_rules, *(finding for finding, _ in self.findings)]

    def explains(self, error: BaseException | None) -> bool:
        """Return whether a finding shows the lines behind this very error."""
        faults = (fault for finding, fault in self.findings if finding.marks)
        messages = [f.failure.message if isinstance(f, Overwrite) else f.message for f in faults]
        for bad_write in self.names.trace.bad_writes:
            if not bad_write.restriction.needs_target and bad_write.visit is not NOT_SEEN:
                messages.append(bad_write.message)
        return error is not None and str(error) in filter(None, messages)

    def advice(self) -> list[str]:
        """Return the advice of a light check, which asks no rewrite rule."""
        return [light.ADVICE] if self.names.trace.is_light and self.findings else []

    def blind_spots(self) -> list[str]:
        trace = self.names.trace
        if trace.is_light:
            return [light.BLIND_SPOT]
        spots = [words for reason, words in _UNSEEN.items() if reason in trace.unseen]
        for site, name in list(trace.changed_under_hooks.items())[:2]:
            spots.append(
                f"The hook or backward of {line_words(site, self.home)} refers to `{name}`, which "
                "was changed before it ran. If it needs the earlier values, the gradient is wrong."
            )
        return spots

    def aftermath(self) -> list[str]:
        """Say what the run had already changed. That matters only if it then failed."""
        if self.names.trace.is_light or not self.all_findings:
            return []
        return _aftermath(self.names)


def diagnose(trace: Trace, home: str, cells: Callable[[], Iterable[Document]]) -> Diagnosis:
    def documents() -> Iterable[Document]:
        yield from dict.fromkeys(site.document for site in trace.sites)
        yield from cells()

    diagnosis = Diagnosis(Names(trace), home, documents)
    seen = set()
    for finding, fault in _findings(trace, diagnosis):
        key = (finding.kind, finding.severity, *finding.writes, None, *finding.saves)
        if key not in seen:  # a loop that catches the error meets it in every pass
            seen.add(key)
            diagnosis.findings.append((finding, fault))
    diagnosis.findings.sort(key=lambda found: found[0].severity != "error")
    plain = (each for each in trace.bad_writes if not each.has_rules)
    worded = (restriction_finding(each, diagnosis.names, home) for each in plain)
    diagnosis.without_rules = first_of_each((finding.message, finding) for finding in worded)
    return diagnosis


def _findings(trace: Trace, diagnosis: Diagnosis) -> Iterable[tuple[Finding, Fault]]:
    names, home = diagnosis.names, diagnosis.home
    for failure in trace.failures:
        if trace.is_light:
            yield from light.findings(failure, names, home)
            continue
        if failure.raised == "freed":
            yield reuse_finding(failure, home), failure
        elif not failure.stale:
            yield unexplained_finding(failure), failure
        for overwrite in find_overwrites(failure):
            finding = stale_finding(overwrite, names, home)
            now = failure.backward
            if now and any(loop_between(s.used_by.visit, now.visit) for s in failure.joins):
                finding.notes += carried_note(failure)
            yield finding, overwrite
    for bad_write in [each for each in trace.bad_writes if each.has_rules][-1:]:
        if bad_write.restriction.needs_target:
            yield refusal_finding(bad_write, names, home, diagnosis.documents()), bad_write
        else:
            yield restriction_finding(bad_write, names, home), bad_write


def fill(report: Report, diagnosis: Diagnosis, *, failed: bool) -> None:
    report.findings, report.advice = diagnosis.all_findings, diagnosis.advice()
    report.blind_spots = diagnosis.blind_spots()
    report.aftermath = diagnosis.aftermath() if failed else []


def _aftermath(names: Names) -> list[str]:
    def some(memories: set[int], noun: str) -> str:
        found = (names.of_memory(memory, names.trace.scope) for memory in sorted(memories))
        known = [name for name in found if name]
        is_named = len(known) == len(memories)
        return listed_code(known, 2) if is_named else counted(len(memories), noun)

    lines = []
    if accumulated := names.trace.accumulated:
        lines.append(f"This run already added to the `.grad` of {some(accumulated, 'tensor')}.")
    if stepped := names.trace.stepped:
        lines.append(f"This run already updated {some(stepped, 'parameter')}.")
    return lines
