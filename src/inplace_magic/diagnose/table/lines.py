"""Builds the row of each line: its views, saves and version bumps, and notes on why it works."""

from __future__ import annotations

from inplace_magic.diagnose.grouping import grouped
from inplace_magic.diagnose.names import Names
from inplace_magic.diagnose.places import is_anonymous, line_of
from inplace_magic.diagnose.table.explanations import explanations, plain_rebindings
from inplace_magic.diagnose.table.line_facts import LineFacts
from inplace_magic.diagnose.table.verdicts import Verdicts
from inplace_magic.model.timeline import Site, Visit
from inplace_magic.report import Finding, Line
from inplace_magic.source.document import BYTE_ORDER_MARK, Document


def table_lines(names: Names, home: str, findings: list[Finding]) -> list[Line]:
    trace = names.trace
    facts, verdicts = LineFacts(names), Verdicts(trace, home, findings)
    lines = {
        at: _filled_line(sites, facts, verdicts, home)
        for at, sites in grouped(trace.sites, key=line_of).items()
    }
    # That a backward pass saves nothing goes without saying.
    for at in lines.keys() & {line_of(backward.visit.site) for backward in trace.backwards}:
        lines[at].notes = [note for note in lines[at].notes if note.kind != "saves-nothing"]
    # A plain `y = x` runs no operation, so its line may have no row yet.
    for witness, number, note in plain_rebindings(trace):
        runs = lines[line_of(witness)].runs
        blank = _blank_line(witness.document, number, witness.function, runs)
        lines.setdefault((witness.document, number), blank).notes.append(note)
    by_document = grouped(lines, key=lambda at: at[0]).values()
    return [lines[at] for keys in by_document for at in sorted(keys, key=lambda at: at[1])]


def _filled_line(sites: list[Site], facts: LineFacts, verdicts: Verdicts, home: str) -> Line:
    first, visits = sites[0], _examples(sites)
    writes = facts.writes(visits)
    line = _blank_line(first.document, first.line, first.function, _runs(sites))
    line.statement = _long_statement(first)
    line.views = facts.views(visits)
    line.saves = facts.saves(visits)
    line.bumps = facts.bumps(writes)
    line.notes = [*explanations(visits), *verdicts.on_clones(sites)]
    line.notes += facts.overwritten_holders(writes, home) or verdicts.on_writes(sites, writes)
    return line


def _long_statement(site: Site) -> str:
    """Return a statement of several lines on one. For a block, that is its header."""
    statement = site.statement
    if statement is None or statement.lineno == statement.end_lineno:
        return ""
    is_header_whole = site.document.line_text(site.line).partition("#")[0].rstrip().endswith(":")
    return "" if is_header_whole else site.document.brief(statement)


def _blank_line(document: Document, number: int, function: str, runs: int) -> Line:
    text = document.line_text(number).removeprefix(BYTE_ORDER_MARK)
    indent = len(text) - len(text.lstrip())
    return Line(document.name, number, text.strip(), runs, function=function, indent=indent)


def _runs(sites: list[Site]) -> int:
    """Count a statement's runs by its least repeated expression, as comprehensions repeat some."""
    counted = [site for site in sites if site.is_counted]
    if len(sites) > 1:
        counted = [site for site in counted if not is_anonymous(site)]
    by_caller = grouped(counted, key=lambda site: site.caller).values()
    return max(1, sum(min(site.count for site in group) for group in by_caller))


def _examples(sites: list[Site]) -> list[Visit]:
    """Choose one visit of each expression to stand for all: the first that did the most."""
    examples = []
    for alike in grouped(sites, key=lambda site: site.node).values():
        if visits := [visit for site in alike for visit in site.visits]:
            examples.append(max(visits, key=_weight))
    return examples


def _weight(visit: Visit) -> tuple[bool, ...]:
    detail = visit.detail
    if detail is None:
        return ()
    return any(write.hit for write in detail.writes), bool(detail.writes), bool(detail.saves)
