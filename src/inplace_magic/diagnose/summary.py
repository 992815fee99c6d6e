"""Gathers everything that a trace shows into one diagnosis."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from inplace_magic.diagnose.findings import light
from inplace_magic.diagnose.findings.bad_writes import restriction_finding, target_finding
from inplace_magic.diagnose.findings.reuse import reuse_finding
from inplace_magic.diagnose.findings.stale import stale_finding, unexplained_finding
from inplace_magic.diagnose.grouping import first_of_each
from inplace_magic.diagnose.lending import lending_notes
from inplace_magic.diagnose.names import Names
from inplace_magic.diagnose.overwrites import Overwrite, find_overwrites
from inplace_magic.diagnose.places import line_words
from inplace_magic.model.events import BackwardFailure, BadWrite, Trace
from inplace_magic.model.timeline import NOT_SEEN
from inplace_magic.report import Finding
from inplace_magic.source.document import Document
from inplace_magic.words import counted, listed_code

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
    """A diagnosis holds the findings of one trace, each with the fault that it describes.

    The report shows the findings, and the rewrite rules read the faults behind them. `home` is the
    name of the checked cell or script, whose lines are called by their number alone.
    """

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
        messages = [
            fault.failure.message if isinstance(fault, Overwrite) else fault.message
            for fault in faults
        ]
        for bad_write in self.names.trace.bad_writes:
            if not bad_write.restriction.needs_target and bad_write.visit is not NOT_SEEN:
                messages.append(bad_write.message)
        return error is not None and str(error) in filter(None, messages)

    def advice(self) -> list[str]:
        """Return the advice of a light check, which asks no rewrite rule."""
        return [light.ADVICE] if self.names.trace.is_light and self.findings else []

    def lending_notes(self) -> list[str]:
        """Say what a check that kept going got past, at what cost, and where it could not."""
        return lending_notes(self.names.trace, self.home)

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
    """Word the faults of a trace. `cells` gives the earlier cells, the latest first."""

    def documents() -> Iterable[Document]:
        yield from dict.fromkeys(site.document for site in trace.sites)
        yield from cells()

    diagnosis = Diagnosis(Names(trace), home, documents)
    # A loop that catches the error meets the same fault in every pass.
    distinct = first_of_each(_findings(diagnosis), key=lambda found: _identity(found[0]))
    if trace.lending:
        distinct = _without_repeats(distinct)
    diagnosis.findings = sorted(distinct, key=lambda found: found[0].severity != "error")
    without_rules = (
        restriction_finding(bad_write, diagnosis.names, home)
        for bad_write in trace.bad_writes
        if not bad_write.has_rules
    )
    diagnosis.without_rules = first_of_each(without_rules, key=lambda finding: finding.message)
    return diagnosis


def _identity(finding: Finding) -> tuple[object, ...]:
    return finding.kind, finding.severity, tuple(finding.writes), tuple(finding.saves)


def _without_repeats(findings: list[tuple[Finding, Fault]]) -> list[tuple[Finding, Fault]]:
    """List a fault once, even if it spoiled more or had more writers when it came again.

    Two findings are of one fault if they share a save, and one has all the writes of the other.
    The one with more writes stays, or else the first.
    """
    by_pair: defaultdict[object, list[Finding]] = defaultdict(list)
    staying = set()
    for finding, _ in sorted(findings, key=lambda found: -len(found[0].writes)):
        writes = set(finding.writes)
        pairs = [(finding.kind, write, save) for write in writes for save in finding.saves]
        if not any(writes <= set(other.writes) for pair in pairs for other in by_pair[pair]):
            staying.add(id(finding))
            for pair in pairs:
                by_pair[pair].append(finding)
    return [found for found in findings if id(found[0]) in staying]


def _findings(diagnosis: Diagnosis) -> Iterable[tuple[Finding, Fault]]:
    names, home, trace = diagnosis.names, diagnosis.home, diagnosis.names.trace
    failure_findings = light.findings if trace.is_light else _failure_findings
    for failure in trace.failures:
        yield from failure_findings(failure, names, home)
    if with_rules := [bad_write for bad_write in trace.bad_writes if bad_write.has_rules]:
        last = with_rules[-1]
        if last.restriction.needs_target:
            yield target_finding(last, names, home, diagnosis.documents()), last
        else:
            yield restriction_finding(last, names, home), last


def _failure_findings(
    failure: BackwardFailure, names: Names, home: str
) -> Iterable[tuple[Finding, Fault]]:
    if failure.raised == "freed":
        yield reuse_finding(failure, home), failure
    elif not failure.stale:
        yield unexplained_finding(failure), failure
    for overwrite in find_overwrites(failure):
        yield stale_finding(overwrite, names, home), overwrite


def _aftermath(names: Names) -> list[str]:
    def named_or_counted(memories: set[int], noun: str) -> str:
        found = (names.of_memory(memory, names.trace.scope) for memory in sorted(memories))
        known = [name for name in found if name]
        is_named = len(known) == len(memories)
        return listed_code(known, 2) if is_named else counted(len(memories), noun)

    lines = []
    if accumulated := names.trace.accumulated:
        tensors = named_or_counted(accumulated, "tensor")
        lines.append(f"This run already added to the `.grad` of {tensors}.")
    if stepped := names.trace.stepped:
        lines.append(f"This run already updated {named_or_counted(stepped, 'parameter')}.")
    return lines
