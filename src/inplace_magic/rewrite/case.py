"""One finding, with all that a rule may consult about it."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch

from inplace_magic.diagnose.faults import Fault
from inplace_magic.diagnose.summary import Cause, Diagnosis
from inplace_magic.events import Backward, BackwardFailure, Library, Refusal, Scope, Site, Visit
from inplace_magic.rewrite.analysis.effects import Effects
from inplace_magic.rewrite.analysis.frames import Frame
from inplace_magic.rewrite.analysis.program import Program
from inplace_magic.rewrite.analysis.sharing import Sharing
from inplace_magic.rewrite.edits import Declined


@dataclass(frozen=True)
class Writing:
    """A write that was made, or one that PyTorch refused."""

    visit: Visit
    memory: int
    library: Library | None
    scope: Scope | None


class Case:
    """Asking for what its kind of finding does not have declines the rule."""

    def __init__(self, cause: Cause, diagnosis: Diagnosis, program: Program) -> None:
        self.cause = cause
        self.diagnosis = diagnosis
        self.program = program
        self.names = diagnosis.names
        self.trace = diagnosis.names.trace

    @property
    def fault(self) -> Fault:
        if not isinstance(self.cause, Fault):
            raise Declined
        return self.cause

    @property
    def refusal(self) -> Refusal:
        if not isinstance(self.cause, Refusal):
            raise Declined
        return self.cause

    @property
    def failure(self) -> BackwardFailure:
        return self.cause if isinstance(self.cause, BackwardFailure) else self.fault.failure

    @property
    def backward(self) -> Backward:
        if self.failure.backward is None:
            raise Declined
        return self.failure.backward

    @property
    def scope(self) -> Scope:
        return self.cause.scope if isinstance(self.cause, Refusal) else self.failure.scope

    @cached_property
    def writings(self) -> list[Writing]:
        if not isinstance(self.cause, Refusal):
            return [Writing(w.visit, w.memory, w.library, w.scope) for w in self.fault.writes]
        refusal = self.cause
        if refusal.earlier_write:
            raise Declined
        memory = refusal.target.memory if refusal.target else 0
        return [Writing(refusal.visit, memory, refusal.library, refusal.scope)]

    def frame(self, site: Site) -> Frame:
        return self.program.frame(site)

    def effects(self, statements: Iterable[ast.AST], frame: Frame) -> Effects:
        return self.program.effects(statements, frame)

    def sharing(self, frame: Frame) -> Sharing:
        return self.program.sharing(frame)

    def named(self, memories: Iterable[int]) -> tuple[str, ...]:
        found = (self.names.of_memory(memory, self.scope) for memory in sorted(memories))
        return tuple(dict.fromkeys(name or "an unnamed parameter" for name in found))

    def torch(self, frame: Frame) -> tuple[str, list[str]]:
        """What `frame` calls PyTorch, and the import that has to come first if it has no name."""
        name = self.program.name_of(torch, frame)
        return name or "torch", [] if name else ["import torch"]


def statement_of(site: Site) -> ast.stmt:
    if site.statement is None:
        raise Declined
    return site.statement
