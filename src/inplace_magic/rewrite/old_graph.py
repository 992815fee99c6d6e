"""Finds the part of a graph that an earlier backward has been through, and what still holds it."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.liveness import is_read
from inplace_magic.analysis.program import body_of
from inplace_magic.analysis.values import PLAIN_DATA, is_a, parameters
from inplace_magic.diagnose.places import loop_between, loop_passes
from inplace_magic.model.objects import (
    GraphNode,
    Instance,
    Object,
    TensorObject,
    leaves_below,
    nodes_below,
)
from inplace_magic.model.timeline import Backward, Name, Scope, Site, Visit
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.source import expressions
from inplace_magic.source.document import Loop
from inplace_magic.source.names import is_local
from inplace_magic.words import listed_code

# These nodes pass a gradient on in proportion, if only one of their operands needs it.
_PROPORTIONAL = ("Mul", "Div", "Dot", "Mv", "Mm", "Index", "Gather", "Where", "MaskedFill")
_COLLECTING = ("AddBackward", "SubBackward", "Cat")

Parents = dict[GraphNode, list[GraphNode]]


@dataclass(frozen=True)
class Holder:
    """A holder is a variable, attribute or item, as one frame would write it."""

    path: ast.expr
    frame: Frame

    @property
    def whole(self) -> ast.expr:
        """Return the path without its indices: `states` for `states["low"][0]`."""
        parts = expressions.chain(self.path)
        return next(part for part in parts if not isinstance(part, ast.Subscript))


@dataclass
class OldGraph:
    """An old graph is the part of the failing backward's graph that an earlier iteration used too.

    The failing backward comes into it at the nodes `entries`. It was either made by the previous
    iteration, as recurrent state is, or made once, as a cache is. The user's variables that bring
    it along are its holders.
    """

    case: Case
    earlier: Backward
    loop: Loop | None  # None if it is a function that runs again
    level: Visit  # of the failing backward, in the frame of that loop or function
    entries: list[GraphNode]

    @property
    def is_left_over(self) -> bool:
        """It comes from the run of an earlier cell, and was freed before this run began."""
        return self.earlier is self.case.backward

    @cached_property
    def leaves(self) -> frozenset[int]:
        return leaves_below(self.entries)

    @cached_property
    def names(self) -> list[str]:
        """Return the best name of each entry's holder, without indices."""
        paths = (path for entry in self.entries for path in self._paths_of(entry)[:1])
        return list(dict.fromkeys(re.sub(r"(\[[^]]*\])+$", "", path) for path in paths))

    @cached_property
    def learners(self) -> str:
        """List the trained leaves behind it in words, or all its leaves if none is trained."""
        trained = self.leaves & self.case.program.trained
        return listed_code(self.case.named(trained or self.leaves), 2)

    def verb(self, singular: str, plural: str) -> str:
        """Return the words that agree with `names`."""
        return singular if len(self.names) < 2 else plural

    @cached_property
    def forgotten(self) -> frozenset[int]:
        """Return each `nn.Parameter` behind it that seems to have been left out of training.

        No optimizer holds it, and it is no part of a layer or a model that is left out as a whole.
        """
        program = self.case.program
        found = {n.leaf for n in nodes_below(self.entries) if n.leaf and n.is_parameter}
        modules = [each for each in program.surroundings.everything if is_a(each, nn.Module)]
        for held in map(parameters, modules):
            if held.isdisjoint(program.trained):
                found -= held
        if not (self._is_kept_by(modules) or self._makes_parameter):
            found &= program.leaves  # The others belong to a layer that is gone.
        return frozenset(found - program.trained) if program.trained else frozenset()

    def _is_kept_by(self, modules: list[Object]) -> bool:
        members = (v for each in modules if isinstance(each, Instance) for v in each.members())
        return any(isinstance(each, TensorObject) and each.node in self.entries for each in members)

    @property
    def _makes_parameter(self) -> bool:
        return any(
            self.case.frame(site).refers_to(node.func, nn.Parameter)
            for site in {node.made.site for node in nodes_below(self.entries) if node.made}
            for node in (ast.walk(site.statement) if site.statement else ())
            if isinstance(node, ast.Call)
        )

    @property
    def in_words(self) -> str:
        """State the fact that a choice of rewrites starts from."""
        holders = listed_code(self.names, 2) or "a tensor"
        if self.is_made_in_loop:
            return f"{holders} {self.verb('ties', 'tie')} each iteration to the one before it."
        once = f"{holders} {self.verb('was', 'were')} computed once, from"
        if self.forgotten:
            return f"{once} an `nn.Parameter` that no optimizer holds, so that it never learns."
        is_trained = self.leaves & self.case.program.trained
        return f"{once} {self.learners}{', which training changes' if is_trained else ''}."

    @cached_property
    def is_made_in_loop(self) -> bool:
        """Every iteration makes such a graph, unlike a cache, which only the first one fills."""
        return all(self._is_remade(entry) or self.feeds_itself(entry) for entry in self.entries)

    @cached_property
    def is_accumulated(self) -> bool:
        """Some of it is only added to, and meets no learner on its way to the loss."""
        parents = self._parents_in_new_part
        return any(
            all(node.name.startswith(_COLLECTING) for node in parents.get(entry, ()))
            and not any(map(_combines_graphs, _nodes_above([entry], parents)))
            for entry in self.entries
        )

    @cached_property
    def is_only_summed(self) -> bool:
        """It is merely added to the loss, and feeds no computation."""
        return not any(
            _combines_graphs(node) or (node.saves and not node.name.startswith(_PROPORTIONAL))
            for node in _nodes_above(self.entries, self._parents_in_new_part)
        )

    def is_inside(self, visit: Visit | None) -> bool:
        """Say whether `visit` happened in the loop or, where there is none, in any function."""
        if visit is None:
            return False
        if self.loop is None:
            return any(level.site.function for level in visit.chain())
        return any(loop is self.loop for loop, _, _ in loop_passes(visit))

    def holders(self, entry: GraphNode, site: Site) -> list[Holder]:
        """Return the holders of `entry` that the code at `site` can see."""
        frame = self.case.frame(site)
        # `self.state` comes before `model.state`, since a function may serve other objects too.
        names = sorted(self._names_of(entry), key=lambda name: name.is_global)
        paths = [name.code for name in names if name.visible_from(site)]
        holders = _parsed_holders(paths or self._guess_paths(entry, frame), frame)
        if self.is_left_over:
            return list(filter(self._is_input, holders))
        if not names:
            return [each for each in holders if self._is_input(each) or self._is_passed_on(entry)]
        return holders

    def feeds_itself(self, entry: GraphNode) -> bool:
        """Say whether each iteration computes the next value of `entry` from the last one."""
        if self.is_left_over:
            return self._has_next_value(entry)
        if entry.made is None or not self.is_inside(entry.made):
            return False
        if self._has_next_value(entry):
            return True
        # The next value may only be made after the backward, so read the code that made the last.
        failing = self.case.backward.visit
        users = (node.made for node in _nodes_above([entry], self._parents_in_pass) if node.made)
        earlier_users = (visit for visit in users if loop_between(visit, failing))
        return any(self._reads_own_target(visit.site) for visit in (entry.made, *earlier_users))

    def _has_next_value(self, entry: GraphNode) -> bool:
        """Say whether a holder of `entry` now has a new tensor, computed from the old graph."""
        for level in self.case.backward.visit.chain():
            for holder in self.holders(entry, level.site):
                now = holder.frame.current(holder.path)
                node = now.node if isinstance(now, TensorObject) else None
                if node and node not in self.entries and nodes_below([node]) & set(self.entries):
                    return True
        return False

    def _reads_own_target(self, site: Site) -> bool:
        """Say whether an assignment reads its target as the previous iteration left it."""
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

    def _is_remade(self, entry: GraphNode) -> bool:
        if entry.made is None or not self.is_inside(entry.made):
            return False
        site = entry.made.site
        visits = (node.made for node in self._live_nodes if node.made)
        return any(visit.site is site and visit.time > self.earlier.time for visit in visits)

    def _is_input(self, holder: Holder) -> bool:
        """Say whether an iteration starts from `holder`. The loss, say, is only computed."""
        *_, root = expressions.chain(holder.path)
        is_in_loop_frame = holder.frame.body is body_of(self.level.site)
        if isinstance(root, ast.Name) and self.loop and is_in_loop_frame:
            return is_read(root.id, holder.frame.body, self.loop.body[0], inclusive=True)
        return True

    def _is_passed_on(self, entry: GraphNode) -> bool:
        """Say whether it reaches the next iteration only through lines below the backward."""
        users = [node.made for node in self._parents_in_pass.get(entry, ())]
        now = self.case.backward.visit
        return bool(users) and all(
            visit and visit.time > self.earlier.time and loop_between(visit, now) for visit in users
        )

    def _guess_paths(self, entry: GraphNode, frame: Frame) -> list[str]:
        paths = list(_paths_in_installed_objects(frame, self._computed_from(entry)))
        if paths or entry.made is None:
            return paths
        return _assigned_paths(entry.made, frame)

    def _paths_of(self, entry: GraphNode) -> list[str]:
        paths = [name.code for name in self._names_of(entry)]
        if paths or entry.made is None:
            return paths
        return _assigned_paths(entry.made, self.case.frame(entry.made.site))

    def _names_of(self, entry: GraphNode) -> list[Name]:
        for scope, memories in self._places_to_look(entry):
            found = [
                name
                for name, tensor in scope.tensors
                if tensor.memory in memories and tensor.requires_grad
            ]
            if found:
                return found
        return []

    def _places_to_look(self, entry: GraphNode) -> Iterator[tuple[Scope, set[int]]]:
        """Yield scopes that may name `entry`, best first, each with the memories to look for."""
        failure = self.case.failure
        joins = [join for join in failure.joins if join.made is entry.made]
        own = self._memories_of([entry]).union(*(join.memories for join in joins))
        own = own or _memory_of_result(entry)
        # A buffer that is written in place has the same memory in every iteration.
        buffers = self._memories_of(self._computed_from(entry))
        # The variables as the earlier backward left them say best what was handed on.
        passes = dict.fromkeys([self.earlier, *(join.used_by for join in joins)])
        earlier_scopes = [each.scope for each in passes if each.scope and not self.is_left_over]
        for memories in (own, buffers):
            for scope in earlier_scopes:
                yield scope, memories
        yield failure.scope, own
        if self.is_left_over:
            yield failure.scope, buffers

    def _memories_of(self, nodes: Collection[GraphNode]) -> set[int]:
        return {tensor.info.memory for tensor in self.case.program.tensors if tensor.node in nodes}

    def _computed_from(self, entry: GraphNode) -> set[GraphNode]:
        return _nodes_above([entry], self._live_parents)

    @cached_property
    def _live_nodes(self) -> set[GraphNode]:
        held = (tensor.node for tensor in self.case.program.tensors if tensor.node)
        return nodes_below([*self.case.surroundings.roots, *held])

    @cached_property
    def _live_parents(self) -> Parents:
        return _parents_among(self._live_nodes)

    @cached_property
    def _parents_in_pass(self) -> Parents:
        return _parents_among(_nodes_in_pass(self.case))

    @cached_property
    def _parents_in_new_part(self) -> Parents:
        return _parents_among(nodes_below(self.case.surroundings.roots, stop_at=self.entries))


