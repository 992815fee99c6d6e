"""Detaching a result that is computed once and used in every iteration."""

from __future__ import annotations

import ast

from inplace_magic.diagnose.places import listed_code, loop_passes
from inplace_magic.model.objects import (
    GraphNode,
    TensorObject,
)
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import statement_in
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import (
    OldGraph,
    old_graph,
)
from inplace_magic.rewrite.rules.carried_graph.detaching import detaching, in_use


def detaching_once(case: Case, old: OldGraph) -> tuple[list[Edit], str]:
    """The edits, and what to call the result."""
    found: list[Edit] = []
    for entry in old.entries:
        found += _where_made(case, entry) or _before_loop(case, old, entry)
    return found, listed_code(old.names) or "it"


def _where_made(case: Case, entry: GraphNode) -> list[Edit]:
    """At its outermost assignment, so that other calls of a helper keep their graph."""
    if entry.made is None:
        return []
    old = old_graph(case)
    sites = [
        level.site
        for level in entry.made.chain()
        if not old.is_inside(level) or level is entry.made
    ]
    match sites[-1].statement:
        case ast.Assign([ast.Name() | ast.Attribute() as target], value):
            held = case.frame(sites[-1]).resolve(target)
            if any(isinstance(each, TensorObject) and each.node is entry for each in held):
                return edits.append(sites[-1].document, value, ".detach()")
    return []


def _before_loop(case: Case, old: OldGraph, entry: GraphNode) -> list[Edit]:
    for loop, _, level in loop_passes(case.backward.visit):
        if entry.made is None or not statement_in([loop], entry.made):
            holders = in_use(old.holders(entry, level.site), loop, inclusive=True)
            if holders:
                return [edits.insert_before(level.site.document, loop, *detaching(case, holders))]
    raise Declined
