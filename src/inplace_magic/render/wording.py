"""The sentences that text and HTML put around findings and fixes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from inplace_magic.render.layout import Style
from inplace_magic.report import EditedSource, Finding, Fix, Report
from inplace_magic.words import counted, in_bytes

SHOWN_FINDINGS = 5
SHORT_NOTE = 100  # characters; a shorter note is a fact of its finding, and not a lesson
LABEL_STYLES: dict[str, Style] = {
    "error": "bad",
    "warning": "caution",
    "ok": "good",
    "fix": "good",
    "partial fix": "good",
}


def title(finding: Finding) -> str:
    return f"{finding.severity}[{finding.kind}]"


def shown_findings(report: Report) -> list[Finding]:
    """Return the first few findings. What one of them has explained, the next does not repeat."""
    shown: list[Finding] = []
    said: set[str] = set()
    for finding in report.findings[:SHOWN_FINDINGS]:
        notes = [note for note in finding.notes if note not in said or len(note) < SHORT_NOTE]
        shown.append(replace(finding, notes=notes))
        said.update(finding.notes)
    return shown


def label_style(label: str) -> Style:
    return LABEL_STYLES.get(label.partition("[")[0], "strong")


def source_heading(source: EditedSource, fix: Fix, home: str) -> str | None:
    """Name the edited source, unless the fix edits only the checked cell or script."""
    return None if source.file == home and len(fix.sources) == 1 else source.file


class Offer(NamedTuple):
    """An offer is a labelled paragraph, with the rewrite that it speaks of if there is one."""

    label: str  # a word, or the number of a choice
    words: str
    fix: Fix | None = None


def offers(report: Report) -> Iterator[list[Offer]]:
    """Yield the fix, and then the choices."""
    if report.fix:
        yield [Offer("fix", _fix_words(report.fix), report.fix)]
    elif fix := report.partial_fix:
        share = f"It mends {len(fix.mends)} of the {len(report.findings)} faults."
        yield [Offer("partial fix", f"{_fix_words(fix)} {share}", fix)]
    if report.alternatives:
        yield _choices(report)


def _choices(report: Report) -> list[Offer]:
    """Number the choices if there are several. A single one is not called a choice."""
    question = report.question or "the run does not show what you meant."
    first, *others = report.alternatives
    if not others:
        only = Offer("or" if report.fix else "possible fix", _fix_words(first), first)
        return [only] if report.fix else [Offer("it depends", question), only]
    numbered = enumerate(report.alternatives, 1)
    opening = Offer("or", "") if report.fix else Offer("choose", question)
    return [opening, *(Offer(str(number), _fix_words(fix), fix) for number, fix in numbered)]


def _fix_words(fix: Fix) -> str:
    condition = f"{fix.when}: " if fix.when else ""
    cost = f"It copies {in_bytes(fix.copied_bytes)} each time." if fix.copied_bytes else ""
    return " ".join(filter(None, [f"{condition}{fix.summary}.", fix.effect, cost]))


def fix_notes(fix: Fix) -> Iterator[tuple[str, Style]]:
    """Yield what stands under a rewrite's code: what it assumes, and how its trial went."""
    yield from ((sentence, "caution") for sentence in fix.assumes)
    if fix.verification:
        yield fix.verification, "good" if fix.verified else ""


def remarks(report: Report) -> Iterator[tuple[str, str]]:
    if (hidden := len(report.findings) - SHOWN_FINDINGS) > 0:
        yield "more", f"{hidden} further findings are in the report's JSON."
    yield from (
        ("note" if report.fix or report.alternatives else "what to do", words)
        for words in report.advice
    )
    if report.lending:
        yield "kept going", " ".join(report.lending)
    if report.aftermath:
        yield "left behind", " ".join(report.aftermath)
    if report.blind_spots:
        yield "not observed", " ".join(report.blind_spots)


def verdict(report: Report) -> tuple[str, str] | None:
    """Return the label and words that open a report with no finding."""
    if report.findings:
        return None
    seen = counted(report.operations, "in-place write" if report.is_light else "tensor operation")
    if report.backward_passes:
        seen += f" and {counted(report.backward_passes, 'backward pass', 'backward passes')}"
    else:
        seen += ", with no backward"
    if report.stopped_by:  # perhaps by an in-place error that we do not know, so deny nothing
        return "stopped", f"{report.stopped_by} ended the run after {seen}. No finding explains it."
    if report.blind_spots:
        return "partly checked", f"no finding in {seen}."
    if not report.operations:
        return "nothing to check", "no tensor operation was observed."
    return "ok", f"no in-place fault in {seen}."
