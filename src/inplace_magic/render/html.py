"""The report for notebooks. Words and marks carry the meaning, so it survives without styles."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from html import escape
from importlib import resources

from inplace_magic.render import layout
from inplace_magic.report import Finding, Fix, MemoryMap, Report, Row

OPEN_ROWS = 12  # a longer table starts folded
MAX_ALIGNED = 56  # columns; past this a narrow window would wrap the marks away from their code


def as_html(report: Report) -> str:
    parts = [] if report.rank is None else [f"<p><b>rank {report.rank}</b></p>"]
    if verdict := layout.verdict(report):
        parts.append(_card("ok" if verdict[0] == "ok" else "", _labelled(*verdict)))
    parts += [
        _finding(finding, report.file) for finding in report.findings[: layout.SHOWN_FINDINGS]
    ]
    next_step = f"<p>{_prose(report.next_step)}</p>" * bool(report.next_step)
    if report.fix:
        parts.append(_card("fix", _fix("fix", report.fix, report.file) + next_step))
    if report.alternatives:
        choices = (_fix(str(n), fix, report.file) for n, fix in enumerate(report.alternatives, 1))
        heading = _labelled(*layout.choice_heading(report))
        parts.append(_card("", heading + "".join(choices) + next_step * (not report.fix)))
    parts += [_labelled(label, words) for label, words in layout.remarks(report)]
    if report.rows:
        parts.append(_table(report))
    # The two classes keep MathJax from reading dollar signs in the user's code as formulas.
    classes = "inplace-magic tex2jax_ignore mathjax_ignore"
    return f'<style>{_styles()}</style><div class="{classes}">{"".join(parts)}</div>'


@functools.cache
def _styles() -> str:
    text = resources.files(__package__).joinpath("report.css").read_text()
    return re.sub(r"\s+", " ", re.sub(r"/\*.*?\*/", "", text)).strip()


def _plain(text: str) -> str:
    return escape(layout.visible(text))


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", _plain(text))


def _card(kind: str, body: str) -> str:
    return f'<div class="card {kind}">{body}</div>'


def _labelled(label: str, words: str, kind: str = "") -> str:
    return f'<p class="{kind}"><b>{_plain(label)}:</b> {_prose(words)}</p>'


def _line(gutter: str, body: str, kind: str = "") -> str:
    return f'<span class="line {kind}"><span class="number">{gutter}</span>{body}\n</span>'


def _heading(file: str) -> str:
    return _line("     ┌ ", f'<span class="faint">{_plain(file)}</span>')


def _finding(finding: Finding, home: str) -> str:
    body = _labelled(f"{finding.severity}[{finding.kind}]", finding.message, "headline")
    lines = [part for line in layout.excerpt(finding, home) for part in _excerpt_line(line)]
    body += f'<pre class="listing">{"".join(lines)}</pre>' if lines else ""
    body += _memory(finding.memory) if finding.memory else ""
    return _card(finding.severity, body + "".join(f"<p>{_prose(n)}</p>" for n in finding.notes))


def _excerpt_line(line: layout.ExcerptLine) -> Iterator[str]:
    if line.file:
        yield _heading(line.file)
    code = escape(line.text)
    for start, end in [mark.spans[0] for mark in line.underlines if mark.role == "write"][:1]:
        before, marked, after = map(
            escape, (line.text[:start], line.text[start:end], line.text[end:])
        )
        code = f"{before}<mark>{marked}</mark>{after}"
    yield _line(f"{line.number:>4} │ ", code)
    for mark in line.underlines:
        signs = mark.beneath(line.text)
        indent = len(signs) - len(signs.lstrip())
        if len(signs) > MAX_ALIGNED:  # name the code instead of pointing at it
            named = ", ".join(line.text[start:end] for start, end in sorted(mark.spans))
            indent, signs = (
                0,
                f"{signs[-1] * 3} {escape(named)}:" if len(named) < 40 else signs[-1] * 3,
            )
        yield (
            f'<span class="label" style="--hang: {min(indent + 2, 24)}ch">'
            f'<span class="number">     │ </span>'
            f'<span class="{mark.role}">{signs} {_plain(mark.label)}</span>\n</span>'
        )


def _memory(picture: MemoryMap) -> str:
    def cell(sign: str) -> str:
        return f'<span class="cell cell-{sign if sign.isalpha() else "n"}">{sign}</span>'

    grid = "\n".join("".join(map(cell, row)) for row in picture.rows)
    legend = "  ".join(f"{cell(sign)} {word}" for sign, word in layout.map_legend(picture))
    title = _prose(layout.map_title(picture))
    return f'<p>{title}</p><pre class="listing">{grid}</pre><p class="legend">{legend}</p>'


def _fix(label: str, fix: Fix, home: str) -> str:
    lines = []
    for change in fix.sources:
        if heading := layout.change_heading(change, fix, home):
            lines.append(_heading(heading))
        for number, sign, code in layout.diff_lines(change):
            kind = {"+": "added", "-": "removed"}.get(sign, "")
            lines.append(_line(f"{number:>4} {sign} ", escape(code), kind))
    listing = f'<pre class="listing">{"".join(lines)}</pre>'
    if fix.verification:
        words = _prose(fix.verification)
        listing += f"<p><b>✓ {words}</b></p>" if fix.verified else f'<p class="faint">{words}</p>'
    return _labelled(label, layout.fix_words(fix)) + listing


def _table(report: Report) -> str:
    columns = layout.used_columns(report.rows)
    titles = ("line", "code", *(title for _, title in columns))
    rows = ["<tr>" + "".join(f"<th>{title}</th>" for title in titles) + "</tr>"]
    for heading, section in layout.sections(report):
        if heading:
            rows.append(_wide_row(heading, len(columns)))
        rows += [_row(row, layout.row_code(row, section), columns) for row in section]
    folded = "".join(f'<p class="faint">… {_prose(words)}</p>' for words in report.folded)
    state = " open" if len(report.rows) <= OPEN_ROWS else ""
    summary = f"Views, saved tensors and version bumps, line by line ({len(report.rows)})"
    table = f"<table>{''.join(rows)}</table>"
    return f"<details{state}><summary>{summary}</summary>{table}{folded}</details>"


def _row(row: Row, code: str, columns: list[tuple[str, str]]) -> str:
    kind = "blamed" if row.blamed else ""
    cells = f'<td class="number">{"✗ " * row.blamed}{row.place.line}</td>'
    cells += f'<td class="{kind}"><code>{escape(code)}</code></td>'
    for key, _ in columns:
        entries = (f"<code>{_plain(entry)}</code>" for entry in getattr(row, key))
        cells += f"<td>{'<br>'.join(entries)}</td>"
    notes = (_wide_row(f"↳ {note}", len(columns), "note") for note in row.notes)
    return f"<tr>{cells}</tr>{''.join(notes)}"


def _wide_row(words: str, columns: int, kind: str = "") -> str:
    cell = f'<td class="faint" colspan="{columns + 1}">{_prose(words)}</td>'
    return f'<tr class="{kind}"><td></td>{cell}</tr>'
