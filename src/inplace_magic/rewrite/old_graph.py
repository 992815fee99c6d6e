"""The part of a graph that an earlier iteration made, and the variables that bring it along."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.liveness import is_read
from inplace_magic.analysis.program import body_of
from inplace_magic.analysis.values import PLAIN_DATA
from inplace_magic.diagnose.places import listed_code, loop_between, loop_passes
from inplace_magic.model.events import Backward, Name, Site, Visit
from inplace_magic.model.objects import GraphNode, Instance, TensorObject, leaves_below, nodes_below
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.source import expressions
from inplace_magic.source.document import Loop

# With one operand that needs a gradient, these pass it on in proportion.
_PROPORTIONAL = ("Mul", "Div", "Dot", "Mv", "Mm", "Index", "Gather", "Where", "MaskedFill")

_COLLECTING = ("AddBackward", "SubBackward", "Cat")

Parents = dict[GraphNode, list[GraphNode]]


@dataclass(frozen=True)
class Holder:
    """A variable, attribute or item, as one frame would write it."""

    path: ast.expr
    frame: Frame

    @property
    def whole(self) -> ast.expr:
        """`states` for `states["low"][0]`."""
        return next(p for p in expressions.chain(self.path) if not isinstance(p, ast.Subscript))


@dataclass
class OldGraph:
    case: Case
    earlier: Backward
    loop: Loop | None  # None if it is a function that runs again
    level: Visit  # of the failing backward, in the frame of that loop or function
    entries: list[GraphNode]

    @property
    def is_left_over(self) -> bool:
        """From a run of an earlier cell, and spent before this one began."""
        return self.earlier is self.case.backward

    @cached_property
    def leaves(self) -> frozenset[int]:
        return leaves_below(self.entries)

    @cached_property
    def names(self) -> list[str]:
        """What to call the holders."""
        paths = (name.code for entry in self.entries for name in self._names(entry)[:1])
        return list(dict.fromkeys(re.sub(r"(\[[^]]*\])+$", "", path) for path in paths))

    @cached_property
    def learners(self) -> str:
        """What to call the leaves behind it: the trained ones, if there are any."""
        leaves = self.leaves & self.case.program.trained or self.leaves
        return listed_code(self.case.named(leaves), 2)

    @cached_property
    def only_behind(self) -> frozenset[int]:
        return cut_off(self.case, self.entries)

    @cached_property
    def is_made_in_loop(self) -> bool:
        """In each pass, and not just once, as a cache is."""
        return all(self._is_remade(entry) or self._feeds_itself(entry) for entry in self.entries)

    @cached_property
    def is_recurrent(self) -> bool:
        is_state = not (self.is_only_summed or self.is_accumulated)
        return is_state and all(map(self._feeds_itself, self.entries))

    @cached_property
    def is_accumulated(self) -> bool:
        """Whether some of it is only added to, and meets no learner on its way to the loss."""
        new = nodes_below(self.case.program.surroundings.roots, self.entries)
        parents = _parents_among(new)
        return any(
            all(node.name.startswith(_COLLECTING) for node in parents.get(entry, ()))
            and not any(n.saves and len(n.children) > 1 for n in _leading_to([entry], parents))
            for entry in self.entries
        )

    @cached_property
    def is_only_summed(self) -> bool:
        """Whether the old part is merely added to the loss, and feeds no computation."""
        new = nodes_below(self.case.program.surroundings.roots, self.entries)
        return not any(
            node.saves and (len(node.children) > 1 or not node.name.startswith(_PROPORTIONAL))
            for node in _leading_to(self.entries, _parents_among(new))
        )

    def is_inside(self, visit: Visit | None) -> bool:
        if visit is None or self.loop is None:
            return visit is not None and any(v.site.function for v in visit.chain())
        return any(loop is self.loop for loop, _, _ in loop_passes(visit))

    def holders(self, entry: GraphNode, site: Site) -> list[Holder]:
        """Those that `site` can see."""
        frame = self.case.frame(site)
        # `self.state` before `model.state`: a function may serve other objects too.
        names = sorted(self._names(entry), key=lambda name: name.is_global)
        paths = dict.fromkeys(name.code for name in names if name.visible_from(site))
        is_guessed = self.is_left_over or not names
        paths = paths or dict.fromkeys(_inside_installed_objects(frame, self._above(entry)))
        for level in entry.made.chain() if entry.made and not paths else ():
            target = expressions.assigned_name(level.site.statement, level.site.node)
            if target and body_of(level.site) is frame.body:
                paths = dict.fromkeys(map(ast.unparse, getattr(target, "elts", [target])))
        parsed = (ast.parse(path, mode="eval").body for path in paths if "[…]" not in path)
        holders = [Holder(path, frame) for path in parsed]
        return [holder for holder in holders if not is_guessed or self._is_input(holder)]

    def _is_input(self, holder: Holder) -> bool:
        """Whether an iteration starts from it, and does not just compute it, like the loss."""
        root = list(expressions.chain(holder.path))[-1]
        if (
            not isinstance(root, ast.Name)
            or not self.loop
            or holder.frame.body is not body_of(self.level.site)
        ):
            return True
        return is_read(root.id, holder.frame.body, self.loop.body[0], inclusive=True)

    def _above(self, entry: GraphNode) -> set[GraphNode]:
        return set(_leading_to([entry], self._parents))

    @cached_property
    def _parents_in_pass(self) -> Parents:
        return _parents_among(nodes_below(self.case.program.surroundings.roots))

    @cached_property
    def _parents(self) -> Parents:
        return _parents_among(self._every_node)

    def _names(self, entry: GraphNode) -> list[Name]:
        failure = self.case.failure
        joins = [join for join in failure.joins if join.made is entry.made]
        tensors = [t for t in self.case.program.tensors if t.node is entry]
        memories = {t.info.memory for t in tensors}.union(*(join.memories for join in joins))
        # A buffer that is written in place has the same memory in every iteration.
        above = self._above(entry)
        buffers = {t.info.memory for t in self.case.program.tensors if t.node in above}
        # The variables as the earlier backward left them say best what was handed on.
        earlier = [join.used_by.scope for join in joins if join.used_by.scope]
        options = [(scope, memories) for scope in (*earlier, failure.scope)]
        options[len(earlier) : len(earlier)] = [(scope, buffers) for scope in earlier]
        options += [(failure.scope, buffers)] * self.is_left_over
        for scope, wanted in options:
            if found := [n for n, t in scope.tensors if t.memory in wanted and t.requires_grad]:
                return found
        return []

    def _is_remade(self, entry: GraphNode) -> bool:
        if entry.made is None or not self.is_inside(entry.made):
            return False
        site = entry.made.site
        made = (node.made for node in self._every_node if node.made)
        return any(visit.site is site and visit.time > self.earlier.time for visit in made)

    def _feeds_itself(self, entry: GraphNode) -> bool:
        if not (self.is_inside(entry.made) or self.is_left_over):
            return False
        for level in self.case.backward.visit.chain():
            for holder in self.holders(entry, level.site):
                now = holder.frame.current(holder.path)
                node = now.node if isinstance(now, TensorObject) else None
                if node and node not in self.entries and nodes_below([node]) & set(self.entries):
                    return True
        if entry.made is None or self.is_left_over:
            return False
        # Its next value may only be made after the backward pass.
        failing = self.case.backward.visit
        above = _leading_to([entry], self._parents_in_pass)
        earlier = (node.made for node in above if node.made and loop_between(node.made, failing))
        return any(self._reads_own_target(visit.site) for visit in (entry.made, *earlier))

    def _reads_own_target(self, site: Site) -> bool:
        """As the previous iteration left it."""
        match site.statement:
            case ast.Assign([target], value):
                if ast.unparse(target) not in map(ast.unparse, ast.walk(value)):
                    return False
            case ast.AugAssign(target):
                pass
            case _:
                return False
        if not isinstance(target, ast.Name):
            return True
        body = body_of(site)
        if self.loop is None or body is not body_of(self.level.site):
            return False
        return is_read(target.id, body, self.loop.body[0], inclusive=True)

    @cached_property
    def _every_node(self) -> set[GraphNode]:
        held = (tensor.node for tensor in self.case.program.tensors if tensor.node)
        return nodes_below([*self.case.program.surroundings.roots, *held])


def _inside_installed_objects(frame: Frame, nodes: set[GraphNode]) -> Iterator[str]:
    """Such as `past.layers[0].keys` in a key-value cache, which the user's scopes do not enter."""
    waiting: list[tuple[str, object]] = [
        (name, value)
        for name, value in frame.seen.items()
        if isinstance(value, Instance)
        and not (value.user_class or value.is_a(nn.Module, *PLAIN_DATA))
    ]
    seen = set()
    for path, value in waiting:
        if isinstance(value, TensorObject) and value.node in nodes:
            yield path
        elif isinstance(value, Instance) and value not in seen and not value.is_a(nn.Module):
            seen.add(value)
            waiting += [(f"{path}.{name}", member) for name, member in value.attributes.items()]
            keyed = (pair for pair in value.items.items() if isinstance(pair[0], int | str))
            waiting += [(f"{path}[{key!r}]", member) for key, member in keyed]


