"""One tensor may carry all of a loss's gradient that no step uses, as a GAN's fake does."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TypeGuard

from inplace_magic.analysis.effects import NONE, Effects, Location
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.program import body_of
from inplace_magic.model.objects import Constant, GraphNode, leaves_below, nodes_below
from inplace_magic.model.timeline import Backward, Site, Visit
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import (
    SAME_UPDATES,
    demand_of,
    in_words,
    never_stepped,
    own_demand,
)
from inplace_magic.rewrite.blocks import statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import faulty_and_above, spoiled_leaves
from inplace_magic.rewrite.retaining import loss_node, node_held_by, without_needless_retaining
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.backward_args.shared_graph import (
    later_backwards,
    leading_to,
    require_no_update_between,
)
from inplace_magic.source import expressions
from inplace_magic.source.names import is_store, own_nodes
from inplace_magic.words import listed_code

_NO_CARRIER = "no variable carries all of the gradient that this loss does not need"
_MOST_EDITS = 3
_HOLDING = ("variable", "attribute", "state")
_WITHOUT_GRAPH = ("detach", "data", "item", "shape", "size", "device", "dtype", "requires_grad")


@dataclass(frozen=True)
class Cut:
    """A cut is one statement's uses of the tensor that has `node`. Each is to be detached."""

    level: Visit
    uses: tuple[ast.expr, ...]
    node: GraphNode


@rule("detach what the loss should not train")
def detach_input(case: Case) -> Iterator[Candidate]:
    """Detach a tensor where a loss uses it, if no step uses the gradient that flows through it.

    Before:
        fake = gen(x)
        gen_loss = dis(fake).mean()
        dis_loss = dis(fake).sum()
        gen_loss.backward(retain_graph=True)
        gen_opt.step()
        dis_opt.zero_grad()
        dis_loss.backward()
        dis_opt.step()

    After:
        fake = gen(x)
        gen_loss = dis(fake).mean()
        dis_loss = dis(fake.detach()).sum()
        gen_loss.backward(retain_graph=True)
        gen_opt.step()
        dis_opt.zero_grad()
        dis_loss.backward()
        dis_opt.step()
    """
    backward, roots = _backward_to_stop(case)
    needed = own_demand(case, backward)
    if not needed & backward.leaves:
        raise Declined(_NO_CARRIER, at=backward.visit.site)
    cuts, kept = _cuts(case, roots, needed)
    found = {use: cut.level.site.document for cut in cuts for use in cut.uses}
    if not 0 < len(found) <= _MOST_EDITS:
        raise Declined(_NO_CARRIER, at=backward.visit.site)
    for cut in cuts:
        _require_only_for(case, cut, backward)
        _require_no_other_branch(case, cut, found)
    running = kept if backward is case.backward else nodes_below(case.surroundings.roots)
    names = listed_code(dict.fromkeys(document.brief(use) for use, document in found.items()))
    dropped = backward.leaves - {node.leaf for node in kept}
    yield Candidate(
        (
            *(edit for use in found for edit in edits.append(found[use], use, ".detach()")),
            *without_needless_retaining(case, running),
        ),
        f"detach {names}, so that the gradient of this loss stops there",
        Standing.READING,
        f"{SAME_UPDATES} No step used this loss's gradient for {in_words(case, dropped)}.",
        "if this loss should train only what its own step updates",
        never_stepped(case, dropped),
        only_drops_unread_gradients=True,
    )


def _backward_to_stop(case: Case) -> tuple[Backward, list[GraphNode]]:
    """Return the backward that need not enter the spoiled part, with the roots of its graph."""
    needed = own_demand(case, case.backward) & spoiled_leaves(case)
    if not needed:
        if later := later_backwards(case):
            raise Declined("this backward would meet the same fault next", at=later[0])
        return case.backward, case.surroundings.roots
    freeing = {backward for _, backward in case.failure.freed}
    if len(freeing) != 1 or (root := loss_node(case, *freeing)) is None:
        reason = f"the gradient that this line gives {in_words(case, needed)} may be used later"
        raise Declined(reason, at=case.backward.visit.site)
    require_no_update_between(case)
    return freeing.pop(), [root]


def _leading_only_to(
    faulty: set[GraphNode], needed: frozenset[int], graph: set[GraphNode]
) -> set[GraphNode]:
    """Return the nodes that lead to the fault, and to no leaf whose gradient is `needed`."""
    leaves = {node for node in graph if node.leaf in needed}
    return leading_to(faulty, graph) - leading_to(leaves, graph)


def _cuts(
    case: Case, roots: list[GraphNode], needed: frozenset[int]
) -> tuple[list[Cut], set[GraphNode]]:
    """Return the first cuts on every way from the roots to the fault, and the nodes that stay."""
    faulty = {node for node in faulty_and_above(case) if node.is_faulty}
    spare = _leading_only_to(faulty, needed, nodes_below(roots))
    cuts, kept, waiting = [], set(), [(root, root.made) for root in roots]
    while waiting:
        node, made = waiting.pop()
        if node in faulty:
            raise Declined(_NO_CARRIER, at=made.site if made else None)
        if node in kept:
            continue
        kept.add(node)
        for child in node.children:
            if child in spare and made and (cut := _cut_at(case, made, child)):
                cuts.append(cut)
            else:
                waiting.append((child, child.made or made))
    return cuts, kept