def old_graph(case: Case) -> OldGraph:
    """Return the old graph that the failing backward runs into, or decline if there is none."""
    now = case.backward
    before = [backward for backward in case.trace.backwards if backward.time < now.time]
    if not before:
        return _left_by_earlier_run(case)
    earlier, used = _used_before(case, before[-1])
    entries = _entries_into(case, used)
    if not entries:
        raise Declined("the backward was not seen to use a result of an earlier iteration")
    if between := loop_between(earlier.visit, now.visit):
        loop, _, _, level = between
        return OldGraph(case, earlier, loop, level, entries)
    if earlier.visit.site is not now.visit.site:
        raise Declined(
            "the backward on this line and the one that fails are not two iterations of one loop",
            at=earlier.visit.site,
        )
    in_functions = (
        level for level in now.visit.chain() if isinstance(body_of(level.site), ast.FunctionDef)
    )
    return OldGraph(case, earlier, None, next(in_functions, now.visit), entries)


def faulty_and_above(case: Case) -> set[GraphNode]:
    """Return the nodes that the failing backward cannot run, and those that lead to them."""
    return _with_nodes_above(_faulty_nodes(case), _parents_among(_nodes_in_pass(case)))


def spoiled_leaves(case: Case) -> frozenset[int]:
    """Return the leaves that lie behind a stale or freed node of the failing backward."""
    return leaves_below(_faulty_nodes(case))


