"""Shows a site to the reader: as a place, a mark under code, or words for a line or iteration."""

from __future__ import annotations

import ast
import linecache
import os
from collections.abc import Iterable
from dataclasses import replace

from inplace_magic.model.timeline import Library, Site, Visit
from inplace_magic.report import Inside, Mark, Place, Role
from inplace_magic.source.document import BYTE_ORDER_MARK, Document, Located, Loop
from inplace_magic.source.line_diff import equal_run
from inplace_magic.source.registry import distribution_of

LONGEST_NAME = 32  # characters, for an expression that stands in for a name
WHOLE_STATEMENT_LINES = 6


def line_of(site: Site) -> tuple[Document, int]:
    return site.document, site.line


def place(site: Site) -> Place:
    return place_in(site.document, site.line)


def place_in(document: Document, line: int) -> Place:
    code = document.line_text(line).removeprefix(BYTE_ORDER_MARK).strip()
    return Place(document.name, line, code)


def places(sites: Iterable[Site]) -> list[Place]:
    return list(dict.fromkeys(place(site) for site in sites if site.line))


def operation_places(operations: Iterable[tuple[Site, Library | None]]) -> list[Place]:
    """Return the places of some operations, each with the installed line that it led to."""
    first: dict[Place, Library | None] = {}
    for site, library in operations:
        if site.line:
            first.setdefault(place(site), library)
    return [replace(at, inside=_inside(library)) for at, library in first.items()]


def _inside(library: Library | None) -> Inside | None:
    if library is None or library.line is None:
        return None
    file, line = library.line
    code = linecache.getline(file, line).strip()
    package = distribution_of(file)
    if package is None:
        return Inside(None, None, file, line, code)
    within = os.path.relpath(os.path.realpath(file), str(package.locate_file("")))
    return Inside(package.name, package.version, within, line, code)


def mark(site: Site, role: Role, label: str, node: Located | None = None) -> Mark:
    return mark_in(site.document, node or site.node or site.statement, site.line, role, label)


def mark_in(document: Document, node: Located | None, line: int, role: Role, label: str) -> Mark:
    """Mark the first line of `node`, or all of `line` where the node has no typed position."""
    corners = document.corners(node) if node else None
    if corners:
        line, start = _method_start(document, node) or corners[0]
        text = document.line_text(line)
        last_line, last_column = corners[1]
        end = last_column if last_line == line else len(text.rstrip())
    else:
        text = document.line_text(line)
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    others = _lines_to_show(document, document.statement_of(node)) if node else ()
    context = tuple((number, document.line_text(number)) for number in others if number != line)
    return Mark(document.name, line, text, start, end, role, label, context)


def _lines_to_show(document: Document, statement: ast.stmt) -> range:
    """Return all the lines of a short statement, and the first line of a long one or a block."""
    first = document.typed_line(statement.lineno)
    last = document.typed_line(statement.end_lineno or statement.lineno)
    is_whole = last - first < WHOLE_STATEMENT_LINES and not hasattr(statement, "body")
    return range(first, (last if is_whole else first) + 1)


def _method_start(document: Document, node: Located | None) -> tuple[int, int] | None:
    """Return where the last method's name starts, in a chain of calls over several lines."""
    match node:
        case ast.Call(ast.Attribute(attr=name) as method) if method.end_lineno != node.lineno:
            if corners := document.corners(method):
                line, end = corners[1]
                return line, end - len(name)
    return None


def caller_marks(visit: Visit, others: Iterable[Visit] = ()) -> list[Mark]:
    """Mark the call at which the way to `visit` parts from the ways to the `others`.

    In a notebook the outermost call is marked too, so that the reader finds it from their cell.
    """
    sites = _sites_down_to(visit)
    is_from_cell = sites[0].document.is_cell
    shared = (equal_run(sites, _sites_down_to(other)) for other in others)
    parting = min(shared, default=0 if is_from_cell else max(len(sites) - 2, 0))
    marks = []
    for depth in sorted({0, parting} if is_from_cell else {parting}):
        inner = sites[depth + 1 :]
        if functions := [f"`{site.function}`" for site in inner if not is_anonymous(site)]:
            marks.append(mark(sites[depth], "call", "calls " + " → ".join(functions)))
    return marks


def _sites_down_to(visit: Visit) -> list[Site]:
    return [level.site for level in visit.chain()][::-1]


def is_anonymous(site: Site) -> bool:
    """Return whether the site is in a lambda, a comprehension or the like."""
    return site.function.endswith(">")


def in_short(document: Document, node: Located) -> str:
    """Return the code of `node`. A long chain of calls is cut down to its last call."""
    code = document.brief(node)
    match node:
        case ast.Call(ast.Attribute(owner, name), args) if len(code) > LONGEST_NAME:
            start = owner.id if isinstance(owner, ast.Name) else "…"
            return f"{start}.{name}(…)" if args else f"{start}.{name}()"
    return code


def line_words(site: Site, home: str) -> str:
    return place_words(place(site), home)


def loop_passes(visit: Visit) -> list[tuple[Loop, int, Visit]]:
    """Return each loop around `visit`, outermost first, with its pass and its frame's visit."""
    return [
        (loop, number, level)
        for level in reversed(list(visit.chain()))
        for loop, number in zip(level.site.loops, level.passes, strict=True)
    ]


def loop_between(earlier: Visit, later: Visit) -> tuple[Loop, int, int, Visit] | None:
    """Return the outermost loop that came round between two visits.

    With it come the pass of each visit, and the later one's visit in the loop's own frame.
    """
    for (loop, first, _), (other, second, level) in zip(
        loop_passes(earlier), loop_passes(later), strict=False
    ):
        if loop is not other:
            break
        if first != second:
            return loop, first, second, level
    return None


def iteration_words(visit: Visit, other: Visit | None) -> str:
    """Name the pass of the loop that tells `visit` from `other`.

    Where they share all passes, name that of the outermost loop, unless it is the first.
    """
    if other and (between := loop_between(visit, other)):
        _, number, _, _ = between
        return f" in iteration {number}"
    number = next((number for _, number, _ in loop_passes(visit)), 1)
    return f" in iteration {number}" if number > 1 else ""


def place_words(place: Place, home: str) -> str:
    return f"line {place.line}" if place.file == home else f"line {place.line} of {place.file}"
