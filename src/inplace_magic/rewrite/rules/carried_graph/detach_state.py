"""State that an iteration hands to the next should bring its values along, but not its graph."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from inplace_magic.analysis.effects import locations
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.program import body_of
from inplace_magic.model.objects import Instance, Object, nodes_below
from inplace_magic.model.timeline import Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import without_retain_graph
from inplace_magic.rewrite.blocks import around, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import Holder, OldGraph, in_use, old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.attributes import settings_of_holder
from inplace_magic.rewrite.rules.carried_graph.detaching import (
    cut_off,
    detached,
    detaching_lines,
    nodes_in,
    require_gradient_left,
)
from inplace_magic.rewrite.rules.carried_graph.guards import guard_on_entry
from inplace_magic.rewrite.rules.carried_graph.stores import stores_of
from inplace_magic.source.expressions import start
from inplace_magic.source.names import is_store, own_nodes, parameters_of
from inplace_magic.words import listed_code


@rule("detach the state between iterations")
def detach_state(case: Case) -> Iterator[Candidate]:
    """Detach the state that carries one iteration's graph into the next.

    Before:
        h = torch.zeros(4, 2)
        for i in range(3):
            h = rnn(x, h)
            h.sum().backward()
            rnn_opt.step()

    After:
        h = torch.zeros(4, 2)
        for i in range(3):
            h = rnn(x, h)
            h.sum().backward()
            h = h.detach()
            rnn_opt.step()
    """
    old = old_graph(case)
    require_gradient_left(case, old.entries)
    paths, edit = _detach_after_backward(old) or _detach_on_entry(old)
    names = listed_code(paths)
    has_other_reading = stores_of(old) or _may_get_learner(old, paths) or _has_unused_reset(old)
    is_state = _is_recurrent(old) and not has_other_reading
    if old.is_only_summed:
        when = "if only this iteration's part should be trained on"
    else:
        when = f"if {names} should carry its values over"
    yield Candidate(
        (*without_retain_graph(case), edit),
        f"detach {names} after each backward",
        Standing.READING if is_state else Standing.CHOICE,
        "Its values carry over, but backward no longer goes back into earlier iterations.",
        when,
        stops_gradients=case.named(cut_off(case, old.entries)),
    )


def _is_recurrent(old: OldGraph) -> bool:
    is_running_sum = old.is_only_summed or old.is_accumulated
    return not is_running_sum and all(map(old.feeds_itself, old.entries))


def _has_unused_reset(old: OldGraph) -> bool:
    """Say whether the state's class has a method that resets it, which training never calls."""
    holders = (holder for entry in old.entries for holder in old.holders(entry, old.level.site))
    settings = (setting for holder in holders for setting in settings_of_holder(holder))
    resets = {setting.method.node for setting in settings if setting.is_in_reset_method}
    callers = (caller for body in resets for _, caller, _ in old.case.program.callers(body))
    return bool(resets) and all(getattr(each.body, "name", "") == "__init__" for each in callers)


def _may_get_learner(old: OldGraph, paths: list[str]) -> bool:
    """Say whether another branch hands the state a learner, ahead of the backward."""
    case, frame = old.case, old.case.frame(old.level.site)
    held = case.program.held
    learners = (held & case.program.used_by_other_branches) | (held - case.backward.leaves)
    for assignment in _assignments_up_to_backward(old, frame):
        if ast.unparse(assignment.targets[0]) in paths:
            effects = case.effects([assignment], frame)
            if effects.forwards & learners or effects.reads & locations("memory", learners):
                return True
    return False


def _assignments_up_to_backward(old: OldGraph, frame: Frame) -> list[ast.Assign]:
    """Return the assignments between the statement that makes the state and the backward."""
    block = old.loop.body if old.loop else frame.statements
    making = (statement_in(block, entry.made) for entry in old.entries if entry.made)
    first = min(map(start, filter(None, making)), default=(0, 0))
    last = start(statement_of(old.level.site))
    assignments = (node for node in own_nodes(*block) if isinstance(node, ast.Assign))
    return [assignment for assignment in assignments if first < start(assignment) < last]


