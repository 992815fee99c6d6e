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
from inplace_magic.model.events import Breach, Visit
from inplace_magic.model.torch_errors import SAVES
from inplace_magic.report import Finding, Mark
from inplace_magic.source import expressions


def breach_finding(breach: Breach, names: Names, home: str) -> Finding:
    rule = breach.rule
    visit = breach.visit if breach.visit and breach.visit.site.line else None
    subject = line_words(visit.site, home) if visit else "code that the check did not see"
    message = f"{subject} {rule.deed.format(name=_name(breach, names))}"
    is_silent = not rule.phrases
    finding = Finding(rule.kind, "error", "wrong gradient: " * is_silent + message)
    finding.notes = [rule.cause, rule.advice]
    if visit:
        finding.writes = operation_places([(visit.site, breach.library)])
        finding.marks = [_blame(breach, visit), *caller_marks(visit)]
    if breach.origin:
        finding.marks.append(mark(breach.origin.site, "cause", rule.origin))
        finding.saves = places([breach.origin.site] * (rule.origin == SAVES))
    noticed = breach.noticed
    if noticed and not (visit and line_of(noticed.site) == line_of(visit.site)):
        label = "computes the wrong gradient" if is_silent else "raises the error"
        end = mark(noticed.site, "backward", label)
        finding.marks = [
            m for m in finding.marks if m.role != "call" or (m.file, m.line) != (end.file, end.line)
        ]
        finding.marks.append(end)
    finding.marks = [each for each in finding.marks if each.line]
    return finding


def _blame(breach: Breach, visit: Visit) -> Mark:
    node = visit.site.write_target
    inside = library_phrase(breach.library)
    label = "written in place" if node else f"here, inside {inside}" if inside else "here"
    return mark(visit.site, "write", label + iteration_words(visit, None), node)


def _name(breach: Breach, names: Names) -> str:
    site = breach.visit.site if breach.visit else None
    if site and (node := site.write_target):
        is_data = getattr(node, "attr", None) == "data"
        whole = expressions.receiver(node) if is_data or node is site.node else None
        return f"`{site.document.brief(whole or node)}`"
    if breach.memory and (name := names.of_memory(breach.memory, breach.scope)):
        return f"`{name}`"
    inside = library_phrase(breach.library)
    return f"a tensor inside {inside}" if inside else "a tensor"
