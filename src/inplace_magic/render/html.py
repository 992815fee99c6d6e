"""Draws the report as HTML, for notebooks.

Notebooks that are untrusted or exported lose styles, and print most tags as text. So this uses
only tags that survive, with styles inline, and reads well without any of those styles.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from html import escape

from inplace_magic.render import wording
from inplace_magic.render.diff import SIGN_STYLES, Replacement, numbered, replacements
from inplace_magic.render.excerpt import excerpt, map_rows, map_title
from inplace_magic.render.layout import GUTTER_WIDTH, Piece, Row, Style, heading, visible, width_of
from inplace_magic.render.table import Table, code_rows, fact_rows
from inplace_magic.report import Finding, Fix, Report

WIDTH = 66  # columns that fit a 700 px window; without styles a browser would break inside names
COLUMN_EM = 0.61  # an untrusted notebook drops lengths in `ch`
CODE_PX = 13
SCROLLED_ROWS = 60


def _tint(colour: str, percent: int, base: str = "currentColor") -> str:
    """Mix a colour with the page's own text colour, so that it suits light and dark themes."""
    return f"color-mix(in srgb,{colour} {percent}%,{base})"


_COLOURS: dict[Style, str] = {
    "faint": _tint("currentColor", 76, "transparent"),
    "bad": _tint("#ff3b3b", 68),
    "good": _tint("#12a150", 64),
    "save": _tint("#1f8fff", 64),
    "caution": _tint("#e08a00", 58),
}
_BACKGROUNDS: dict[Style, str] = {
    "added": "rgba(18,161,80,0.16)",
    "removed": "rgba(255,59,59,0.12)",
}
_BORDER = "rgba(128,128,128,0.25)"
_LISTING = "margin:4px 0;padding:0;border:0;background:none;color:inherit;"
_LISTED_CODE = (
    f"display:block;padding:0;background:none;color:inherit;font-size:{CODE_PX}px;line-height:1.4;"
    "white-space:pre-wrap;word-break:normal"
)
_CODE = f"color:inherit;padding:0 2px;background:{_tint('currentColor', 7, 'transparent')}"
_TABLE_ROW = f"display:block;border-top:1px solid {_BORDER}"
_COLUMN = "display:inline-block;vertical-align:top;max-width:100%"
_UNSELECTABLE = "-webkit-user-select:none;user-select:none;"


def as_html(report: Report) -> str:
    parts = [] if report.rank is None else [f"<div><b>rank {report.rank}</b></div>"]
    if verdict := wording.verdict(report):
        parts.append(_card(verdict[0], _labelled(*verdict)))
    parts += [_finding(found, report.file) for found in report.findings[: wording.SHOWN_FINDINGS]]
    parts += _rewrites(report)
    parts += [_labelled(label, words) for label, words in wording.remarks(report)]
    if report.lines:
        parts.append(_table(Table(report)))
    # The two classes keep MathJax from reading dollar signs in the user's code as formulas.
    classes = "inplace-magic tex2jax_ignore mathjax_ignore"
    style = "width:100%;font-size:14px;line-height:1.45;overflow-wrap:anywhere"
    return f'<div class="{classes}" style="{style}">{"".join(parts)}</div>'


def _rewrites(report: Report) -> Iterator[str]:
    """Yield the fix and the choices. How to apply one is said under whichever comes first."""
    next_step = _paragraph(report.next_step) if report.next_step else ""
    if report.fix:
        yield _card("fix", _fix("fix", report.fix, report.file) + next_step)
        next_step = ""
    if report.alternatives:
        question = _labelled(*wording.choice_heading(report))
        numbered_choices = enumerate(report.alternatives, 1)
        choices = "".join(_fix(str(number), fix, report.file) for number, fix in numbered_choices)
        yield _card("", question + choices + next_step)


def _styled(html: str, style: Style) -> str:
    if style in ("strong", "bad", "good"):
        html = f"<b>{html}</b>"
    if style in _BACKGROUNDS:
        return f'<span style="background:{_BACKGROUNDS[style]}">{html}</span>'
    return f'<span style="color:{_COLOURS[style]}">{html}</span>' if style in _COLOURS else html


def _paragraph(words: str, style: Style = "", label: str = "") -> str:
    prose = re.sub(r"`([^`]+)`", rf'<code style="{_CODE}">\1</code>', escape(visible(words)))
    return f'<div style="margin:4px 0">{label}{_styled(prose, style)}</div>\n'


