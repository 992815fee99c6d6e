"""A rule proposes one sort of rewrite. Whatever happens inside it stays there."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from inplace_magic.diagnose.places import place, place_in
from inplace_magic.model.objects import UserFunction
from inplace_magic.model.timeline import Site
from inplace_magic.report import DeclinedRewrite, Place
from inplace_magic.rewrite.assumptions import with_assumptions
from inplace_magic.rewrite.candidate import Candidate
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined

Proposer = Callable[[Case], Iterator[Candidate]]


@dataclass(frozen=True)
class Answer:
    """A rule answers with candidates, or else with the reason why it has none."""

    rule: Rule
    candidates: tuple[Candidate, ...] = ()
    declined: DeclinedRewrite | None = None
    internal_error: str | None = None


@dataclass(frozen=True)
class Rule:
    """`title` tells users what the rule would do, for when it declines.

    A rule that `doubts_writes` can find that a write was an accident, which turns the fixes of
    all other rules into choices.
    """

    title: str
    propose: Proposer
    doubts_writes: bool = False

    @property
    def name(self) -> str:
        return self.propose.__name__

    def ask(self, case: Case) -> Answer:
        """Return the rule's candidates, each with the calls that it has to trust."""
        answer = self._answer(case)

        @functools.cache
        def suspecting(calls: frozenset[ast.Call]) -> tuple[Candidate, ...]:
            return self._answer(case.suspecting(calls)).candidates

        candidates = (with_assumptions(each, case, suspecting) for each in answer.candidates)
        return dataclasses.replace(answer, candidates=tuple(candidates))

    def _answer(self, case: Case) -> Answer:
        candidates: list[Candidate] = []
        try:
            for candidate in self.propose(case):
                candidates.append(candidate)
        except Declined as declined:
            if not candidates:
                at = _place_of(declined.at, case)
                return Answer(self, declined=DeclinedRewrite(self.title, declined.reason, at))
        except Exception as own:
            error = f"{type(own).__name__}: {own}"
            reason = f"inplace_magic had an internal error: {error}"
            return Answer(self, (), DeclinedRewrite(self.title, reason), error)
        return Answer(self, tuple(candidates))


def rule(title: str, *, doubts_writes: bool = False) -> Callable[[Proposer], Rule]:
    """Make a rule of a function that yields candidates or raises `Declined`."""
    return lambda propose: Rule(title, propose, doubts_writes)


def _place_of(at: Site | ast.AST | None, case: Case) -> Place | None:
    if at is None:
        return None
    if isinstance(at, Site):
        return place(at) if at.line else None
    objects = case.surroundings.everything
    documents = [each.document for each in objects if isinstance(each, UserFunction)]
    for document in (*documents, *case.diagnosis.documents()):
        if document.parent(at) is not None:
            return place_in(document, document.typed_line(document.statement_of(at).lineno))
    return None