def cut_off(case: Case, nodes: list[GraphNode]) -> frozenset[int]:
    """The trained leaves that no loss would reach if `nodes` were detached."""
    roots, line = case.program.surroundings.roots, case.backward.visit.site.node
    others = (other.leaves for other in case.trace.backwards if other.visit.site.node is not line)
    reached = leaves_below(roots, nodes).union(*others)
    return leaves_below(nodes) & case.program.trained - reached


def _parents_among(nodes: set[GraphNode]) -> Parents:
    parents: Parents = {}
    for node in nodes:
        for child in node.children:
            parents.setdefault(child, []).append(node)
    return parents


def _leading_to(targets: list[GraphNode], parents: Parents) -> Iterator[GraphNode]:
    seen, waiting = set(targets), list(targets)
    while waiting:
        for parent in parents.get(waiting.pop(), ()):
            if parent not in seen:
                seen.add(parent)
                waiting.append(parent)
                yield parent


def faulty_and_above(case: Case) -> set[GraphNode]:
    """The nodes that the failing backward cannot run, and those that lead to them."""
    faulty = _faulty(case)
    parents = _parents_among(nodes_below(case.program.surroundings.roots))
    return {*faulty, *_leading_to(faulty, parents)}


def spoiled_leaves(case: Case) -> frozenset[int]:
    """Those that the failing backward can reach only through a stale or freed node."""
    return leaves_below(_faulty(case))


