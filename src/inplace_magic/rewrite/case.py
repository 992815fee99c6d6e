"""A case gathers all that a rule may consult about one finding."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from inplace_magic.analysis.aliasing import Aliasing
from inplace_magic.analysis.effects import Effects
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.program import Program
from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.diagnose.summary import Diagnosis, Fault
from inplace_magic.model.events import BackwardFailure, BadWrite
from inplace_magic.model.objects import Surroundings
from inplace_magic.model.timeline import Backward, Library, Scope, Site, Visit
from inplace_magic.rewrite.declined import Declined
from inplace_magic.words import NAMELESS


@dataclass(frozen=True)
class Writing:
    """A writing is a write that was made, or one that PyTorch refused."""

    visit: Visit
    memory: int
    library: Library | None
    scope: Scope | None


class Case:
    """A case holds one fault, the trace that shows it, and the analysis of the user's program.

    A rule that asks for something that this sort of fault does not have, such as the backward
    pass of a refused write, is declined.
    """

    def __init__(self, fault: Fault, diagnosis: Diagnosis, program: Program) -> None:
        self.fault = fault
        self.diagnosis = diagnosis
        self.program = program
        self.names = diagnosis.names
        self.trace = diagnosis.names.trace

    @property
    def overwrite(self) -> Overwrite:
        if not isinstance(self.fault, Overwrite):
            raise Declined("no saved tensor was overwritten")
        return self.fault

    @property
    def bad_write(self) -> BadWrite:
        if not isinstance(self.fault, BadWrite):
            raise Declined("PyTorch did not refuse a write")
        return self.fault

    @property
    def failure(self) -> BackwardFailure:
        return self.fault if isinstance(self.fault, BackwardFailure) else self.overwrite.failure

    @property
    def backward(self) -> Backward:
        if self.failure.backward is None:
            raise Declined("no backward has run yet")
        return self.failure.backward

    @property
    def scope(self) -> Scope:
        return self.fault.scope if isinstance(self.fault, BadWrite) else self.failure.scope

    @property
    def surroundings(self) -> Surroundings:
        return _event_of(self.fault).surroundings

    @property
    def where_it_showed(self) -> Visit | None:
        return _where_it_showed(self.fault)

    @cached_property
    def writings(self) -> list[Writing]:
        if not isinstance(self.fault, BadWrite):
            return [Writing(w.visit, w.memory, w.library, w.scope) for w in self.overwrite.writes]
        bad_write = self.fault
        if bad_write.earlier_write:
            raise Declined(
                "PyTorch objected only when the view was next used, after the write",
                bad_write.earlier_write.visit.site,
            )
        memory = bad_write.target.memory if bad_write.target else 0
        return [Writing(bad_write.visit, memory, bad_write.library, bad_write.scope)]

    def suspecting(self, calls: frozenset[ast.Call]) -> Case:
        """Return the same case, but with these calls taken to do anything."""
        return Case(self.fault, self.diagnosis, self.program.suspecting(calls))

    def frame(self, site: Site) -> Frame:
        return self.program.frame(site)

    def effects(self, statements: Iterable[ast.AST], frame: Frame) -> Effects:
        return self.program.effects(statements, frame)

    def aliasing(self, frame: Frame) -> Aliasing:
        return self.program.aliasing(frame)

    def named(self, memories: Iterable[int]) -> tuple[str, ...]:
        found = (self.names.of_memory(memory, self.scope) for memory in sorted(memories))
        return tuple(dict.fromkeys(name or NAMELESS for name in found))

    def torch(self, frame: Frame) -> tuple[str, list[str]]:
        """Return the name of PyTorch in `frame`, and the import that is needed if it has none."""
        name = self.program.name_of(torch, frame)
        return name or "torch", [] if name else ["import torch"]


def single_cases(diagnosis: Diagnosis) -> Iterator[Case]:
    """Yield a case for each finding of a kind that has rules."""
    programs: dict[BackwardFailure | BadWrite, Program] = {}
    for _, fault in diagnosis.findings:
        event = _event_of(fault)
        if event not in programs:
            trace = diagnosis.names.trace
            programs[event] = Program(trace, event.surroundings, _where_it_showed(fault))
        yield Case(fault, diagnosis, programs[event])


def _event_of(fault: Fault) -> BackwardFailure | BadWrite:
    return fault.failure if isinstance(fault, Overwrite) else fault


def _where_it_showed(fault: Fault) -> Visit | None:
    """Return the visit at which the user's variables were copied."""
    event = _event_of(fault)
    if isinstance(event, BadWrite):
        return event.visit
    if event.backward:
        return event.backward.visit
    if not isinstance(fault, Overwrite):
        return None
    # For a warning, the variables were copied when the checked block ended.
    visits = [write.visit for write in fault.writes] + [save.visit for save in fault.saves]
    return list(visits[0].chain())[-1] if visits else None


def statement_of(site: Site) -> ast.stmt:
    if site.statement is None:
        raise Declined("the code of this line could not be read", site)
    return site.statement
