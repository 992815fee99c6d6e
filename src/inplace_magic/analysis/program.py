"""The user's code as a whole: its frames, who calls whom, and what it trains."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from torch import nn
from torch.optim import Optimizer

from inplace_magic.analysis import effects, values
from inplace_magic.analysis.aliasing import Aliasing
from inplace_magic.analysis.callees import UserCall
from inplace_magic.analysis.calls import is_backward, user_frames
from inplace_magic.analysis.effect_reader import EffectReader
from inplace_magic.analysis.effects import Effects, Location, locations
from inplace_magic.analysis.frames import Frame, Frames
from inplace_magic.analysis.values import StandIn, Value, Values
from inplace_magic.model.events import Site, Trace, Visit
from inplace_magic.model.objects import (
    OPAQUE,
    Installed,
    Instance,
    Surroundings,
    TensorObject,
    UserFunction,
)
from inplace_magic.source.document import Document, Function
from inplace_magic.source.names import Body, own_nodes, parameters_of

MAX_FRAMES = 2000


def body_of(site: Site) -> Body:
    anchor = site.node or site.statement
    scope = site.document.scope_of(anchor) if anchor else site.document.tree
    assert isinstance(scope, Function | ast.Module)
    return scope


def _branches(node: ast.AST) -> list[Sequence[ast.AST]]:
    if isinstance(node, ast.IfExp):
        return [[node.body], [node.orelse]]
    return [node.body, node.orelse] if isinstance(node, ast.If) else []


def _may_be_parameter(value: Value) -> bool:
    if isinstance(value, TensorObject):
        return value.info.is_parameter
    return value is OPAQUE or values.is_a(value, nn.Module)


class Program:
    def __init__(self, trace: Trace, surroundings: Surroundings, visit: Visit | None) -> None:
        """`visit` was running when the surroundings were copied."""
        self.trace = trace
        self.surroundings = surroundings
        self._frames = Frames(surroundings)
        self._stack = [level.site for level in visit.chain()][::-1] if visit else []
        for site, variables in zip(self._stack, surroundings.frames, strict=False):
            self._frames.running.setdefault(body_of(site), {}).update(variables)
        self._by_body: dict[Body, Frame] = {}
        self._aliasing: dict[Frame, Aliasing] = {}
        self._readers: dict[object, EffectReader] = {}
        self.reader = self.reading_backwards({})

    def reading_backwards(self, replaced: Mapping[ast.AST, Effects]) -> EffectReader:
        key = frozenset(replaced.items())
        if key not in self._readers:
            self._readers[key] = EffectReader(self._observed, {**self._backwards, **replaced})
        return self._readers[key]

    def effects(self, statements: Iterable[ast.AST], frame: Frame) -> Effects:
        return self.reader.of(statements, frame)

    def aliasing(self, frame: Frame) -> Aliasing:
        return self._aliasing.get(frame) or Aliasing(frame, self._aliasing)

    @cached_property
    def entries(self) -> list[Frame]:
        """The outermost frame, and those on the stack that installed code has called."""
        found = [self._own_frame(site, {}) for site in self._stack[:1]]
        for site in self._stack[1:]:
            if all(frame.body is not body_of(site) for _, _, frame in self._crawl(found)):
                is_inline = any(frame.body is body_of(site) for frame in found)
                found += [] if is_inline else [self._own_frame(site, {})]
        return found

    @cached_property
    def calls(self) -> list[tuple[ast.Call, Frame, Frame]]:
        """Each call of one of the user's functions: its node, its frame and the callee's."""
        return list(self._crawl(self.entries))

    @cached_property
    def frames(self) -> list[Frame]:
        return list(dict.fromkeys([*self.entries, *(callee for _, _, callee in self.calls)]))

    @cached_property
    def everything(self) -> Effects:
        return effects.total(self.effects(frame.statements, frame) for frame in self.entries)

    @cached_property
    def held(self) -> frozenset[int]:
        """The parameters that some optimizer holds, or is yet to be given."""
        optimizers = (v for v in self.surroundings.everything if values.is_a(v, Optimizer))
        return self.held_later.union(*map(values.parameters, optimizers))

    @cached_property
    def held_later(self) -> frozenset[int]:
        """Those that the code would give to an optimizer that does not hold them yet."""
        given = (
            value
            for node, frame in self._nodes
            if isinstance(node, ast.Call) and node.args
            if any(isinstance(v, StandIn) and v.is_a(Optimizer) for v in frame.resolve(node))
            for value in frame.resolve(node.args[0])
        )
        tensors = (v.info for v in values.reachable(given) if isinstance(v, TensorObject))
        optimizers = (v for v in self.surroundings.everything if values.is_a(v, Optimizer))
        leaves = frozenset(tensor.memory for tensor in tensors if tensor.is_plain_leaf)
        return leaves.difference(*map(values.parameters, optimizers))

    @cached_property
    def used_by_other_branches(self) -> frozenset[int]:
        """The leaves that the branches which have not run compute with."""
        ran = {site.node for site in self.trace.sites}
        found = effects.total(
            self.effects(branch, frame)
            for node, frame in self._nodes
            for branch in _branches(node)
            if ran.isdisjoint(own_nodes(*branch))
        )
        read = (leaf for leaf in self.leaves if Location("memory", leaf) in found.reads)
        return found.forwards.union(read)

    @cached_property
    def freezes(self) -> bool:
        """Whether the code switches `requires_grad` of parameters."""
        for node, frame in self._nodes:
            match node:
                case ast.Attribute(owner, "requires_grad", ast.Store()) | ast.Attribute(
                    owner, "requires_grad_"
                ):
                    if any(map(_may_be_parameter, frame.resolve(owner))):
                        return True
        return False

    @cached_property
    def leaves(self) -> frozenset[int]:
        return frozenset(t.info.memory for t in self.tensors if t.info.is_plain_leaf)

    @cached_property
    def tensors(self) -> list[TensorObject]:
        return [value for value in self.surroundings.everything if isinstance(value, TensorObject)]

    @cached_property
    def modules_around(self) -> dict[Value, list[Instance]]:
        """For each object, the modules that have it as an attribute."""
        found: dict[Value, list[Instance]] = {}
        for parent in self.surroundings.everything:
            if isinstance(parent, Instance) and parent.is_a(nn.Module):
                members = (v for v in parent.attributes.values() if isinstance(v, Instance))
                for member in dict.fromkeys(members):
                    found.setdefault(member, []).append(parent)
        return found

    @cached_property
    def trained(self) -> frozenset[int]:
        """The leaves that an optimizer holds, or that the code updates as it takes gradients."""
        parts = (self.effects([each], frame) for frame in self.entries for each in frame.statements)
        by_hand = (
            leaf
            for done in parts
            for leaf in self.leaves
            if Location("memory", leaf) in done.writes
            and (done.runs_backward or Location("gradient", leaf) in done.reads)
        )
        return self.held | self.trace.stepped | set(by_hand)

    def frame(self, site: Site) -> Frame:
        """For the function that `site` is in, with what every known caller passes."""
        body = body_of(site)
        if body not in self._by_body:
            given: dict[str, Values] = {}
            for callee in (frame for frame in self.frames if frame.body is body):
                for name, found in callee.given.items():
                    given[name] = given.get(name, frozenset()) | found
            self._by_body[body] = self._own_frame(site, given)
        return self._by_body[body]

    def top_levels(self, documents: Iterable[Document]) -> Iterator[Frame]:
        """Enough to resolve the global names that these sources use."""
        spaces = {site.document: site.namespace for site in self.trace.sites}
        functions = (v for v in self.surroundings.everything if isinstance(v, UserFunction))
        spaces |= {function.document: function.namespace for function in functions}
        shell = next((space for document, space in spaces.items() if document.is_cell), 0)
        for document in dict.fromkeys(documents):
            yield Frame(self._frames, document, document.tree, spaces.get(document, shell), {})

    def callers(self, body: Body) -> Iterator[tuple[ast.Call, Frame, UserCall]]:
        for call, frame in dict.fromkeys(
            (c, f) for c, f, callee in self.calls if callee.body is body
        ):
            for callee in frame.callees(call):
                if isinstance(callee, UserCall) and callee.frame.body is body:
                    yield call, frame, callee

    def name_of(self, installed: object, frame: Frame) -> str | None:
        """The name under which `frame` can use an installed module."""
        wanted = Installed(installed)
        names = (name for name, value in frame.globals.items() if value == wanted)
        return next((name for name in names if frame.lookup(name) == {wanted}), None)

    def unused_name(self, wish: str, frame: Frame) -> str:
        parts = list(ast.walk(frame.document.tree))
        taken = {
            *frame.globals,
            *(getattr(n, "id", None) or getattr(n, "arg", None) for n in parts),
        }
        names = itertools.chain([wish], (f"{wish}{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in taken)

    @cached_property
    def _nodes(self) -> list[tuple[ast.AST, Frame]]:
        return [(node, frame) for frame in self.frames for node in own_nodes(*frame.statements)]

    def _own_frame(self, site: Site, given: dict[str, Values]) -> Frame:
        body = body_of(site)
        if isinstance(body, ast.Module):
            return Frame(self._frames, site.document, body, site.namespace, {})
        known = self.surroundings.everything
        owners = frozenset(
            value
            for value in known
            if isinstance(value, Instance) and value.user_class
            for member in value.user_class.attributes.values()
            if isinstance(member, UserFunction) and member.node is body
        )
        if owners and (names := parameters_of(body)) and body not in self._frames.running:
            given = {names[0]: owners, **given}
        functions = (v for v in known if isinstance(v, UserFunction) and v.node is body)
        return self._frames.get(
            next(functions, UserFunction(site.document, body, site.namespace)), given
        )

    def _crawl(self, starts: list[Frame]) -> Iterator[tuple[ast.Call, Frame, Frame]]:
        seen, waiting = set(starts), list(starts)
        while waiting and len(seen) < MAX_FRAMES:
            frame = waiting.pop()
            for node in own_nodes(*frame.statements):
                for callee in user_frames(node, frame) if isinstance(node, ast.Call) else ():
                    assert isinstance(node, ast.Call)
                    yield node, frame, callee
                    if callee not in seen:
                        seen.add(callee)
                        waiting.append(callee)

    @cached_property
    def _observed(self) -> dict[ast.AST, Effects]:
        """The writes of installed code, which its syntax does not show."""
        written: dict[ast.AST, set[int]] = {}
        for site in self.trace.sites:
            for detail in (visit.detail for visit in site.visits if visit.detail):
                found = (write for write in detail.writes if write.memory not in detail.born)
                hidden = {w.memory for w in found if w.library and not w.library.is_optimizer}
                if hidden and site.node:
                    written.setdefault(site.node, set()).update(hidden)
        return {node: Effects(writes=locations("memory", found)) for node, found in written.items()}

    @cached_property
    def _backwards(self) -> dict[ast.AST, Effects]:
        """For a backward call that ran, the leaves that it reached."""
        found: dict[ast.AST, Effects] = {}
        for backward in self.trace.backwards:
            site = backward.visit.site
            call = site.node
            if isinstance(call, ast.Call) and all(map(is_backward, self.frame(site).callees(call))):
                written = locations("gradient", backward.leaves) | {Location("graph")}
                own = Effects(locations("memory", backward.leaves), written, accumulates=True)
                found[call] = found.get(call, effects.NONE) | own
        return found
