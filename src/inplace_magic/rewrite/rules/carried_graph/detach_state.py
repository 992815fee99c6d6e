"""Detaches what carries one iteration's graph into the next."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from inplace_magic.analysis import values
from inplace_magic.analysis.bindings import own_nodes, parameters_of
from inplace_magic.analysis.effects import locations
from inplace_magic.analysis.program import body_of
from inplace_magic.diagnose.places import listed_code
from inplace_magic.model.events import Site
from inplace_magic.model.objects import (
    Instance,
    TensorObject,
    nodes_below,
)
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import (
    without_retain_graph,
)
from inplace_magic.rewrite.blocks import around, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import (
    Holder,
    OldGraph,
    old_graph,
)
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.detaching import cut_off, detached, detaching, in_use
from inplace_magic.rewrite.rules.carried_graph.stores import stores_of
from inplace_magic.source.expressions import start


@rule("detach the state between iterations")
def detach_state(case: Case) -> Iterator[Candidate]:
    old = old_graph(case)
    holders, edit = _after_backward(case, old) or _on_entry(case, old)
    names = listed_code(dict.fromkeys(ast.unparse(holder.whole) for holder in holders))
    is_state = _is_recurrent(old) and not (stores_of(old) or _may_get_learner(case, old, holders))
    yield Candidate(
        (*without_retain_graph(case), edit),
        f"detach {names} after each backward",
        Standing.READING if is_state else Standing.CHOICE,
        "This changes the computation: values carry over, but gradients stop at each iteration.",
        "if only this iteration's part should be trained on"
        if old.is_only_summed
        else f"if {names} should carry its values over",
        case.named(cut_off(case, old.entries)),
    )


def _is_recurrent(old: OldGraph) -> bool:
    is_state = not (old.is_only_summed or old.is_accumulated)
    return is_state and all(map(old.feeds_itself, old.entries))


def _may_get_learner(case: Case, old: OldGraph, holders: list[Holder]) -> bool:
    """Whether a branch that has not run hands the state a learner, just ahead of the backward."""
    site, frame = old.level.site, case.frame(old.level.site)
    block = old.loop.body if old.loop else frame.statements
    made = (statement_in(block, entry.made) for entry in old.entries if entry.made)
    first, last = min(map(start, filter(None, made)), default=(0, 0)), start(statement_of(site))
    names = {ast.unparse(holder.whole) for holder in holders}
    learners = case.program.used_by_other_branches & case.program.held
    for node in own_nodes(*block):
        if (
            isinstance(node, ast.Assign)
            and first < start(node) < last
            and ast.unparse(node.targets[0]) in names
        ):
            done = case.effects([node], frame)
            if done.forwards & learners or done.reads & locations("memory", learners):
                return True
    return False


def _after_backward(case: Case, old: OldGraph) -> tuple[list[Holder], Edit] | None:
    for level in case.backward.visit.chain():
        site = level.site
        if not site.function and old.loop is None:
            return None
        statement = _last_backward(case, old, site)
        found = [in_use(old.holders(entry, site), statement) for entry in old.entries]
        if all(found) and not isinstance(statement, ast.Return):
            holders = [holder for group in found for holder in group]
            return holders, edits.insert_after(site.document, statement, *detaching(case, holders))
    return None


def _last_backward(case: Case, old: OldGraph, site: Site) -> ast.stmt:
    """So that each backward of the iteration still sees the whole graph."""
    frame, last = case.frame(site), statement_of(site)
    for statement in itertools.takewhile(lambda each: each is not old.loop, around(site)):
        block = site.document.block_of(statement)
        later = (
            s for s in block[block.index(statement) + 1 :] if case.effects([s], frame).runs_backward
        )
        last = [last, *later][-1]
        if isinstance(statement, ast.For | ast.While):
            last = statement if last in ast.walk(statement) else last
    return last


def _on_entry(case: Case, old: OldGraph) -> tuple[list[Holder], Edit]:
    """For a step function that a framework calls, and whose backward the framework runs."""
    made = old.entries[0].made
    site = (
        next((v.site for v in reversed(list(made.chain())) if v.site.function), None)
        if made
        else None
    )
    function = body_of(site) if site else None
    if (
        old.loop
        or site is None
        or not isinstance(function, ast.FunctionDef)
        or not parameters_of(function)
    ):
        raise Declined
    frame, this = case.frame(site), parameters_of(function)[0]
    owners = [v for v in frame.lookup(this) if isinstance(v, Instance)]
    assigned = {
        n.attr
        for f in case.program.frames
        for n in own_nodes(*f.statements)
        if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)
    }
    assigned |= {
        n.attr
        for n in ast.walk(function)
        if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)
    }
    lines, holders, step = [], [], edits.indent_step(site.document)
    for name, value in (pair for owner in owners[:1] for pair in owner.attributes.items()):
        nodes = [
            v.node for v in values.reachable([value]) if isinstance(v, TensorObject) and v.node
        ]
        if name in assigned and not nodes_below(nodes).isdisjoint(old.entries):
            text = f"{this}.{name}"
            lines += [f"if {text} is not None:", f"{step}{text} = {detached(text, value)}"]
            holders.append(Holder(ast.parse(text, mode="eval").body, frame))
    if not lines:
        raise Declined
    first = function.body[ast.get_docstring(function) is not None]
    return holders, edits.insert_before(site.document, first, *lines)
