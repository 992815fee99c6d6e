"""Fixes for a backward pass that runs into the graph of an earlier one."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.places import loop_between, loop_passes
from inplace_magic.events import BackwardFailure, GraphJoin, Trace, Visit
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import (
    backward_call,
    calls_of,
    name_parameters,
    own_block,
    parameters_of,
)
from inplace_magic.rewrite.edits import Candidate, CannotEdit, Edit
from inplace_magic.source import expressions
from inplace_magic.source.document import Loop


def repeating_loop(failure: BackwardFailure) -> tuple[Loop, Visit] | None:
    """The loop that came round since the earlier backward, and the visit in its frame."""
    if failure.backward is None:
        return None
    for join in failure.joins:
        if between := loop_between(join.used_by.visit, failure.backward.visit):
            return between[0], between[3]
    return None


def is_inside(join: GraphJoin, loop: Loop) -> bool:
    return any(around is loop for around, _, _ in loop_passes(join.made))


def drop_retain_graph(trace: Trace) -> list[Edit]:
    sites = {backward.visit.site for backward in trace.backwards}
    site = sites.pop()
    flag = expressions.keyword(site.node, "retain_graph")
    calls = list(calls_of(site.document.tree.body, "backward", "grad"))
    if sites or len(calls) > 1 or flag is None or not isinstance(site.node, ast.Call):
        return []
    return [edits.remove_argument(site.document, site.node, flag)]


def spare_shared_part(failure: BackwardFailure) -> Iterator[Candidate]:
    """The first backward went further than its own step needed, as with an undetached fake."""
    found = []
    for site, earlier in {used_by.visit.site: used_by for _, used_by in failure.freed}.items():
        block, index = own_block(site)
        step = next(calls_of(block[index + 1 :], "step", "backward"), None)
        wanted = parameters_of(step, failure.scope) if step else None
        if not wanted or wanted & failure.leaves_below_fault or not wanted <= earlier.leaves:
            return
        inputs = name_parameters(wanted, failure.scope, site)
        if inputs is None:
            raise CannotEdit
        found.append(edits.add_argument(site.document, backward_call(site), f"inputs={inputs}"))
    if found:
        yield Candidate(
            tuple(found),
            "stop the first backward at the parameters that its step uses",
            "The first loss no longer sends gradients into the part that the second one needs.",
            drops_gradients=True,
        )


def keep_graph(failure: BackwardFailure) -> Iterator[Candidate]:
    """`retain_graph=True` is right only when nothing behind the shared part has been updated."""
    if not failure.freed or failure.backward is None:
        return
    if failure.backward.leaves & failure.written:
        return
    found = []
    for site in {used_by.visit.site for _, used_by in failure.freed}:
        call = site.node
        takes_flag = expressions.called_name(call) in ("backward", "grad")
        if not (isinstance(call, ast.Call) and takes_flag):
            return
        if expressions.keyword(call, "retain_graph"):
            return
        found.append(edits.add_argument(site.document, call, "retain_graph=True"))
    yield Candidate(tuple(found), "keep the graph for the second backward")
