"""Carries a set of facts along every path through some statements."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Fact = TypeVar("Fact")


@dataclass
class _Jumps(Generic[Fact]):
    breaks: list[frozenset[Fact]] = field(default_factory=list)
    continues: list[frozenset[Fact]] = field(default_factory=list)
    returns: list[frozenset[Fact]] = field(default_factory=list)


class Flow(Generic[Fact]):
    """A fact holds at a point if it does on any path that leads there."""

    def apply(self, node: ast.AST, facts: frozenset[Fact]) -> frozenset[Fact]:
        """`node` is a simple statement, a `with` item, or an expression in a header."""
        raise NotImplementedError

    def bind_element(self, loop: ast.For | ast.AsyncFor, facts: frozenset[Fact]) -> frozenset[Fact]:
        return facts

    def before(self, statement: ast.stmt, facts: frozenset[Fact]) -> frozenset[Fact]:
        return facts

    def always_enters(self, statement: ast.stmt) -> bool:
        return False

    def through(self, body: list[ast.stmt], facts: frozenset[Fact]) -> frozenset[Fact]:
        jumps: _Jumps[Fact] = _Jumps()
        last = self._block(body, facts, jumps)
        return _merged([last, *jumps.returns, *jumps.breaks, *jumps.continues]) or frozenset()

    def _block(
        self, body: list[ast.stmt], facts: frozenset[Fact] | None, jumps: _Jumps[Fact]
    ) -> frozenset[Fact] | None:
        """None where no path comes out at the end."""
        for statement in body:
            if facts is not None:
                facts = self._statement(statement, self.before(statement, facts), jumps)
        return facts

    def _statement(
        self, statement: ast.stmt, facts: frozenset[Fact], jumps: _Jumps[Fact]
    ) -> frozenset[Fact] | None:
        match statement:
            case ast.If(test, body, orelse):
                facts = self.apply(test, facts)
                taken = self._block(body, facts, jumps)
                is_certain = self.always_enters(statement)
                return taken if is_certain else _merged([taken, self._block(orelse, facts, jumps)])
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(statement, facts, jumps)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                for item in items:
                    facts = self.apply(item, facts)
                return self._block(body, facts, jumps)
            case ast.Try() | ast.TryStar():
                partial: list[frozenset[Fact] | None] = [facts]
                for inner in statement.body:
                    partial.append(self._block([inner], partial[-1], jumps))
                ends = [self._block(h.body, _merged(partial), jumps) for h in statement.handlers]
                ends.append(self._block(statement.orelse, partial[-1], jumps))
                self._block(statement.finalbody, _merged(partial), jumps)
                return self._block(statement.finalbody, _merged(ends), jumps)
            case ast.Match(subject, cases):
                facts = self.apply(subject, facts)
                return _merged([facts, *(self._block(case.body, facts, jumps) for case in cases)])
            case ast.Break():
                jumps.breaks.append(facts)
            case ast.Continue():
                jumps.continues.append(facts)
            case ast.Return() | ast.Raise():
                jumps.returns.append(self.apply(statement, facts))
            case _:
                return self.apply(statement, facts)
        return None

    def _loop(
        self, loop: ast.For | ast.AsyncFor | ast.While, facts: frozenset[Fact], outer: _Jumps[Fact]
    ) -> frozenset[Fact] | None:
        start = facts if isinstance(loop, ast.While) else self.apply(loop.iter, facts)
        jumps = _Jumps(returns=outer.returns)
        top = start
        while True:
            is_while = isinstance(loop, ast.While)
            entered = self.apply(loop.test, top) if is_while else self.bind_element(loop, top)  # type: ignore[union-attr,arg-type]
            end = _merged([self._block(loop.body, entered, jumps), *jumps.continues])
            if end is None or end <= top:
                break
            top |= end
        done = entered if is_while else end if self.always_enters(loop) else top
        return _merged([self._block(loop.orelse, done, outer), *jumps.breaks])


def _merged(paths: Iterable[frozenset[Fact] | None]) -> frozenset[Fact] | None:
    reached = [facts for facts in paths if facts is not None]
    return frozenset().union(*reached) if reached else None
