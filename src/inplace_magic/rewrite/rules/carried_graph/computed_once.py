"""Edits that detach a result which is computed once and used in every iteration."""

from __future__ import annotations

import ast

from inplace_magic.diagnose.places import listed_code, loop_passes
from inplace_magic.model.objects import GraphNode, TensorObject
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import statement_in
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import OldGraph
from inplace_magic.rewrite.rules.carried_graph.detaching import detaching_lines, in_use


def detach_once(old: OldGraph) -> list[Edit]:
    found: list[Edit] = []
    for entry in old.entries:
        found += _detach_where_made(old, entry) or _detach_before_loop(old, entry)
    return found


def _detach_where_made(old: OldGraph, entry: GraphNode) -> list[Edit]:
    """Detach it at its outermost assignment, so that other calls of a helper keep their graph."""
    if entry.made is None:
        return []
    *_, site = (
        level.site
        for level in entry.made.chain()
        if level is entry.made or not old.is_inside(level)
    )
    match site.statement:
        case ast.Assign([ast.Name() | ast.Attribute() as target], value):
            held = old.case.frame(site).resolve(target)
            if any(isinstance(each, TensorObject) and each.node is entry for each in held):
                return edits.append(site.document, value, ".detach()")
    return []


def _detach_before_loop(old: OldGraph, entry: GraphNode) -> list[Edit]:
    for loop, _, level in loop_passes(old.case.backward.visit):
        if entry.made and statement_in([loop], entry.made):
            continue
        if holders := in_use(old.holders(entry, level.site), loop, inclusive=True):
            lines = detaching_lines(old.case, holders)
            return [edits.insert_before(level.site.document, loop, *lines)]
    names = listed_code(old.names) or "the result"
    raise Declined(f"no place was found to detach {names} before its first use")
