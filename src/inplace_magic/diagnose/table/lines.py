"""One row for each of the user's lines: its views, saves and version bumps, and why it works."""

from __future__ import annotations

from inplace_magic.diagnose.names import Names
from inplace_magic.diagnose.overwrites import line_of
from inplace_magic.diagnose.table.explanations import explanations, plain_rebindings
from inplace_magic.diagnose.table.line_facts import LineFacts
from inplace_magic.diagnose.table.verdicts import Verdicts
from inplace_magic.model.events import Site, Visit
from inplace_magic.report import Finding, Line
from inplace_magic.source.document import BYTE_ORDER_MARK, Document


def table_lines(names: Names, home: str, findings: list[Finding]) -> list[Line]:
    trace = names.trace
    by_line: dict[tuple[Document, int], list[Site]] = {}
    for site in trace.sites:
        by_line.setdefault(line_of(site), []).append(site)
    facts, verdicts = LineFacts(names), Verdicts(trace, home, findings)
    lines = {}
    for key, sites in by_line.items():
        first = sites[0]
        line = lines[key] = _blank_line(first.document, first.line, first.function, _runs(sites))
        visits = _examples(sites)
        writes = facts.writes(visits)
        line.views, line.saves = facts.views(visits), facts.saves(visits)
        line.bumps = facts.bumps(writes)
        line.notes = [*explanations(visits), *verdicts.on_clones(sites)]
        line.notes += facts.overwritten_holders(writes, home) or verdicts.on_writes(sites, writes)
    for witness, number, note in plain_rebindings(trace):
        blank = _blank_line(
            witness.document, number, witness.function, lines[line_of(witness)].runs
        )
        lines.setdefault((witness.document, number), blank).notes.append(note)
    documents = list(dict.fromkeys(document for document, _ in lines))
    return [lines[key] for key in sorted(lines, key=lambda k: (documents.index(k[0]), k[1]))]


def _blank_line(document: Document, number: int, function: str, runs: int) -> Line:
    text = document.line_text(number).removeprefix(BYTE_ORDER_MARK)
    indent = len(text) - len(text.lstrip())
    return Line(document.name, number, text.strip(), runs, function=function, indent=indent)


def _runs(sites: list[Site]) -> int:
    """A statement ran as often as its least repeated expression: comprehensions repeat some."""
    by_caller: dict[Site | None, list[int]] = {}
    for site in sites:
        is_inner = site.function.endswith(">") and len(sites) > 1
        if site.is_counted and not is_inner:
            by_caller.setdefault(site.caller, []).append(site.count)
    return max(1, sum(map(min, by_caller.values())))


def _examples(sites: list[Site]) -> list[Visit]:
    """One visit of each expression stands for all: the first of those that did the most."""
    by_node: dict[object, list[Visit]] = {}
    for site in sites:
        by_node.setdefault(site.node, []).extend(site.visits)
    return [max(found, key=_weight) for found in by_node.values() if found]


def _weight(visit: Visit) -> tuple[bool, ...]:
    detail = visit.detail
    if detail is None:
        return ()
    return any(write.hit for write in detail.writes), bool(detail.writes), bool(detail.saves)
