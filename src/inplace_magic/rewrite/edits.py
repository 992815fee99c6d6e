"""Edits work on the text as the user typed it. Everything outside an edit stays byte for byte.

Each function raises `Declined` where the code is laid out so that its edit would not be safe.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from inplace_magic.report import EditedSource
from inplace_magic.rewrite.declined import Declined
from inplace_magic.source.document import Document, Located, split_lines
from inplace_magic.source.expressions import keyword, walk

_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
_TRANSLATED = "IPython translates this line before it runs, so it cannot be edited as typed"
_SHARES_LINE = "the rewrite needs whole lines, and this statement shares its line with other code"


@dataclass(frozen=True)
class Edit:
    """An edit replaces the characters from `start` to `end` of one cell or file with `text`."""

    document: Document
    start: int
    end: int
    text: str


def span(document: Document, node: Located | ast.keyword) -> tuple[int, int]:
    found = document.span(node)
    if found is None:
        raise Declined(_TRANSLATED, at=node)
    return found


def replace(document: Document, node: Located, text: str) -> Edit:
    return Edit(document, *span(document, node), text)


def insert(document: Document, position: int, text: str) -> Edit:
    return Edit(document, position, position, text)


def prefix(document: Document, node: Located, text: str) -> Edit:
    return insert(document, span(document, node)[0], text)


def surround(document: Document, node: Located, opening: str, closing: str) -> list[Edit]:
    """Wrap `node` with two insertions, which do not clash with edits inside it."""
    return [prefix(document, node, opening), insert(document, span(document, node)[1], closing)]


def as_atom(document: Document, node: ast.expr) -> str:
    """Return the text of `node`, in parentheses unless `.method()` can follow it."""
    text = document.segment(node)
    return text if isinstance(node, _ATOMS) else f"({text})"


def append(document: Document, node: ast.expr, suffix: str) -> list[Edit]:
    if isinstance(node, _ATOMS):
        return [insert(document, span(document, node)[1], suffix)]
    return surround(document, node, "(", f"){suffix}")


def add_argument(document: Document, call: ast.Call, text: str) -> Edit:
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    close = span(document, call)[1] - 1
    if not arguments:
        return insert(document, close, text)
    end = max(span(document, argument)[1] for argument in arguments)
    if ")" in document.text[end:close] or end > close:
        raise Declined(
            "the parentheses at the end of this call leave no safe place for another argument",
            at=call,
        )
    return insert(document, end, f", {text}")


def set_argument(document: Document, call: ast.Call, name: str, value: str) -> Edit:
    if any(each.arg is None for each in call.keywords):
        raise Declined(f"this call passes arguments with `**`, which may include `{name}`", at=call)
    if given := keyword(call, name):
        return replace(document, given.value, value)
    return add_argument(document, call, f"{name}={value}")


def add_arguments(document: Document, call: ast.Call, **values: str) -> Edit:
    """Add several keyword arguments in one edit, since two edits would not know of each other."""
    for name in values:
        if any(each.arg in (name, None) for each in call.keywords):
            raise Declined(f"this call may pass `{name}=` already", at=call)
    return add_argument(document, call, ", ".join(map("=".join, values.items())))


def remove_argument(document: Document, call: ast.Call, argument: ast.keyword) -> Edit:
    start, end = span(document, argument)
    if before := re.search(r",\s*$", document.text[span(document, call)[0] : start]):
        return Edit(document, start - len(before[0]), end, "")
    after = re.match(r"\s*,[ \t]*", document.text[end:])
    return Edit(document, start, end + (len(after[0]) if after else 0), "")


def line_range(
    document: Document, first: ast.stmt, last: ast.stmt | None = None
) -> tuple[int, int]:
    """Return the offsets of the whole lines of some statements, which no other code may share."""
    last = last or first
    opening, closing = document.corners(first), document.corners(last)
    if opening is None or closing is None:
        raise Declined(_TRANSLATED, at=last if opening else first)
    (line, column), (end_line, end_column) = opening[0], closing[1]
    if document.line_text(line)[:column].strip():
        raise Declined(_SHARES_LINE, at=first)
    if not re.fullmatch(r"\s*;?\s*(#.*)?", document.line_text(end_line)[end_column:]):
        raise Declined(_SHARES_LINE, at=last)
    return document.line_start(line), document.line_start(end_line + 1)


def indentation(document: Document, statement: ast.stmt) -> str:
    text = document.line_text(document.typed_line(statement.lineno))
    return text[: len(text) - len(text.lstrip())]


def indent_step(document: Document) -> str:
    """Return the white space by which this source indents a block."""
    for node in ast.walk(document.tree):
        if isinstance(node, ast.stmt) and (body := getattr(node, "body", None)):
            outer, inner = indentation(document, node), indentation(document, body[0])
            if len(inner) > len(outer):
                return inner[len(outer) :]
    return "    "


def on_its_line(document: Document, statement: ast.stmt) -> list[ast.stmt]:
    """Return `statement` and the statements that semicolons join it to."""
    groups: list[list[ast.stmt]] = []
    for each in document.block_of(statement):
        if not (groups and groups[-1][-1].end_lineno == each.lineno):
            groups.append([])
        groups[-1].append(each)
    group = next(group for group in groups if statement in group)
    line_range(document, group[0], group[-1])  # This declines `if done: a; b`.
    return group


def lines_of(document: Document, first: ast.stmt, last: ast.stmt | None = None) -> str:
    if last in (None, first) and len(on_its_line(document, first)) > 1:
        return indentation(document, first) + document.segment(first) + document.newline
    start, end = line_range(document, first, last)
    return document.text[start:end].rstrip("\r\n") + document.newline


def delete(document: Document, statements: Collection[ast.stmt]) -> list[Edit]:
    return [
        Edit(document, *_range_to_delete(document, each, statements), "") for each in statements
    ]


def _range_to_delete(
    document: Document, statement: ast.stmt, deleted: Collection[ast.stmt]
) -> tuple[int, int]:
    """Return the whole line if nothing on it stays, or else `statement` with one semicolon."""
    group = on_its_line(document, statement)
    if all(each in deleted for each in group):
        return line_range(document, group[0], group[-1])
    index = group.index(statement)
    start, end = span(document, statement)
    if all(each in deleted for each in group[:index]):
        return start, span(document, group[index + 1])[0]
    return span(document, group[index - 1])[1], end


def insert_lines_after(document: Document, statement: ast.stmt, text: str) -> Edit:
    group = on_its_line(document, statement)
    if statement is not group[-1]:
        following = span(document, group[group.index(statement) + 1])[0]
        text = document.newline + text + indentation(document, statement)
        return Edit(document, span(document, statement)[1], following, text)
    return insert(document, line_range(document, group[0], statement)[1], text)


def insert_lines_before(document: Document, first: ast.stmt, text: str) -> Edit:
    """Insert `text` above the line that `first` is on."""
    group = on_its_line(document, first)
    return insert(document, line_range(document, group[0], group[-1])[0], text)


def move_after(document: Document, moved: Sequence[ast.stmt], anchor: ast.stmt) -> list[Edit]:
    if paragraphs := _paragraphs_of(document, moved):
        text = document.text[slice(*paragraphs)]
        return [Edit(document, *paragraphs, ""), insert_lines_after(document, anchor, text)]
    text = "".join(lines_of(document, statement) for statement in moved)
    return [*delete(document, moved), insert_lines_after(document, anchor, text)]


def _paragraphs_of(document: Document, statements: Sequence[ast.stmt]) -> tuple[int, int] | None:
    """Return the whole paragraphs that the statements fill, with the blank line above them."""
    first, last = statements[0], statements[-1]
    block = document.block_of(first)
    if block[block.index(first) :][: len(statements)] != list(statements):
        return None
    if on_its_line(document, first)[0] is not first or on_its_line(document, last)[-1] is not last:
        return None
    above = document.typed_line(first.lineno) - 1
    while above > 0 and document.line_text(above).lstrip().startswith("#"):
        above -= 1
    below = document.typed_line(last.end_lineno or 0) + 1
    if above < 1 or document.line_text(above).strip() or document.line_text(below).strip():
        return None
    return document.line_start(above), document.line_start(below)


def insert_before(document: Document, statement: ast.stmt, *lines: str) -> Edit:
    """Insert code before `statement`, with semicolons if that does not begin its line."""
    start = span(document, statement)[0]
    indent = indentation(document, statement)
    if getattr(statement, "decorator_list", None):
        raise Declined("no line can go between this definition and its decorator", at=statement)
    if start - len(indent) != document.line_start(document.typed_line(statement.lineno)):
        return insert(document, start, _in_one_line(lines, beside=statement) + "; ")
    if document.text.startswith("elif", start):
        raise Declined("no line can go just before this `elif`", at=statement)
    return insert(document, start, "".join(line + document.newline + indent for line in lines))


def insert_after(document: Document, statement: ast.stmt, *lines: str) -> Edit:
    """Insert code after `statement`, with semicolons if no new line can follow it."""
    if isinstance(statement, ast.Return):
        raise Declined("a line after this `return` would never run", at=statement)
    indent = indentation(document, statement)
    text = "".join(indent + line + document.newline for line in lines)
    try:
        return insert_lines_after(document, statement, text)
    except Declined:
        if hasattr(statement, "body"):
            raise
        end = span(document, statement)[1]
        return insert(document, end, "; " + _in_one_line(lines, beside=statement))


def _in_one_line(lines: Sequence[str], beside: ast.stmt) -> str:
    if any(line.endswith(":") for line in lines):
        raise Declined(_SHARES_LINE, at=beside)
    return "; ".join(lines)


def reindent(document: Document, statements: Sequence[ast.stmt], indent: str) -> str:
    """Return the lines of `statements`, moved to another depth."""
    for node in walk(*statements):
        if isinstance(node, ast.Constant | ast.JoinedStr) and node.lineno != node.end_lineno:
            raise Declined("indenting this code may change its multi-line string", at=node)
    old = indentation(document, statements[0])
    lines = split_lines(lines_of(document, statements[0], statements[-1]))
    return "".join(indent + line.removeprefix(old) if line.strip() else line for line in lines)


def put_under(document: Document, statements: Sequence[ast.stmt], *header: str) -> Edit:
    """Indent `statements` beneath some new lines, the last of which opens a block."""
    indent = indentation(document, statements[0])
    inner, newline = indent + indent_step(document), document.newline
    opening = "".join(indent + line + newline for line in header)
    first, last = statements[0], statements[-1]
    before, after = on_its_line(document, first)[0], on_its_line(document, last)[-1]
    if before is first and after is last:
        body = reindent(document, statements, inner)
        return Edit(document, *line_range(document, first, last), opening + body)
    # The statements that semicolons join them to stay outside, on lines of their own.
    block = document.block_of(first)
    start = span(document, first)[0]
    end = span(document, last)[1]
    body = newline.join(inner + document.segment(each) for each in statements)
    text = (opening + body).removeprefix(indent)
    if before is not first:
        start, text = span(document, block[block.index(first) - 1])[1], newline + indent + text
    if after is not last:
        end, text = span(document, block[block.index(last) + 1])[0], text + newline + indent
    return Edit(document, start, end, text)


def apply(edits: Iterable[Edit]) -> list[EditedSource]:
    """Return each cell or file that `edits` touch, with its text before and after them."""
    by_source: dict[tuple[str, str], list[Edit]] = {}
    for edit in dict.fromkeys(edits):
        by_source.setdefault((edit.document.name, edit.document.text), []).append(edit)
    return [_apply_to_one_source(group) for group in by_source.values()]


def _apply_to_one_source(edits: Sequence[Edit]) -> EditedSource:
    document = edits[0].document
    appended = [edit for edit in edits if _appends_lines(edit)]
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if edit in appended:
            continue
        if edit.start < done:
            raise Declined("two edits would replace the same piece of code")
        pieces += [document.text[done : edit.start], edit.text]
        done = edit.end
    after = "".join(pieces) + document.text[done:]
    for edit in appended:
        after = after.removesuffix(document.newline) + document.newline + edit.text.rstrip("\r\n")
    return EditedSource(document.name, document.text, after, document.is_cell)


def _appends_lines(edit: Edit) -> bool:
    """Tell whether `edit` adds whole lines to a text that, like a cell, has no final newline."""
    text, endings = edit.document.text, ("\n", "\r")
    return edit.start == len(text) and edit.text.endswith(endings) and not text.endswith(endings)
