"""Draws the report as HTML, for notebooks.

Notebooks that are untrusted or exported lose styles, and print most tags as text. So this uses
only tags that survive, with styles inline, and reads well without any of those styles. With them,
the browser wraps the rows to suit the window.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from html import escape

from inplace_magic.render import wording
from inplace_magic.render.diff import SIGN_STYLES, Replacement, replacements
from inplace_magic.render.excerpt import (
    Label,
    MarkedLine,
    label_rows,
    line_number,
    map_rows,
    map_title,
    marked_lines,
)
from inplace_magic.render.flow import flow_cells, flow_notes
from inplace_magic.render.layout import (
    GLUE,
    GUTTER,
    GUTTER_WIDTH,
    Piece,
    Row,
    Style,
    heading,
    indent_of,
    visible,
    width_of,
)
from inplace_magic.render.table import Entry, Table
from inplace_magic.report import Finding, Report

WIDTH = 66  # columns that fit a 700 px window; without styles a browser would break inside names
COLUMN_EM = 0.61  # an untrusted notebook drops lengths in `ch`
CODE_PX = 13
SCROLLED_ROWS = 60
LEAST_LABEL_EM = 16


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
_SIDE_BY_SIDE = (
    "display:flex;flex-wrap:wrap;align-items:baseline;"  # or stacked, if there is no room
)
_TABLE_ROW = f"{_SIDE_BY_SIDE}padding:1px 0;border-top:1px solid {_BORDER}"
_COLUMN = "flex-grow:1;flex-basis:22em;box-sizing:border-box;"
_LABEL = "flex-grow:1;white-space:normal;font-family:sans-serif"
_CELL = f"text-align:left;padding:2px 14px 2px 0;border-top:1px solid {_BORDER}"
_GUTTER_PX = round(GUTTER_WIDTH * COLUMN_EM * CODE_PX)
_UNSELECTABLE = "-webkit-user-select:none;user-select:none;"


def as_html(report: Report) -> str:
    parts = [] if report.rank is None else [f"<div><b>rank {report.rank}</b></div>"]
    if verdict := wording.verdict(report):
        parts.append(_card(verdict[0], _labelled(*verdict)))
    parts += [_finding(found, report.file) for found in wording.shown_findings(report)]
    parts += [_flow(report), *_rewrites(report)]
    parts += [_labelled(label, words) for label, words in wording.remarks(report)]
    parts.append(_table(Table(report)))
    # The two classes keep MathJax from reading dollar signs in the user's code as formulas.
    classes = "inplace-magic tex2jax_ignore mathjax_ignore"
    style = "width:100%;font-size:14px;line-height:1.45;overflow-wrap:anywhere"
    return f'<div class="{classes}" style="{style}">{"".join(parts)}</div>'


def _rewrites(report: Report) -> Iterator[str]:
    """Yield the fix and the choices. How to apply one is said under whichever comes first."""
    next_step = _paragraph(report.next_step) if report.next_step else ""
    for offers in wording.offers(report):
        body = "".join(_offer(offer, report.file) for offer in offers)
        yield _card(offers[0].label, body + next_step)
        next_step = ""
    yield next_step


def _styled(html: str, style: Style) -> str:
    if style in ("strong", "bad", "good"):
        html = f"<b>{html}</b>"
    if style in _BACKGROUNDS:
        return f'<span style="background:{_BACKGROUNDS[style]}">{html}</span>'
    return f'<span style="color:{_COLOURS[style]}">{html}</span>' if style in _COLOURS else html


def _prose(words: str) -> str:
    text = escape(words.replace(GLUE, "\N{NO-BREAK SPACE}"))
    return re.sub(r"`([^`]+)`", rf'<code style="{_CODE}">\1</code>', text)


def _paragraph(words: str, style: Style = "", label: str = "") -> str:
    return f'<div style="margin:4px 0">{label}{_styled(_prose(visible(words)), style)}</div>\n'


def _labelled(label: str, words: str) -> str:
    return _paragraph(words, label=_styled(f"{escape(label)}:", wording.label_style(label)) + " ")


def _card(label: str, body: str) -> str:
    colour = _COLOURS.get(wording.label_style(label), _BORDER)
    style = f"margin:10px 0;padding:0 0 0 10px;color:inherit;border-left:3px solid {colour}"
    return f'<blockquote style="{style}">{body}</blockquote>'


def _pieces(row: Row) -> str:
    return "".join(_styled(escape(text), style) for text, style in row)


def _rows(rows: Iterable[Row]) -> str:
    return "".join(f"{_pieces(row)}\n" for row in rows)


def _span(html: str, style: str) -> str:
    return f'<span style="{style}">{html}</span>'


def _listing(html: str, style: str = "", name: str = "listing", tag: str = "pre") -> str:
    code = f'<code style="{_LISTED_CODE}">{html}</code>'
    listing = f'<{tag} class="inplace-magic-{name}" style="{_LISTING}{style}">{code}</{tag}>'
    return listing if html else ""


def _unwrapped(rows: list[Row], style: str, name: str = "listing") -> str:
    """List code that only the browser may wrap. An export breaks a long `pre` inside names."""
    fits = all(width_of(row) <= WIDTH for row in rows)
    return _listing(_rows(rows), style, name, "pre" if fits else "div")


def _finding(finding: Finding, home: str) -> str:
    lines = (
        _rows(heading(line, WIDTH)) if isinstance(line, str) else _marked_line(line)
        for line in marked_lines(finding, home, WIDTH)
    )
    body = _labelled(wording.title(finding), finding.message) + _listing("".join(lines))
    if picture := finding.memory:
        body += _paragraph(map_title(picture)) + _listing(_rows(map_rows(picture, WIDTH)))
    return _card(finding.severity, body + "".join(map(_paragraph, finding.notes)))


def _marked_line(line: MarkedLine) -> str:
    """Draw a long line in stretches, which stand side by side where the window is wide enough."""
    blocks = []
    for index, (code, labels) in enumerate(line.stretches):
        row = [Piece(code)] if index else [line_number(line.number), Piece(code)]
        marks = "".join(_label(label, [] if index else [GUTTER]) for label in labels)
        is_last = index == len(line.stretches) - 1
        style = f"flex-grow:1;min-width:{LEAST_LABEL_EM}em" if is_last and labels else "flex-grow:0"
        if not index:
            style += f";margin-left:-{_GUTTER_PX}px"
        blocks.append(_span(_rows([row]) + marks, style))
    return _span("".join(blocks), f"{_SIDE_BY_SIDE}padding-left:{_GUTTER_PX}px")


def _label(label: Label, gutter: Row) -> str:
    """Draw a mark. Its words are wrapped for a page without styles, and a style undoes that."""
    first, *later = label_rows(label, WIDTH - GUTTER_WIDTH)
    words = f"\n{' ' * width_of(gutter)}".join([first.removeprefix(label.signs), *later])
    signs = _span(_pieces([Piece(f"{label.signs} ", label.style)]), "white-space:pre")
    prose = _styled(_prose(words.removeprefix(" ")), label.style)
    least_em = min(len(label.words) / 2, LEAST_LABEL_EM)
    beside = _span(f"{prose}\n", f"{_LABEL};flex-basis:{least_em}em")
    mark = _span(signs + beside, f"{_SIDE_BY_SIDE}flex-grow:1")
    # The code alone sets the width of its stretch, and the mark fills that.
    style = "display:flex;align-items:baseline;width:0;min-width:100%"
    return _span(_span(_pieces(gutter), "white-space:pre") + mark, style)


def _flow(report: Report) -> str:
    if not (cells := flow_cells(report)):
        return ""
    heads, *rows = cells
    html = [[f"<b>{escape(head)}</b>" for head in heads]]
    html += [
        [f'<code style="{_CODE}">{escape(code)}</code>', *map(escape, fates)]
        for code, *fates in rows
    ]
    body = "".join(f'<tr style="background:none">{_cells(row)}</tr>' for row in html)
    table = f'<table style="margin:10px 0;font-size:14px;border-collapse:collapse">{body}</table>'
    return table + "".join(_paragraph(note, "caution") for note in flow_notes(report))


def _cells(row: list[str]) -> str:
    return "".join(f'<td style="{_CELL}">{cell}</td>' for cell in row)


def _offer(offer: wording.Offer, home: str) -> str:
    parts = [_labelled(offer.label, offer.words)]
    if fix := offer.fix:
        for source in fix.sources:
            title = wording.source_heading(source, fix, home)
            for index, replacement in enumerate(replacements(source)):
                parts += _replacement(replacement, None if index else title)
        for words, style in wording.fix_notes(fix):
            parts.append(_paragraph(f"✓ {words}" if style == "good" else words, style or "faint"))
    return "".join(parts)


def _replacement(replacement: Replacement, title: str | None) -> Iterator[str]:
    """Give the new code a block to itself, so that selecting it copies nothing else."""
    old = heading(title, WIDTH) if title else []
    for line in replacement.old:
        old.append(
            [Piece(f"{line.old:>4} {line.sign} {visible(line.text)}", SIGN_STYLES[line.sign])]
        )
    old.append([Piece("     becomes" if replacement.new else "     goes", "faint")])
    yield _unwrapped(old, _UNSELECTABLE + "margin-bottom:0")
    new = [[Piece(visible(line.text, "\t"), SIGN_STYLES[line.sign])] for line in replacement.new]
    yield _unwrapped(new, f"margin-top:0;padding-left:{_GUTTER_PX}px", "new")


def _table(table: Table) -> str:
    rows = []
    for title, entries in table.sections():
        if title:
            rows.append(_listing(_rows(heading(title, WIDTH)), "margin-bottom:0"))
        rows += map(_table_row, entries)
    if rows:
        rows.insert(
            0, _two_columns("<b>Line by line</b>", "<b>Views, saved tensors and writes</b>")
        )
    is_long = len(table.entries) > SCROLLED_ROWS
    scrolling = f"max-height:{SCROLLED_ROWS * 2}em;overflow-y:auto" if is_long else ""
    footnotes = [f"… {words}" for words in table.footnotes()]
    if legend := table.legend():
        footnotes.append(f"Key: {legend}")
    body = f'<div class="inplace-magic-table" style="{scrolling}">{"".join(rows)}</div>'
    body += "".join(_paragraph(words, "faint") for words in footnotes)
    return f'<div style="margin:10px 0">{body}</div>'


def _table_row(entry: Entry) -> str:
    number, indent = entry.number(" "), indent_of(entry.code)
    # These spaces must outlast a page without styles.
    margin = Piece((number.text + " " * indent).replace(" ", "\N{NO-BREAK SPACE}"), number.style)
    hanging = f"{(len(margin.text) + 2) * COLUMN_EM:.1f}em"
    style = f"{_LISTED_CODE};padding-left:{hanging};text-indent:-{hanging}"
    code = _pieces([margin, Piece(entry.code[indent:], entry.style)])
    facts = [_prose(visible(fact)) for fact in entry.facts.sentences()]
    facts += [_styled(_prose(visible(f"↳ {note}")), "faint") for note in entry.facts.notes]
    return _two_columns(
        f'<code style="{style}">{code}</code>',
        "".join(f"<div>{fact}</div>" for fact in facts),
    )


def _two_columns(code: str, facts: str) -> str:
    left = f'<div style="{_COLUMN}">{code}</div>'
    right = f'<div style="{_COLUMN}padding-left:3em">{facts}</div>'
    return f'<div style="{_TABLE_ROW}">{left}{right}</div>\n'