def _used_before(case: Case, previous: Backward) -> tuple[Backward, set[GraphNode]]:
    """Return the last backward that shared nodes with the failing one, and such nodes."""
    failure = case.failure
    if failure.joins and (failure.freed or failure.stale):
        latest = max((join.used_by for join in failure.joins), key=lambda backward: backward.time)
        if not latest.accumulates and (outer := _previous_iteration(case, before=latest)):
            nodes = _nodes_in_pass(case)
            return outer, {node for node in nodes if node.made and node.made.time < outer.time}
        visits = {join.made for join in failure.joins}
        return latest, {node for node in _nodes_in_pass(case) if node.made in visits}
    return previous, _from_earlier_cells(case) if failure.raised == "freed" else set()


def _previous_iteration(case: Case, before: Backward) -> Backward | None:
    """Return the failing line's previous backward, if the fault is older than that.

    An inner `autograd.grad`, as for a gradient penalty, goes through the new graph as well.
    """
    passes = [*case.trace.backwards, *(freeing for _, freeing in case.failure.freed)]
    site = case.backward.visit.site
    own = (each for each in passes if each.visit.site is site and each.time < before.time)
    previous = max(own, key=lambda backward: backward.time, default=None)
    made = (node.made for node in _faulty_nodes(case) if node.made)
    return previous if previous and any(visit.time < previous.time for visit in made) else None