def _faulty(case: Case) -> list[GraphNode]:
    older = _from_earlier_cells(case) if case.failure.raised == "freed" else set()
    nodes = nodes_below(case.program.surroundings.roots)
    found = [node for node in nodes if node.is_faulty or _is_freed(node) or node in older]
    if not found:
        raise Declined
    return found


def _is_freed(node: GraphNode) -> bool:
    return node.saves and node.used_by is not None and not node.used_by.retains


def old_graph(case: Case) -> OldGraph:
    failure, now = case.failure, case.backward
    before = [each for each in case.trace.backwards if each.time < now.time]
    if not before:
        return _left_by_earlier_run(case)
    if failure.joins and (failure.freed or failure.stale):
        made = {join.made for join in failure.joins}
        earlier = max((join.used_by for join in failure.joins), key=lambda each: each.time)
        nodes = nodes_below(case.program.surroundings.roots)
        entries = _topmost(case, {node for node in nodes if node.made in made})
    else:
        earlier = before[-1]
        entries = _topmost(case, _from_earlier_cells(case)) if failure.raised == "freed" else []
    if not entries:
        raise Declined
    if between := loop_between(earlier.visit, now.visit):
        return OldGraph(case, earlier, between[0], between[3], entries)
    if earlier.visit.site is now.visit.site:  # a function that is called again
        levels = (v for v in now.visit.chain() if isinstance(body_of(v.site), ast.FunctionDef))
        return OldGraph(case, earlier, None, next(levels, now.visit), entries)
    raise Declined


def _topmost(case: Case, old: set[GraphNode]) -> list[GraphNode]:
    new = nodes_below(case.program.surroundings.roots, old)
    met = {*case.program.surroundings.roots, *(child for node in new for child in node.children)}
    return sorted(met & old, key=lambda node: node.made.time if node.made else 0)


def _left_by_earlier_run(case: Case) -> OldGraph:
    """The first backward fails, because the same loop has been run, and has failed, before."""
    old = _from_earlier_cells(case)
    loops = loop_passes(case.backward.visit)
    if not loops or not old.issuperset(_faulty(case)):
        raise Declined
    loop, _, level = loops[-1]
    return OldGraph(case, case.backward, loop, level, _topmost(case, old))


def _from_earlier_cells(case: Case) -> set[GraphNode]:
    """Apart from mere views of a leaf, which have no record in any cell."""
    nodes, sites = nodes_below(case.program.surroundings.roots), set(case.trace.sites)
    new = [node for node in nodes if node.made and node.made.site in sites]
    saving = [node for node in nodes if node.saves]
    parents = _parents_among(nodes)
    return {*saving, *_leading_to(saving, parents)} - {*new, *_leading_to(new, parents)}
