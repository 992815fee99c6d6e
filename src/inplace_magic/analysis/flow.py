"""Carries a set of facts along every path through some statements."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from inplace_magic.source.document import Loop

Fact = TypeVar("Fact")


@dataclass
class _Jumps(Generic[Fact]):
    breaks: list[frozenset[Fact]] = field(default_factory=list)
    continues: list[frozenset[Fact]] = field(default_factory=list)
    returns: list[frozenset[Fact]] = field(default_factory=list)


class Flow(Generic[Fact]):
    """A flow walks the branches, loops and jumps of some code, and carries facts along.

    A subclass says what a fact is, and how each simple statement alters the facts. A fact holds
    at a point if it does on any path that leads there.
    """

    def apply(self, node: ast.AST, facts: frozenset[Fact]) -> frozenset[Fact]:
        """Return the facts after a simple statement, a `with` item or the header of a block."""
        raise NotImplementedError

    def bind_element(self, loop: ast.For | ast.AsyncFor, facts: frozenset[Fact]) -> frozenset[Fact]:
        """Return the facts after the loop has given its target the next element."""
        return facts

    def before(self, statement: ast.stmt, facts: frozenset[Fact]) -> frozenset[Fact]:
        return facts

    def always_enters(self, statement: ast.stmt) -> bool:
        """Tell whether the body of this `if` or `for` is certain to run."""
        return False

    def through(self, body: list[ast.stmt], facts: frozenset[Fact]) -> frozenset[Fact]:
        """Return the facts that hold wherever `body` is left."""
        jumps: _Jumps[Fact] = _Jumps()
        last = self._block(body, facts, jumps)
        return _merged([last, *jumps.returns, *jumps.breaks, *jumps.continues]) or frozenset()

    def _block(
        self, body: list[ast.stmt], facts: frozenset[Fact] | None, jumps: _Jumps[Fact]
    ) -> frozenset[Fact] | None:
        """Return the facts at the end of `body`, or None if no path gets there."""
        for statement in body:
            if facts is not None:
                facts = self._statement(statement, self.before(statement, facts), jumps)
        return facts

    def _statement(
        self, statement: ast.stmt, facts: frozenset[Fact], jumps: _Jumps[Fact]
    ) -> frozenset[Fact] | None:
        match statement:
            case ast.If():
                return self._if(statement, facts, jumps)
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(statement, facts, jumps)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                for item in items:
                    facts = self.apply(item, facts)
                return self._block(body, facts, jumps)
            case ast.Try() | ast.TryStar():
                return self._try(statement, facts, jumps)
            case ast.Match():
                return self._match(statement, facts, jumps)
            case ast.Break():
                jumps.breaks.append(facts)
            case ast.Continue():
                jumps.continues.append(facts)
            case ast.Return() | ast.Raise():
                jumps.returns.append(self.apply(statement, facts))
            case _:
                return self.apply(statement, facts)
        return None

    def _if(
        self, statement: ast.If, facts: frozenset[Fact], jumps: _Jumps[Fact]
    ) -> frozenset[Fact] | None:
        facts = self.apply(statement.test, facts)
        taken = self._block(statement.body, facts, jumps)
        if self.always_enters(statement):
            return taken
        return _merged([taken, self._block(statement.orelse, facts, jumps)])

    def _match(
        self, statement: ast.Match, facts: frozenset[Fact], jumps: _Jumps[Fact]
    ) -> frozenset[Fact] | None:
        facts = self.apply(statement.subject, facts)
        return _merged([facts, *(self._block(case.body, facts, jumps) for case in statement.cases)])

    def _try(
        self, statement: ast.Try | ast.TryStar, facts: frozenset[Fact], jumps: _Jumps[Fact]
    ) -> frozenset[Fact] | None:
        partial: list[frozenset[Fact] | None] = [facts]  # any statement of the body may raise
        for inner in statement.body:
            partial.append(self._block([inner], partial[-1], jumps))
        raised = _merged(partial)
        ends = [self._block(handler.body, raised, jumps) for handler in statement.handlers]
        ends.append(self._block(statement.orelse, partial[-1], jumps))
        self._block(statement.finalbody, raised, jumps)
        return self._block(statement.finalbody, _merged(ends), jumps)

    def _loop(
        self, loop: Loop, facts: frozenset[Fact], outer: _Jumps[Fact]
    ) -> frozenset[Fact] | None:
        """Repeat the body until it brings no new fact back to the top."""
        top = facts if isinstance(loop, ast.While) else self.apply(loop.iter, facts)
        jumps = _Jumps(returns=outer.returns)
        while True:
            if isinstance(loop, ast.While):
                entered = self.apply(loop.test, top)
            else:
                entered = self.bind_element(loop, top)
            end = _merged([self._block(loop.body, entered, jumps), *jumps.continues])
            if end is None or end <= top:
                break
            top |= end
        done: frozenset[Fact] | None = entered
        if not isinstance(loop, ast.While):
            done = end if self.always_enters(loop) else top
        return _merged([self._block(loop.orelse, done, outer), *jumps.breaks])


def _merged(paths: Iterable[frozenset[Fact] | None]) -> frozenset[Fact] | None:
    reached = [facts for facts in paths if facts is not None]
    return frozenset().union(*reached) if reached else None
