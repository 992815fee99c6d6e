"""Tells what a copy costs: how large it is, and how often the run would have made it."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable

from inplace_magic.model.timeline import Layout, Save, Site, Visit
from inplace_magic.rewrite.case import Case


def size_in_bytes(layout: Layout) -> int:
    return math.prod(layout.shape) * layout.width


def times_run(case: Case, site: Site) -> int:
    """Return how often the expression at `site` ran, for all its callers together."""
    return sum(other.count for other in case.trace.sites if other.node is site.node)


def runs_of(case: Case, statement: ast.stmt, visit: Visit) -> int:
    """Estimate how often a statement around `visit` ran. It may be one of the visit's loops."""
    site = visit.site
    outside = len(site.document.loops_around(statement))
    if outside == len(site.loops):
        return times_run(case, site)
    # Only the first visits are kept, so all that is sure of a loop is how many passes those saw.
    passes = max(math.prod(each.passes[outside:]) for each in (visit, *site.visits))
    return max(1, times_run(case, site) // passes)


def bytes_to_protect(case: Case, saves: Iterable[Save]) -> int:
    """Return the size of the copies that `protect_saves` makes in one run of each line."""
    return sum(size for size, _ in _copies(case, saves))


def copies_to_protect(case: Case, saves: Iterable[Save]) -> int:
    return sum(times_run(case, site) for _, site in _copies(case, saves))


def _copies(case: Case, saves: Iterable[Save]) -> list[tuple[int, Site]]:
    """Return the size and the site of each `.clone()`. One may serve the saves of many visits."""
    found: dict[ast.AST | None, tuple[int, Site]] = {}
    for save in saves:
        site, example = save.visit.site, case.names.example(save) or save
        operands = case.names.saved_operands(save)
        for operand in operands:
            tensor = case.names.value(example.visit, operand) or save
            found.setdefault(operand, (size_in_bytes(tensor.layout), site))
        if not operands:
            found.setdefault(site.node, (size_in_bytes(save.layout), site))
    return list(found.values())