def _left_by_earlier_run(case: Case) -> OldGraph:
    """Explain a first backward that fails because the same loop has run, and failed, before."""
    loops = loop_passes(case.backward.visit)
    if not loops:
        raise Declined("the backward that fails is not in a loop")
    old = _from_earlier_cells(case)
    if not old.issuperset(_faulty_nodes(case)):
        raise Declined("the very first backward fails, so no earlier iteration is to blame")
    loop, _, level = loops[-1]
    return OldGraph(case, case.backward, loop, level, _entries_into(case, old))


def _entries_into(case: Case, old: set[GraphNode]) -> list[GraphNode]:
    """Return the nodes of `old` that the failing backward meets first, oldest first."""
    roots = case.surroundings.roots
    new = nodes_below(roots, stop_at=old)
    met = {*roots, *(child for node in new for child in node.children)}
    return sorted(met & old, key=lambda node: node.made.time if node.made else 0)


def _from_earlier_cells(case: Case) -> set[GraphNode]:
    """Return the nodes that this run did not make, apart from mere views of a leaf."""
    nodes, sites = _nodes_in_pass(case), set(case.trace.sites)
    new = [node for node in nodes if node.made and node.made.site in sites]
    saving = [node for node in nodes if node.saves]
    parents = _parents_among(nodes)
    return _with_nodes_above(saving, parents) - _with_nodes_above(new, parents)


