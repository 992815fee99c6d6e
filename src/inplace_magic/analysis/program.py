"""The user's code as a whole: its frames, who calls whom, and what it trains."""

from __future__ import annotations

import ast
import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from torch import nn
from torch.optim import Optimizer

from inplace_magic.analysis import effects, values
from inplace_magic.analysis.aliasing import Aliasing
from inplace_magic.analysis.calls import is_backward, user_frames
from inplace_magic.analysis.effect_reader import EffectReader
from inplace_magic.analysis.effects import Effects, Location
from inplace_magic.analysis.evidence import Evidence
from inplace_magic.analysis.frames import Frame, Frames, UserCall
from inplace_magic.analysis.unread_calls import UnreadCalls
from inplace_magic.analysis.values import StandIn, Value, Values
from inplace_magic.model.events import Trace
from inplace_magic.model.objects import (
    OPAQUE,
    Installed,
    Instance,
    Method,
    Surroundings,
    TensorObject,
    UserFunction,
)
from inplace_magic.model.timeline import Site, Visit
from inplace_magic.source.document import Document, Function
from inplace_magic.source.names import Body, is_store, own_nodes, parameters_of

MAX_FRAMES = 2000
_FROM_EFFECTS = ("everything", "used_by_other_branches", "trained")  # cached in a `Program`


def body_of(site: Site) -> Body:
    anchor = site.node or site.statement
    scope = site.document.scope_of(anchor) if anchor else site.document.tree
    assert isinstance(scope, Function | ast.Module)
    return scope


def _branches(node: ast.AST) -> list[Sequence[ast.AST]]:
    if isinstance(node, ast.IfExp):
        return [[node.body], [node.orelse]]
    return [node.body, node.orelse] if isinstance(node, ast.If) else []


def _switches_requires_grad(node: ast.Attribute) -> bool:
    return node.attr == "requires_grad_" or (node.attr == "requires_grad" and is_store(node))


def _may_be_parameter(value: Value) -> bool:
    if isinstance(value, TensorObject):
        return value.info.is_parameter
    return value is OPAQUE or values.is_a(value, nn.Module)


