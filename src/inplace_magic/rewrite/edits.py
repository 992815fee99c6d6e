"""Changes to the text as typed. Everything outside an edit stays byte for byte."""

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


@dataclass(frozen=True)
class Edit:
    document: Document
    start: int
    end: int
    text: str


def span(document: Document, node: Located | ast.keyword) -> tuple[int, int]:
    found = document.span(node)
    if found is None:
        raise Declined
    return found


def replace(document: Document, node: Located, text: str) -> Edit:
    return Edit(document, *span(document, node), text)


def insert(document: Document, position: int, text: str) -> Edit:
    return Edit(document, position, position, text)


def prefix(document: Document, node: Located, text: str) -> Edit:
    return insert(document, span(document, node)[0], text)


def surround(document: Document, node: Located, opening: str, closing: str) -> list[Edit]:
    """As insertions, so that edits inside `node` do not clash with it."""
    return [prefix(document, node, opening), insert(document, span(document, node)[1], closing)]


def as_atom(document: Document, node: ast.expr) -> str:
    """The text of `node`, in parentheses unless `.method()` can follow it."""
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
        raise Declined
    return insert(document, end, f", {text}")


def set_argument(document: Document, call: ast.Call, name: str, value: str) -> Edit:
    given = keyword(call, name)
    if any(each.arg is None for each in call.keywords):
        raise Declined  # `**options` may hold it too
    return (
        replace(document, given.value, value)
        if given
        else add_argument(document, call, f"{name}={value}")
    )


def remove_argument(document: Document, call: ast.Call, argument: ast.keyword) -> Edit:
    start, end = span(document, argument)
    if before := re.search(r",\s*$", document.text[span(document, call)[0] : start]):
        return Edit(document, start - len(before[0]), end, "")
    after = re.match(r"\s*,[ \t]*", document.text[end:])
    return Edit(document, start, end + (len(after[0]) if after else 0), "")


def line_range(
    document: Document, first: ast.stmt, last: ast.stmt | None = None
) -> tuple[int, int]:
    """The whole lines of some statements, which must share them with no other."""
    opening, closing = document.corners(first), document.corners(last or first)
    if opening is None or closing is None:
        raise Declined
    (line, column), (end_line, end_column) = opening[0], closing[1]
    rest = document.line_text(end_line)[end_column:]
    if document.line_text(line)[:column].strip() or not re.fullmatch(r"\s*;?\s*(#.*)?", rest):
        raise Declined
    return document.line_start(line), document.line_start(end_line + 1)


def indentation(document: Document, statement: ast.stmt) -> str:
    text = document.line_text(document.typed_line(statement.lineno))
    return text[: len(text) - len(text.lstrip())]


def indent_step(document: Document) -> str:
    for node in ast.walk(document.tree):
        if isinstance(node, ast.stmt) and (body := getattr(node, "body", None)):
            outer, inner = indentation(document, node), indentation(document, body[0])
            if len(inner) > len(outer):
                return inner[len(outer) :]
    return "    "


def on_its_line(document: Document, statement: ast.stmt) -> list[ast.stmt]:
    """`statement` and those that semicolons join it to."""
    groups: list[list[ast.stmt]] = []
    for each in document.block_of(statement):
        if not (groups and groups[-1][-1].end_lineno == each.lineno):
            groups.append([])
        groups[-1].append(each)
    group = next(group for group in groups if statement in group)
    line_range(document, group[0], group[-1])  # declines `if done: a; b`
    return group


def lines_of(document: Document, first: ast.stmt, last: ast.stmt | None = None) -> str:
    if last in (None, first) and len(on_its_line(document, first)) > 1:
        return indentation(document, first) + document.segment(first) + document.newline
    start, end = line_range(document, first, last)
    return document.text[start:end].rstrip("\r\n") + document.newline


