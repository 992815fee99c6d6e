"""Findings from the table of PyTorch's rules: a line, the rule's cause, and its advice."""

from __future__ import annotations

from inplace_magic.diagnose.names import Names, library_phrase
from inplace_magic.diagnose.overwrites import line_of
from inplace_magic.diagnose.places import (
    caller_marks,
    iteration_words,
    line_words,
    mark,
    operation_places,
    places,
)
from inplace_magic.model.events import BadWrite, Visit
from inplace_magic.model.torch_errors import SAVES
from inplace_magic.report import Finding, Mark
from inplace_magic.source import expressions


def restriction_finding(bad_write: BadWrite, names: Names, home: str) -> Finding:
    rule = bad_write.restriction
    visit = bad_write.visit if bad_write.visit.site.line else None
    subject = line_words(visit.site, home) if visit else "code that the check did not see"
    message = f"{subject} {rule.deed.format(name=_name(bad_write, names))}"
    is_silent = not rule.phrases
    finding = Finding(rule.kind, "error", "wrong gradient: " * is_silent + message)
    finding.notes = [rule.cause, rule.advice]
    if visit:
        finding.writes = operation_places([(visit.site, bad_write.library)])
        finding.marks = [_blame(bad_write, visit), *caller_marks(visit)]
    if bad_write.origin:
        finding.marks.append(mark(bad_write.origin.site, "cause", rule.origin))
        finding.saves = places([bad_write.origin.site] * (rule.origin == SAVES))
    noticed = bad_write.noticed
    if noticed and not (visit and line_of(noticed.site) == line_of(visit.site)):
        label = "computes the wrong gradient" if is_silent else "raises the error"
        end = mark(noticed.site, "backward", label)
        finding.marks = [
            m for m in finding.marks if m.role != "call" or (m.file, m.line) != (end.file, end.line)
        ]
        finding.marks.append(end)
    finding.marks = [each for each in finding.marks if each.line]
    return finding


def _blame(bad_write: BadWrite, visit: Visit) -> Mark:
    node = visit.site.write_target
    inside = library_phrase(bad_write.library)
    label = "written in place" if node else f"here, inside {inside}" if inside else "here"
    return mark(visit.site, "write", label + iteration_words(visit, None), node)


def _name(bad_write: BadWrite, names: Names) -> str:
    site = bad_write.visit.site
    if node := site.write_target:
        is_data = getattr(node, "attr", None) == "data"
        whole = expressions.receiver(node) if is_data or node is site.node else None
        return f"`{site.document.brief(whole or node)}`"
    if bad_write.memory and (name := names.of_memory(bad_write.memory, bad_write.scope)):
        return f"`{name}`"
    inside = library_phrase(bad_write.library)
    return f"a tensor inside {inside}" if inside else "a tensor"
