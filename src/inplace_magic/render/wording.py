"""The sentences that text and HTML put around findings and fixes."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.render.layout import Style
from inplace_magic.report import EditedSource, Finding, Fix, Report
from inplace_magic.words import counted

SHOWN_FINDINGS = 5
LABEL_STYLES: dict[str, Style] = {"error": "bad", "warning": "caution", "ok": "good", "fix": "good"}


def title(finding: Finding) -> str:
    return f"{finding.severity}[{finding.kind}]"


def label_style(label: str) -> Style:
    return LABEL_STYLES.get(label.partition("[")[0], "strong")


def source_heading(source: EditedSource, fix: Fix, home: str) -> str | None:
    """Name the edited source, unless the fix edits only the checked cell or script."""
    return None if source.file == home and len(fix.sources) == 1 else source.file


def fix_words(fix: Fix) -> str:
    condition = f"{fix.when}: " if fix.when else ""
    return f"{condition}{fix.summary}. {fix.effect}".rstrip()


def choice_heading(report: Report) -> tuple[str, str]:
    """Return the label and words that stand above the numbered alternatives."""
    if report.fix:
        return "or", ""
    return "choose", report.question or "the right rewrite depends on what you meant."


def remarks(report: Report) -> Iterator[tuple[str, str]]:
    if (hidden := len(report.findings) - SHOWN_FINDINGS) > 0:
        yield "more", f"{hidden} further findings are in the report's JSON."
    yield from (("what to do", words) for words in report.advice)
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