class Program:
    """A program is all of the user's code that a check can lead to, and what rules ask about it.

    The trace shows one run, up to the fault. A rewrite also has to suit the lines that have not
    run yet, so the program starts from the stack of `visit`, at which the surroundings were
    copied, and follows every call into the user's functions. It hands out the `Frame` for a site,
    and for a frame the `Effects` of its statements and its `Aliasing`. It also knows what is true
    of the whole, such as which leaves are trained. Each answer is worked out on first use.
    """

    def __init__(self, trace: Trace, surroundings: Surroundings, visit: Visit | None) -> None:
        self.trace = trace
        self.surroundings = surroundings
        self._frames = Frames(surroundings, functools.cache(self._entered_by))
        self._stack = [level.site for level in visit.chain()][::-1] if visit else []
        for site, variables in zip(self._stack, surroundings.frames, strict=False):
            self._frames.running.setdefault(body_of(site), {}).update(variables)
        self.evidence = Evidence(trace, visit)
        self._unread = UnreadCalls(self.evidence, self.has_run)
        self._suspecting: dict[frozenset[ast.Call], Program] = {}
        self._suspected: frozenset[ast.Call] = frozenset()
        self._by_body: dict[Body, Frame] = {}
        self._aliasing: dict[Frame, Aliasing] = {}
        self._readers: dict[object, EffectReader] = {}
        self.reader = self.reading_backwards({})

    @property
    def trusted_calls(self) -> dict[ast.Call, Frame]:
        """List the calls that were trusted so far, though they neither ran nor can be read."""
        return self._unread.trusted

    def suspecting(self, calls: frozenset[ast.Call]) -> Program:
        """Return the same program, but with these calls taken to do anything."""
        if calls not in self._suspecting:
            other = self._suspecting[calls] = copy.copy(self)
            for answer in _FROM_EFFECTS:
                vars(other).pop(answer, None)
            other._suspected = calls
            other.reader = other.reading_backwards({})
        return self._suspecting[calls]

    def has_run(self, node: ast.AST, frame: Frame | None = None) -> bool:
        """Tell whether a call or a statement of `frame` is certain to have run."""
        frame = frame or next((f for f in self.frames if f.document.parent(node)), None)
        if frame is None:
            return False
        if self.evidence.has_run(node, frame.document):
            return True
        # A function without operators leaves no site, so ask about the lines that call it.
        return self.evidence.runs_with_function(node, frame.document) and any(
            frame.body is callee.body
            and len(caller.callees(call)) == 1
            and self.evidence.has_run(call, caller.document)
            and all(site.node is not call for site in self._stack)
            for call, caller, callee in self.calls
        )

    @property
    def is_called_again(self) -> bool:
        """Tell whether installed code may call the innermost entry again, as a training step.

        A function that holds the loop itself is the whole of the training.
        """
        entry = self.entries[-1]
        holds_loop = any(site.loops and body_of(site) is entry.body for site in self._stack)
        return not (entry.is_top_level or holds_loop)

    def reading_backwards(self, replaced: Mapping[ast.AST, Effects]) -> EffectReader:
        """Return a reader for which these backward calls have the given effects."""
        key = frozenset(replaced.items())
        if key not in self._readers:
            self._readers[key] = EffectReader(self._unread, {**self._backwards, **replaced})
        return self._readers[key].suspecting(self._suspected)

    def effects(self, statements: Iterable[ast.AST], frame: Frame) -> Effects:
        return self.reader.of(statements, frame)

    def aliasing(self, frame: Frame) -> Aliasing:
        return self._aliasing.get(frame) or Aliasing(frame, self._aliasing, self.evidence)

    @cached_property
    def entries(self) -> list[Frame]:
        """List the outermost frame, and the frames on the stack that installed code has called."""
        found: list[Frame] = []
        for site in self._stack:
            called = (callee for _, _, callee in self._crawl(found))
            if all(frame.body is not body_of(site) for frame in itertools.chain(called, found)):
                found.append(self._own_frame(site, {}))
        return found

    @cached_property
    def calls(self) -> list[tuple[ast.Call, Frame, Frame]]:
        """List each call of a user's function, with the frame of its caller and its own."""
        return list(self._crawl(self.entries))

    @cached_property
    def frames(self) -> list[Frame]:
        return list(dict.fromkeys([*self.entries, *(callee for _, _, callee in self.calls)]))

    @cached_property
    def everything(self) -> Effects:
        return effects.total(self.effects(frame.statements, frame) for frame in self.entries)

    @cached_property
    def held(self) -> frozenset[int]:
        """Return the parameters that some optimizer holds, or is yet to be given."""
        return self.held_later | self._held_now

    @cached_property
    def held_later(self) -> frozenset[int]:
        """Return the parameters that no optimizer holds yet, but that the code gives to one."""
        inside = values.reachable(self._given_to_new_optimizers())
        tensors = (value.info for value in inside if isinstance(value, TensorObject))
        return frozenset(each.memory for each in tensors if each.is_plain_leaf) - self._held_now

    @cached_property
    def _held_now(self) -> frozenset[int]:
        optimizers = (v for v in self.surroundings.everything if values.is_a(v, Optimizer))
        return frozenset().union(*map(values.parameters, optimizers))

    def _given_to_new_optimizers(self) -> Iterator[Value]:
        for node, frame in self._nodes:
            if isinstance(node, ast.Call) and node.args:
                made = (value for value in frame.resolve(node) if isinstance(value, StandIn))
                if any(each.is_a(Optimizer) for each in made):
                    yield from frame.resolve(node.args[0])

    @cached_property
    def used_by_other_branches(self) -> frozenset[int]:
        """Return the leaves that are used by the branches that have not run."""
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
        """Tell whether the code switches `requires_grad` of parameters."""
        return any(
            _may_be_parameter(owner)
            for node, frame in self._nodes
            if isinstance(node, ast.Attribute) and _switches_requires_grad(node)
            for owner in frame.resolve(node.value)
        )

    @cached_property
    def leaves(self) -> frozenset[int]:
        return frozenset(t.info.memory for t in self.tensors if t.info.is_plain_leaf)

    @cached_property
    def tensors(self) -> list[TensorObject]:
        return [value for value in self.surroundings.everything if isinstance(value, TensorObject)]

    @cached_property
    def modules_around(self) -> dict[Value, list[Instance]]:
        """Map each object to the modules that have it as an attribute."""
        found: dict[Value, list[Instance]] = {}
        for parent in self.surroundings.everything:
            if isinstance(parent, Instance) and parent.is_a(nn.Module):
                members = (v for v in parent.attributes.values() if isinstance(v, Instance))
                for member in dict.fromkeys(members):
                    found.setdefault(member, []).append(parent)
        return found

    @cached_property
    def trained(self) -> frozenset[int]:
        """Return the leaves that an optimizer holds, or that the code updates from gradients."""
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
        """Return the frame of the function around `site`, with what all known callers pass."""
        body = body_of(site)
        if body not in self._by_body:
            given: dict[str, Values] = {}
            for callee in (frame for frame in self.frames if frame.body is body):
                for name, found in callee.given.items():
                    given[name] = given.get(name, frozenset()) | found
            self._by_body[body] = self._own_frame(site, given)
        return self._by_body[body]

    def frame_of(self, function: UserFunction) -> Frame:
        """Return a frame for a function that need not have run, with unknown arguments."""
        return self._frames.get(function, {})

    def top_levels(self, documents: Iterable[Document]) -> Iterator[Frame]:
        """Yield a frame for each document, in which its global names can be resolved."""
        spaces = {site.document: site.namespace for site in self.trace.sites}
        functions = (v for v in self.surroundings.everything if isinstance(v, UserFunction))
        spaces |= {function.document: function.namespace for function in functions}
        shell = next((space for document, space in spaces.items() if document.is_cell), 0)
        for document in dict.fromkeys(documents):
            yield Frame(self._frames, document, document.tree, spaces.get(document, shell), {})

    def callers(self, body: Body) -> Iterator[tuple[ast.Call, Frame, UserCall]]:
        """Yield each call that may run `body`, with the caller's frame and the arguments."""
        calls = ((call, frame) for call, frame, entered in self.calls if entered.body is body)
        for call, frame in dict.fromkeys(calls):
            for callee in frame.callees(call):
                if isinstance(callee, UserCall) and callee.frame.body is body:
                    yield call, frame, callee

    def name_of(self, installed: object, frame: Frame) -> str | None:
        """Return the name under which `frame` can use an installed module."""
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
        owners, parameters = self._objects_with_method(body), parameters_of(body)
        if owners and parameters and body not in self._frames.running:
            given = {parameters[0]: owners, **given}
        return self._frames.get(self._function_of(site, body), given)

    def _function_of(self, site: Site, body: Function) -> UserFunction:
        known = self.surroundings.everything
        functions = (each for each in known if isinstance(each, UserFunction) and each.node is body)
        return next(functions, UserFunction(site.document, body, site.namespace))

    def _entered_by(self, call: ast.Call) -> list[Value]:
        """Return the user's functions that a call was seen to run, unless the fault is in it."""
        if any(site.node is call for site in self._stack):
            return []
        found: list[Value] = []
        for body, site in {body_of(each): each for each in self.evidence.sites_under(call)}.items():
            if not isinstance(body, ast.Module) and body is not site.document.scope_of(call):
                function, owners = self._function_of(site, body), self._objects_with_method(body)
                found += [Method(function, o) for o in owners if isinstance(o, Instance)] or [
                    function
                ]
        return found

    def _objects_with_method(self, body: Function) -> Values:
        return frozenset(
            value
            for value in self.surroundings.everything
            if isinstance(value, Instance) and value.user_class
            for member in value.user_class.attributes.values()
            if isinstance(member, UserFunction) and member.node is body
        )

    def _crawl(self, starts: list[Frame]) -> Iterator[tuple[ast.Call, Frame, Frame]]:
        seen, waiting = set(starts), list(starts)
        while waiting and len(seen) < MAX_FRAMES:
            frame = waiting.pop()
            for call in (n for n in own_nodes(*frame.statements) if isinstance(n, ast.Call)):
                for callee in user_frames(call, frame):
                    yield call, frame, callee
                    if callee not in seen:
                        seen.add(callee)
                        waiting.append(callee)

    @cached_property
    def _backwards(self) -> dict[ast.AST, Effects]:
        """Map each backward call that ran to its effects on the leaves that it reached."""
        sites = dict.fromkeys(backward.visit.site for backward in self.trace.backwards)
        return {
            call: self.evidence.backward_at(call)
            for site in sites
            if isinstance(call := site.node, ast.Call)
            and all(map(is_backward, self.frame(site).callees(call)))
        }
