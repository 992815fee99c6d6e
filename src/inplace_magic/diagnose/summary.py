"""Everything that a trace shows, gathered into a report."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from inplace_magic.diagnose.findings import light
from inplace_magic.diagnose.findings.breaches import breach_finding
from inplace_magic.diagnose.findings.refused import refusal_finding
from inplace_magic.diagnose.findings.reuse import carried_note, reuse_finding
from inplace_magic.diagnose.findings.stale import stale_finding, unexplained_finding
from inplace_magic.diagnose.names import Names
from inplace_magic.diagnose.overwrites import Overwrite, find_overwrites, first_of_each
from inplace_magic.diagnose.places import counted, line_words, listed_code, loop_between
from inplace_magic.model.events import BackwardFailure, BadWrite, Trace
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
    names: Names
    home: str
    documents: Callable[[], Iterable[Document]]  # where a distant cause may stand, latest first
    findings: list[tuple[Finding, Fault]] = field(default_factory=list)
    breaches: list[Finding] = field(default_factory=list)  # these have advice, and no rewrite

    def explains(self, error: BaseException | None) -> bool:
        """Whether a finding shows the lines behind this very error."""
        causes = (fault for finding, fault in self.findings if finding.marks)
        messages = [c.failure.message if isinstance(c, Overwrite) else c.message for c in causes]
        messages += [breach.message for breach in self.names.trace.breaches if breach.visit]
        return error is not None and str(error) in filter(None, messages)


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
    plain = (breach for breach in trace.breaches if breach.bad_write is None)
    breaches = (breach_finding(breach, diagnosis.names, home) for breach in plain)
    diagnosis.breaches = first_of_each((finding.message, finding) for finding in breaches)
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
    for breach in trace.breaches:
        if breach.bad_write:
            yield breach_finding(breach, names, home), breach.bad_write
    if trace.bad_write:
        yield refusal_finding(trace.bad_write, names, home, diagnosis.documents()), trace.bad_write


def fill(report: Report, diagnosis: Diagnosis, *, failed: bool) -> None:
    trace = diagnosis.names.trace
    report.findings = diagnosis.breaches + [finding for finding, _ in diagnosis.findings]
    if trace.is_light:
        report.blind_spots = [light.BLIND_SPOT]
        report.advice = [light.ADVICE] * bool(diagnosis.findings)
        return
    report.blind_spots = [words for reason, words in _UNSEEN.items() if reason in trace.unseen]
    for site, name in list(trace.changed_under_hooks.items())[:2]:
        report.blind_spots.append(
            f"The hook or backward of {line_words(site, diagnosis.home)} refers to `{name}`, which "
            "was changed before it ran. If it needs the earlier values, the gradient is wrong."
        )
    if report.findings and failed:
        report.aftermath = _aftermath(diagnosis.names)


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