def delete(document: Document, statements: Collection[ast.stmt]) -> list[Edit]:
    found = []
    for statement in statements:
        group = on_its_line(document, statement)
        index = group.index(statement)
        if all(each in statements for each in group):
            found.append(Edit(document, *line_range(document, group[0], group[-1]), ""))
        elif all(each in statements for each in group[:index]):
            found.append(
                Edit(
                    document, span(document, statement)[0], span(document, group[index + 1])[0], ""
                )
            )
        else:
            found.append(
                Edit(
                    document, span(document, group[index - 1])[1], span(document, statement)[1], ""
                )
            )
    return found


def insert_lines_after(document: Document, statement: ast.stmt, text: str) -> Edit:
    group = on_its_line(document, statement)
    if statement is not group[-1]:
        following = span(document, group[group.index(statement) + 1])[0]
        text = document.newline + text + indentation(document, statement)
        return Edit(document, span(document, statement)[1], following, text)
    end = line_range(document, group[0], statement)[1]
    if not document.text[:end].endswith(("\n", "\r")):
        text = document.newline + text.rstrip("\r\n")
    return insert(document, end, text)


def insert_lines_before(document: Document, first: ast.stmt, text: str) -> Edit:
    """Above the line that `first` is on."""
    group = on_its_line(document, first)
    return insert(document, line_range(document, group[0], group[-1])[0], text)


def move_after(document: Document, moved: Sequence[ast.stmt], anchor: ast.stmt) -> list[Edit]:
    text = "".join(lines_of(document, statement) for statement in moved)
    return [*delete(document, moved), insert_lines_after(document, anchor, text)]


def insert_before(document: Document, statement: ast.stmt, *lines: str) -> Edit:
    start = span(document, statement)[0]
    indent = indentation(document, statement)
    if getattr(statement, "decorator_list", None):
        raise Declined
    if start - len(indent) == document.line_start(document.typed_line(statement.lineno)):
        if document.text.startswith("elif", start):
            raise Declined
        return insert(document, start, "".join(line + document.newline + indent for line in lines))
    return insert(document, start, _in_one_line(lines) + "; ")


def insert_after(document: Document, statement: ast.stmt, *lines: str) -> Edit:
    if isinstance(statement, ast.Return):
        raise Declined
    try:
        indent = indentation(document, statement)
        text = "".join(indent + line + document.newline for line in lines)
        return insert_lines_after(document, statement, text)
    except Declined:
        if hasattr(statement, "body"):
            raise
        end = span(document, statement)[1]
        return insert(document, end, "; " + _in_one_line(lines))


def _in_one_line(lines: Sequence[str]) -> str:
    if any(line.endswith(":") for line in lines):
        raise Declined
    return "; ".join(lines)


def reindent(document: Document, statements: Sequence[ast.stmt], indent: str) -> str:
    """The lines of `statements`, moved to another depth."""
    for node in walk(*statements):
        if isinstance(node, ast.Constant | ast.JoinedStr) and node.lineno != node.end_lineno:
            raise Declined  # indenting would change a string
    old = indentation(document, statements[0])
    lines = split_lines(lines_of(document, statements[0], statements[-1]))
    return "".join(indent + line.removeprefix(old) if line.strip() else line for line in lines)


def put_under(document: Document, statements: Sequence[ast.stmt], *header: str) -> Edit:
    """Indents `statements` beneath some new lines, the last of which opens a block."""
    indent = indentation(document, statements[0])
    opening = "".join(indent + line + document.newline for line in header)
    body = reindent(document, statements, indent + indent_step(document))
    return Edit(document, *line_range(document, statements[0], statements[-1]), opening + body)


def apply(edits: Iterable[Edit]) -> list[EditedSource]:
    by_source: dict[tuple[str, str], list[Edit]] = {}
    for edit in dict.fromkeys(edits):
        by_source.setdefault((edit.document.name, edit.document.text), []).append(edit)
    changes = []
    for found in by_source.values():
        document = found[0].document
        pieces, done = [], 0
        for edit in sorted(found, key=lambda edit: (edit.start, edit.end)):
            if edit.start < done:
                raise Declined
            pieces += [document.text[done : edit.start], edit.text]
            done = edit.end
        after = "".join(pieces) + document.text[done:]
        changes.append(EditedSource(document.name, document.text, after, document.is_cell))
    return changes
