"""Which gradients of one backward call are read by something before they are cleared."""

from __future__ import annotations

import ast
import dataclasses
from dataclasses import dataclass

from inplace_magic.analysis import values
from inplace_magic.analysis.calls import all_callees
from inplace_magic.analysis.effects import Effects
from inplace_magic.analysis.flow import Flow
from inplace_magic.analysis.frames import Frame, UserCall
from inplace_magic.analysis.program import Program
from inplace_magic.model.objects import OPAQUE
from inplace_magic.source import expressions
from inplace_magic.source.names import bindings_of, names_bound, own_nodes


@dataclass(frozen=True)
class Reader:
    """A reader is a node that may read the gradients of these memories."""

    node: ast.AST
    frame: Frame
    memories: frozenset[int]


def readers(
    program: Program, call: ast.AST, leaves: frozenset[int], via: frozenset[ast.AST]
) -> list[Reader]:
    """Return what may read the gradients that `call` adds to `leaves`, when run `via` others."""
    found: dict[tuple[ast.AST, Frame], frozenset[int]] = {}
    frame = program.entries[-1]
    flow = _Pending(program, frame, call, leaves, found, (), via)
    pending = flow.through(frame.statements, frozenset())
    if program.is_called_again:
        flow.through(frame.statements, pending)
    return [Reader(node, frame, memories) for (node, frame), memories in found.items()]


def not_cleared_first(program: Program, leaves: frozenset[int]) -> frozenset[int]:
    """Return the leaves whose present gradient the outermost frame would read or leave behind."""
    found: dict[tuple[ast.AST, Frame], frozenset[int]] = {}
    frame = program.entries[0]
    flow = _Pending(program, frame, None, leaves, found, (), enters_loops=True)
    return flow.through(frame.statements, leaves).union(*found.values())


def is_cleared_first(
    program: Program, statements: list[ast.stmt], frame: Frame, leaves: frozenset[int]
) -> bool:
    """Tell whether the statements clear the leaves' gradients before anything reads them."""
    found: dict[tuple[ast.AST, Frame], frozenset[int]] = {}
    _Pending(program, frame, None, leaves, found, ()).through(statements, leaves)
    return not found


@dataclass
class _Pending(Flow[int]):
    """The facts are the leaves whose `.grad` still holds something from the call."""

    program: Program
    frame: Frame
    call: ast.AST | None
    leaves: frozenset[int]
    found: dict[tuple[ast.AST, Frame], frozenset[int]]
    callers: tuple[Frame, ...]
    via: frozenset[ast.AST] = frozenset()  # the calls still to be entered before `call` counts
    enters_loops: bool = False  # it is known that they run, since the error came inside them

    def always_enters(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.For(_, source):
                return self.enters_loops or self._is_collection(source)
            case ast.If(ast.Compare(left, [ast.IsNot()])):  # a gradient that is None is clear
                return all(isinstance(v, values.Gradient) for v in self.frame.resolve(left))
        return False

    def apply(self, node: ast.AST, facts: frozenset[int]) -> frozenset[int]:
        for part in own_nodes(node):
            if part is self.call:
                facts |= frozenset() if self.via else self.leaves
            elif facts:
                own = self.program.reader.own(part, self.frame)
                self._note_reads(part, own, facts)
                if own.clears and self._clears_all(part):
                    facts -= own.clears
            if isinstance(part, ast.Call):
                facts = self._through_callees(part, facts)
        return facts

    def _note_reads(self, node: ast.AST, own: Effects, facts: frozenset[int]) -> None:
        keys = {location.key for location in own.reads if location.kind == "gradient"}
        read = facts if own.is_unknown or None in keys else facts & keys
        if read:
            self.found[node, self.frame] = self.found.get((node, self.frame), frozenset()) | read

    def _through_callees(self, call: ast.Call, facts: frozenset[int]) -> frozenset[int]:
        direct = self.frame.callees(call)
        ends = [] if all(isinstance(callee, UserCall) for callee in direct) else [facts]
        for callee in all_callees(call, self.frame):
            if isinstance(callee, UserCall):
                frame, callers = callee.frame, (*self.callers, self.frame)
                done = self.program.effects(frame.statements, frame)
                matters = done.touches("gradient") or done.is_unknown or done.runs_backward
                inner = dataclasses.replace(
                    self, frame=frame, callers=callers, via=self.via - {call}
                )
                is_entered = matters and frame not in callers
                ends.append(inner.through(frame.statements, facts) if is_entered else facts)
        return frozenset().union(*ends)

    def _clears_all(self, node: ast.AST) -> bool:
        """Tell whether it clears all that it may stand for. `opts[i].zero_grad()` does not."""
        assert isinstance(node, ast.expr)
        owner = expressions.receiver(node)
        if owner is None or len(self.frame.resolve(owner)) == 1:
            return True
        name = expressions.root_name(owner)
        for loop in self.frame.document.loops_around(node):
            is_its_loop = isinstance(loop, ast.For) and name in names_bound(loop.target)
            if is_its_loop and not self.program.effects(loop.body, self.frame).runs_backward:
                return all(binding.is_element for binding in bindings_of(self.frame.body)[name])
        return False

    def _is_collection(self, source: ast.expr) -> bool:
        """Tell whether it holds parameters or optimizers, and so is not empty where it matters."""
        inside = values.union(map(values.elements, self.frame.resolve(source)))
        return OPAQUE not in inside and any(
            values.parameters(each) or getattr(getattr(each, "info", None), "is_plain_leaf", False)
            for each in inside
        )