def _detach_after_backward(old: OldGraph) -> tuple[list[str], Edit] | None:
    """Return the paths of the state, and an edit in the innermost frame that can see all of it."""
    for level in old.case.backward.visit.chain():
        site = level.site
        if not site.function and old.loop is None:
            return None
        statement = _last_backward(old, site)
        by_entry = [in_use(old.holders(entry, site), statement) for entry in old.entries]
        if all(by_entry) and not isinstance(statement, ast.Return):
            holders = list(itertools.chain(*by_entry))
            paths = list(dict.fromkeys(ast.unparse(holder.whole) for holder in holders))
            lines = detaching_lines(old.case, holders)
            return paths, edits.insert_after(site.document, statement, *lines)
    return None


def _last_backward(old: OldGraph, site: Site) -> ast.stmt:
    """Return the iteration's last statement with a backward, since each needs the whole graph."""
    frame, last = old.case.frame(site), statement_of(site)
    for statement in itertools.takewhile(lambda each: each is not old.loop, around(site)):
        block = site.document.block_of(statement)
        for later in block[block.index(statement) + 1 :]:
            if old.case.effects([later], frame).runs_backward:
                last = later
        if isinstance(statement, ast.For | ast.While) and last in ast.walk(statement):
            last = statement
    return last


def _detach_on_entry(old: OldGraph) -> tuple[list[str], Edit]:
    """Detach the state at the top of a method that a framework calls, and runs the backward of."""
    site, method = _outermost_method(old)
    frame = old.case.frame(site)
    state = _state_of_owner(old, method, frame)
    if not state:
        raise _no_place_to_detach(old)
    lines = []
    for path, value in state.items():
        guard = guard_on_entry(old.case, Holder(ast.parse(path, mode="eval").body, frame), value)
        lines += [
            f"if {guard}:",
            f"{edits.indent_step(site.document)}{path} = {detached(path, value)}",
        ]
    first = method.body[0] if ast.get_docstring(method) is None else method.body[1]
    return list(state), edits.insert_before(site.document, first, *lines)


def _outermost_method(old: OldGraph) -> tuple[Site, ast.FunctionDef]:
    """Return the outermost function in which the state was made, and the site in it."""
    made = old.entries[0].made
    if made and old.loop is None:
        sites = [level.site for level in made.chain() if level.site.function]
        method = body_of(sites[-1]) if sites else None
        if isinstance(method, ast.FunctionDef) and parameters_of(method):
            return sites[-1], method
    raise _no_place_to_detach(old)


def _state_of_owner(old: OldGraph, method: ast.FunctionDef, frame: Frame) -> dict[str, Object]:
    """Return, by path, the attributes of `self` that the code assigns and that hold the graph."""
    this = parameters_of(method)[0]
    owner = next((value for value in frame.lookup(this) if isinstance(value, Instance)), None)
    if owner is None:
        return {}
    assigned = _assigned_attributes(old.case, method)
    return {
        f"{this}.{name}": value
        for name, value in owner.attributes.items()
        if name in assigned and not nodes_below(nodes_in(value)).isdisjoint(old.entries)
    }


def _assigned_attributes(case: Case, method: ast.FunctionDef) -> set[str]:
    statements = (statement for frame in case.program.frames for statement in frame.statements)
    return {
        node.attr
        for node in (*own_nodes(*statements), *ast.walk(method))
        if isinstance(node, ast.Attribute) and is_store(node)
    }


def _no_place_to_detach(old: OldGraph) -> Declined:
    if old.names:
        return Declined(f"no place was found to detach {listed_code(old.names)} between iterations")
    return Declined("no variable was found that holds the result of the earlier iteration")