def _labelled(label: str, words: str) -> str:
    return _paragraph(words, label=_styled(f"{escape(label)}:", wording.label_style(label)) + " ")


def _card(label: str, body: str) -> str:
    colour = _COLOURS.get(wording.label_style(label), _BORDER)
    style = f"margin:10px 0;padding:0 0 0 10px;color:inherit;border-left:3px solid {colour}"
    return f'<blockquote style="{style}">{body}</blockquote>'


def _rows(rows: Iterable[Row]) -> str:
    lines = ("".join(_styled(escape(text), style) for text, style in row) for row in rows)
    return "".join(f"{line}\n" for line in lines)


def _listing(html: str, style: str = "", name: str = "listing", tag: str = "pre") -> str:
    code = f'<code style="{_LISTED_CODE}">{html}</code>'
    listing = f'<{tag} class="inplace-magic-{name}" style="{_LISTING}{style}">{code}</{tag}>'
    return listing if html else ""


def _finding(finding: Finding, home: str) -> str:
    body = _labelled(wording.title(finding), finding.message)
    body += _listing(_rows(excerpt(finding, home, WIDTH)))
    if picture := finding.memory:
        body += _paragraph(map_title(picture)) + _listing(_rows(map_rows(picture, WIDTH)))
    return _card(finding.severity, body + "".join(map(_paragraph, finding.notes)))


def _fix(label: str, fix: Fix, home: str) -> str:
    parts = [_labelled(label, wording.fix_words(fix))]
    for source in fix.sources:
        title = wording.source_heading(source, fix, home)
        for index, replacement in enumerate(replacements(source)):
            parts += _replacement(replacement, None if index else title)
    if fix.verification:
        if fix.verified:
            parts.append(_paragraph(f"✓ {fix.verification}", "good"))
        else:
            parts.append(_paragraph(fix.verification, "faint"))
    return "".join(parts)


def _replacement(replacement: Replacement, title: str | None) -> Iterator[str]:
    """Give the new code a block to itself, so that selecting it copies nothing else."""
    old = heading(title, WIDTH) if title else []
    for line in replacement.old:
        old += numbered(line.old, line.sign, visible(line.text), WIDTH)
    old.append([Piece("     becomes" if replacement.new else "     goes", "faint")])
    yield _listing(_rows(old), _UNSELECTABLE + "margin-bottom:0")
    new = [[Piece(visible(line.text, "\t"), SIGN_STYLES[line.sign])] for line in replacement.new]
    # This code must not be wrapped here, and an export breaks a long line of a `pre` anywhere.
    tag = "pre" if all(width_of(row) <= WIDTH for row in new) else "div"
    yield _listing(
        _rows(new),
        f"margin-top:0;padding-left:{GUTTER_WIDTH * COLUMN_EM * CODE_PX:.0f}px",
        "new",
        tag,
    )


def _table(table: Table) -> str:
    caption = _paragraph("Views, saved tensors and version bumps, line by line", "strong")
    is_long = len(table.entries) > SCROLLED_ROWS
    scrolling = f"max-height:{SCROLLED_ROWS * 2}em;overflow-y:auto" if is_long else ""
    body = _listing("".join(_table_rows(table)), scrolling, "table")
    footnotes = "".join(_paragraph(f"… {words}", "faint") for words in table.footnotes())
    return f'<div style="margin:10px 0">{caption}{body}{footnotes}</div>'


def _table_rows(table: Table) -> Iterator[str]:
    """Put a line's facts beside it where both columns fit the window, and else under it."""
    code = {entry: code_rows(entry, WIDTH) for entry in table.entries}
    facts = {entry: list(fact_rows(entry, WIDTH)) for entry in table.entries}
    code_width, facts_width = _column_width(code.values()), _column_width(facts.values())
    for title, entries in table.sections():
        if title:
            yield _rows(heading(title, WIDTH))
        for entry in entries:
            cells = _cell(code[entry], code_width) + _cell(facts[entry], facts_width)
            yield f'<span style="{_TABLE_ROW}">{cells}</span>'


def _column_width(cells: Iterable[list[Row]]) -> int:
    return max((width_of(row) for cell in cells for row in cell), default=0) + 1


def _cell(rows: list[Row], width: int) -> str:
    if not rows:
        return ""
    return f'<span style="{_COLUMN};width:{width * COLUMN_EM:.1f}em">{_rows(rows)}</span>'
