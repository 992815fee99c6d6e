"""Tells whether a variable may be read again before it gets another value."""

from __future__ import annotations

import ast
import functools

from inplace_magic.analysis.flow import Flow
from inplace_magic.source.document import Function
from inplace_magic.source.names import Body, free_names, names_bound, own_nodes, statements_of


def is_read(name: str, body: Body, statement: ast.stmt, *, inclusive: bool = False) -> bool:
    """Tell whether the code after `statement` may read the value that `name` has there.

    With `inclusive`, the statement itself counts too. Without, it has to be a simple statement.
    """
    return _Watch(name, body, statement, inclusive).is_read


def is_live(name: str, body: Body, statement: ast.stmt, *, inclusive: bool = False) -> bool:
    """Tell whether `is_read` holds, or a top level leaves the value for later cells to read."""
    watch = _Watch(name, body, statement, inclusive)
    return watch.is_read or (watch.lasts and isinstance(body, ast.Module))


class _Watch(Flow[str]):
    """The only fact is the name. It holds while the variable has the value in question."""

    def __init__(self, name: str, body: Body, start: ast.stmt, inclusive: bool) -> None:
        self._name, self._start, self._inclusive = name, start, inclusive
        self.is_read = name in _read_by_definitions(body)
        self.lasts = bool(self.through(statements_of(body), frozenset()))

    def before(self, statement: ast.stmt, facts: frozenset[str]) -> frozenset[str]:
        return facts | {self._name} if statement is self._start and self._inclusive else facts

    def bind_element(self, loop: ast.For | ast.AsyncFor, facts: frozenset[str]) -> frozenset[str]:
        return facts - names_bound(loop.target)

    def apply(self, node: ast.AST, facts: frozenset[str]) -> frozenset[str]:
        if isinstance(node, Function | ast.ClassDef):
            return facts
        self.is_read = self.is_read or bool(facts and facts & free_names(node))
        if node is self._start and not self._inclusive:
            facts |= {self._name}
        if facts and isinstance(node, ast.Assign):
            return facts - names_bound(*node.targets)
        return facts


@functools.lru_cache(maxsize=64)
def _read_by_definitions(body: Body) -> frozenset[str]:
    inner = (n for n in own_nodes(*statements_of(body)) if isinstance(n, Function | ast.ClassDef))
    return frozenset().union(*map(free_names, inner))
