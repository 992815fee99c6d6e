"""Sites as the reader meets them: places, marks under code, and words for lines and iterations."""

from __future__ import annotations

import ast
import linecache
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from inplace_magic.model.events import Library, Site, Visit
from inplace_magic.report import Inside, Mark, Place, Role
from inplace_magic.source.document import BYTE_ORDER_MARK, Document, Located, Loop
from inplace_magic.source.registry import distribution_of

LONGEST_NAME = 32  # of an expression that stands in for a name


def place(site: Site) -> Place:
    return place_in(site.document, site.line)


def place_in(document: Document, line: int) -> Place:
    return Place(
        document.name, line, document.line_text(line).removeprefix(BYTE_ORDER_MARK).strip()
    )


def places(sites: Iterable[Site]) -> list[Place]:
    return list(dict.fromkeys(place(site) for site in sites if site.line))


def operation_places(operations: Iterable[tuple[Site, Library | None]]) -> list[Place]:
    """With the installed line that each led to."""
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
    """Marks the first line of `node`, or all of `line` where the node has no typed position."""
    corners = document.corners(node) if node else None
    if corners and (method := _method_start(document, node)):
        corners = method, corners[1]
    line = corners[0][0] if corners else line
    text = document.line_text(line)
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    if corners:
        start = corners[0][1]
        end = corners[1][1] if corners[1][0] == line else end
    whole = document.typed_line(document.statement_of(node).lineno) if node else line
    opening = (whole, document.line_text(whole)) if whole < line else None
    return Mark(document.name, line, text, start, end, role, label, opening)


def _method_start(document: Document, node: Located | None) -> tuple[int, int] | None:
    """In a chain of calls over several lines, the line that does the work is the method's own."""
    match node:
        case ast.Call(ast.Attribute(attr=name) as method) if method.end_lineno != node.lineno:
            if corners := document.corners(method):
                line, end = corners[1]
                return line, end - len(name)
    return None


def caller_marks(visit: Visit) -> list[Mark]:
    """The outermost call that led to `visit`, so that the reader finds it from their cell."""
    chain = list(visit.chain())
    named = [v.site.function for v in chain[:-1] if not v.site.function.endswith(">")]
    if not named:
        return []
    return [mark(chain[-1].site, "call", "calls " + " → ".join(f"`{n}`" for n in reversed(named)))]


def in_short(document: Document, node: Located) -> str:
    """A long chain of calls is named by its last."""
    code = document.brief(node)
    match node:
        case ast.Call(ast.Attribute(attr=name), args) if len(code) > LONGEST_NAME:
            return f"….{name}({'…' * bool(args)})"
    return code


def line_words(site: Site, home: str) -> str:
    name = site.document.name
    return f"line {site.line}" if name == home else f"line {site.line} of {name}"


def loop_passes(visit: Visit) -> list[tuple[Loop, int, Visit]]:
    """Each loop around `visit`, outermost first, with its pass and the visit in its frame."""
    return [
        (loop, number, level)
        for level in reversed(list(visit.chain()))
        for loop, number in zip(level.site.loops, level.passes, strict=True)
    ]


def loop_between(earlier: Visit, later: Visit) -> tuple[Loop, int, int, Visit] | None:
    """The outermost loop that came round between two visits, both passes, and the later's frame."""
    for (loop, first, _), (other, second, level) in zip(
        loop_passes(earlier), loop_passes(later), strict=False
    ):
        if loop is not other:
            break
        if first != second:
            return loop, first, second, level
    return None


def iteration_words(visit: Visit, other: Visit | None) -> str:
    """Names the pass of the loop that tells `visit` from `other`, else of the outermost loop."""
    if other and (between := loop_between(visit, other)):
        return f" in iteration {between[1]}"
    for loop, number, level in loop_passes(visit)[:1]:
        # The first pass of a helper's own loop, over parameters say, tells the reader nothing.
        if number > 1 or level.caller is None or not other or loop in other.site.loops:
            return f" in iteration {number}"
    return ""


def quoted(name: str | None, otherwise: str = "a tensor") -> str:
    return f"`{name}`" if name else otherwise


def listed(items: Sequence[str], most: int = 3) -> str:
    if len(items) > most + 1:
        items = [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def listed_code(names: Iterable[str], most: int = 3) -> str:
    return listed([quoted(name) for name in names], most)


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
