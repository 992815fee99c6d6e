"""Which gradients of one backward call are read by something before they are cleared."""

from __future__ import annotations

import ast
import dataclasses
from dataclasses import dataclass

from inplace_magic.analysis import values
from inplace_magic.analysis.callees import UserCall, indirect_callees
from inplace_magic.analysis.effects import Effects, Location
from inplace_magic.analysis.flow import Flow
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.program import Program
from inplace_magic.model.objects import OPAQUE
from inplace_magic.source import expressions
from inplace_magic.source.names import bindings_of, own_nodes


@dataclass(frozen=True)
class Reader:
    node: ast.AST
    frame: Frame
    memories: frozenset[int]


def readers(program: Program, call: ast.AST, leaves: frozenset[int]) -> list[Reader]:
    """What may read the gradients that `call` adds to `leaves`."""
    found: dict[tuple[ast.AST, Frame], frozenset[int]] = {}
    frame = program.entries[-1]
    flow = _Pending(program, frame, call, leaves, found, ())
    pending = flow.through(frame.statements, frozenset())
    if not frame.is_top_level:  # installed code, or a test, may call it again
        flow.through(frame.statements, pending)
    return [Reader(node, frame, memories) for (node, frame), memories in found.items()]


def not_cleared_first(program: Program, leaves: frozenset[int]) -> frozenset[int]:
    """Those whose present gradient the outermost frame would read, or leave behind."""
    found: dict[tuple[ast.AST, Frame], frozenset[int]] = {}
    frame = program.entries[0]
    flow = _Pending(program, frame, None, leaves, found, (), enters_loops=True)
    return flow.through(frame.statements, leaves).union(*found.values())


@dataclass
class _Pending(Flow[int]):
    """The facts are the leaves whose `.grad` still holds something from the call."""

    program: Program
    frame: Frame
    call: ast.AST | None
    leaves: frozenset[int]
    found: dict[tuple[ast.AST, Frame], frozenset[int]]
    callers: tuple[Frame, ...]
    enters_loops: bool = False  # as the run that just failed inside them did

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
                facts |= self.leaves
            elif facts:
                own = self.program.reader.own(part, self.frame)
                self._note_reads(part, own, facts)
                facts -= own.clears if own.clears and self._clears_all(part) else set()
            if isinstance(part, ast.Call):
                facts = self._through_callees(part, facts)
        return facts

    def _note_reads(self, node: ast.AST, own: Effects, facts: frozenset[int]) -> None:
        is_any = own.is_unknown or Location("gradient") in own.reads
        read = frozenset(m for m in facts if is_any or Location("gradient", m) in own.reads)
        if read:
            self.found[node, self.frame] = self.found.get((node, self.frame), frozenset()) | read

    def _through_callees(self, call: ast.Call, facts: frozenset[int]) -> frozenset[int]:
        direct = self.frame.callees(call)
        ends = [] if all(isinstance(callee, UserCall) for callee in direct) else [facts]
        for callee in (*direct, *indirect_callees(self.frame, call)):
            if isinstance(callee, UserCall):
                frame, callers = callee.frame, (*self.callers, self.frame)
                done = self.program.effects(frame.statements, frame)
                matters = done.touches("gradient") or done.is_unknown or done.runs_backward
                inner = dataclasses.replace(self, frame=frame, callers=callers)
                is_entered = matters and frame not in callers
                ends.append(inner.through(frame.statements, facts) if is_entered else facts)
        return frozenset().union(*ends)

    def _clears_all(self, node: ast.AST) -> bool:
        """Not so in `optimizers[i].zero_grad()`, which stands for several and clears one."""
        assert isinstance(node, ast.expr)
        owner = expressions.receiver(node)
        if owner is None or len(self.frame.resolve(owner)) == 1:
            return True
        root = list(expressions.chain(owner))[-1]
        for loop in self.frame.document.loops_around(node):
            is_its_loop = isinstance(loop, ast.For) and getattr(
                root, "id", ""
            ) in expressions.names_bound(loop.target)
            if is_its_loop and not self.program.effects(loop.body, self.frame).runs_backward:
                return all(
                    b.is_element for b in bindings_of(self.frame.body)[getattr(root, "id", "")]
                )
        return False

    def _is_collection(self, source: ast.expr) -> bool:
        """Of parameters or optimizers, which is never empty where it matters."""
        inside = values.union(map(values.elements, self.frame.resolve(source)))
        return OPAQUE not in inside and any(
            values.parameters(each) or getattr(getattr(each, "info", None), "is_plain_leaf", False)
            for each in inside
        )