def _faulty_nodes(case: Case) -> list[GraphNode]:
    older = _from_earlier_cells(case) if case.failure.raised == "freed" else set()
    found = [
        node for node in _nodes_in_pass(case) if node.is_faulty or _is_freed(node) or node in older
    ]
    if not found:
        if case.failure.backward is None:
            raise Declined("no backward has run yet")
        raise Declined("the operation that the backward fails on could not be found in its graph")
    return found


def _memory_of_result(node: GraphNode) -> set[int]:
    detail = node.made.detail if node.made else None
    return {detail.result.memory} if detail and detail.result else set()


def _is_freed(node: GraphNode) -> bool:
    return node.saves and node.used_by is not None and not node.used_by.retains


def _combines_graphs(node: GraphNode) -> bool:
    return node.saves and len(node.children) > 1


def _nodes_in_pass(case: Case) -> set[GraphNode]:
    return nodes_below(case.surroundings.roots)


def _parents_among(nodes: set[GraphNode]) -> Parents:
    parents: Parents = {}
    for node in nodes:
        for child in node.children:
            parents.setdefault(child, []).append(node)
    return parents


def _with_nodes_above(starts: list[GraphNode], parents: Parents) -> set[GraphNode]:
    reached, waiting = set(starts), list(starts)
    while waiting:
        for parent in parents.get(waiting.pop(), ()):
            if parent not in reached:
                reached.add(parent)
                waiting.append(parent)
    return reached


def _nodes_above(starts: list[GraphNode], parents: Parents) -> set[GraphNode]:
    return _with_nodes_above(starts, parents).difference(starts)


def _parsed_holders(paths: list[str], frame: Frame) -> list[Holder]:
    spelled_out = (path for path in dict.fromkeys(paths) if "[…]" not in path)
    return [Holder(ast.parse(path, mode="eval").body, frame) for path in spelled_out]


def _assigned_paths(made: Visit, frame: Frame) -> list[str]:
    """Return the targets to which `frame` assigned the result of `made`, or of a call around it."""
    for level in reversed(list(made.chain())):
        target = expressions.assigned_name(level.site.statement, level.site.node)
        if target and body_of(level.site) is frame.body:
            parts = target.elts if isinstance(target, ast.Tuple) else [target]
            return [ast.unparse(part) for part in parts]
    return []


def _paths_in_installed_objects(frame: Frame, nodes: set[GraphNode]) -> Iterator[str]:
    """Yield paths such as `past.layers[0].keys`, into objects that a `Scope` does not enter."""
    waiting: list[tuple[str, object]] = [
        (name, value) for name, value in frame.seen.items() if _is_installed_object(value)
    ]
    seen = set()
    for path, value in waiting:
        if isinstance(value, TensorObject) and value.node in nodes:
            yield path
        elif isinstance(value, Instance) and value not in seen and not value.is_a(nn.Module):
            seen.add(value)
            waiting += _members_with_paths(path, value)


def _is_installed_object(value: object) -> bool:
    if not isinstance(value, Instance):
        return False
    return not (value.user_class or value.is_a(nn.Module, *PLAIN_DATA))


def _members_with_paths(path: str, owner: Instance) -> Iterator[tuple[str, object]]:
    for name, member in owner.attributes.items():
        yield f"{path}.{name}", member
    for key, member in owner.items.items():
        if isinstance(key, int | str):
            yield f"{path}[{key!r}]", member


def in_use(
    holders: Iterable[Holder], statement: ast.stmt, *, inclusive: bool = False
) -> list[Holder]:
    """Return the holders that can be assigned at `statement` and may be read after it."""
    found: dict[object, Holder] = {}
    for holder in holders:
        whole, frame = holder.whole, holder.frame
        if isinstance(whole, ast.Attribute):
            found.setdefault((frame.current(whole.value), whole.attr), holder)
        elif isinstance(whole, ast.Name):
            if is_local(whole.id, frame.body):
                is_usable = is_read(whole.id, frame.body, statement, inclusive=inclusive)
            else:  # The variable cannot be assigned from here, but its items can.
                is_usable = whole is not holder.path
            if is_usable:
                found.setdefault(whole.id, holder)
    return list(found.values())