def _cut_at(case: Case, made: Visit, node: GraphNode) -> Cut | None:
    """Find the tensor in the outermost statement that led to `made`, and that did not make it."""
    for level in reversed(list(made.chain())):
        statement = level.site.statement
        if statement is None or hasattr(statement, "body"):
            continue
        is_older = node.made is None or not statement_in([statement], node.made)
        paths = [each for each in own_nodes(statement) if _is_use(each, case.frame(level.site))]
        uses = tuple(each for each in paths if node_held_by(case, level, each) is node)
        if uses and is_older:
            return Cut(level, uses, node)
    return None


def _is_use(node: ast.AST, frame: Frame) -> TypeGuard[ast.expr]:
    """Tell whether `node` reads a variable, an attribute or an item that is always a tensor."""
    if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript) or is_store(node):
        return False
    if getattr(frame.document.parent(node), "attr", None) in _WITHOUT_GRAPH:
        return False
    return not any(isinstance(value, Constant) for value in frame.resolve(node))


def _require_no_other_branch(case: Case, cut: Cut, detached: Collection[ast.expr]) -> None:
    """Decline if a branch that this pass has not taken may bring the same tensor into the loss."""
    paths, frame = set(map(ast.unparse, cut.uses)), case.frame(cut.level.site)
    for block in _branches_not_taken(case, cut.level.site):
        values = (n.value for n in own_nodes(*block) if isinstance(n, ast.Assign | ast.AugAssign))
        for use in own_nodes(*values):
            if use not in detached and _is_use(use, frame) and ast.unparse(use) in paths:
                raise Declined("this line may use the same tensor in other iterations", use)


def _branches_not_taken(case: Case, site: Site) -> Iterator[list[ast.stmt]]:
    """Yield the branches in the site's function that it is not in, and that run no backward."""
    frame, statement = case.frame(site), statement_of(site)
    taken = {statement, *site.document.ancestors(statement)}
    for branch in own_nodes(*frame.statements):
        for block in (branch.body, branch.orelse) if isinstance(branch, ast.If) else ():
            if taken.isdisjoint(block) and not case.effects(block, frame).runs_backward:
                yield block


def _require_only_for(case: Case, cut: Cut, backward: Backward) -> None:
    """Decline unless the statement's results serve this backward and no other."""
    frames = {level.caller for level in backward.visit.chain()}
    levels = list(cut.level.chain())
    shared = next(index for index, level in enumerate(levels) if level.caller in frames)
    for level in levels[:shared]:
        if len({call for call, _, _ in case.program.callers(body_of(level.site))}) > 1:
            raise Declined("this line may also run for another loss", at=level.site)
    if leaves_below([cut.node]) & demand_of(case, backward, body_of(levels[shared].site)).leaves:
        raise Declined("this line may also run for another loss", at=levels[shared].site)
    if any(each.creates_graph and each.time > cut.level.time for each in case.trace.backwards):
        raise Declined("a gradient that is part of the loss may need this graph", cut.level.site)
    results: frozenset[Location] = frozenset()
    for level in levels[shared:]:
        results = _follow_results(case, level, results, backward, is_source=level is levels[shared])


def _follow_results(
    case: Case, level: Visit, results: frozenset[Location], backward: Backward, *, is_source: bool
) -> frozenset[Location]:
    """Return all that is computed from `results` in the rest of a function, up to its end."""
    frame, start = case.frame(level.site), statement_of(level.site)
    written = case.effects([start], frame).writes
    results |= _variables(written) if is_source else _variables(written, "variable")
    nodes = (node for node in own_nodes(*frame.statements) if not hasattr(node, "body"))
    simple = sorted((node for node in nodes if isinstance(node, ast.stmt)), key=expressions.start)
    for statement in (
        each for each in simple if expressions.start(each) > expressions.start(start)
    ):
        effects = case.effects([statement], frame)
        if results.isdisjoint(effects.reads):
            results -= _variables(effects.writes, "variable")
        elif _runs_other_backward(case, statement, frame, backward):
            raise Declined("this backward may need the same result, with its graph", statement)
        else:
            results |= _variables(effects.writes)
    return results


def _runs_other_backward(case: Case, statement: ast.stmt, frame: Frame, own: Backward) -> bool:
    call = own.visit.site.node
    left_out: dict[ast.AST, Effects] = (
        {call: NONE} if call and statement_in([statement], own.visit) else {}
    )
    return case.program.reading_backwards(left_out).of([statement], frame).runs_backward


def _variables(found: frozenset[Location], *kinds: str) -> frozenset[Location]:
    return frozenset(each for each in found if each.kind in (kinds or _HOLDING))
