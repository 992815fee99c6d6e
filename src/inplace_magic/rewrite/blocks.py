"""Finds the statements of one block during which events happened."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.analysis.frames import Frame
from inplace_magic.diagnose.places import loop_between
from inplace_magic.model.timeline import Site, Visit
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.source.document import Function


def around(site: Site) -> Iterator[ast.stmt]:
    """Yield the statement of `site`, and then the statements around it in the same function."""
    for node in (statement_of(site), *site.document.ancestors(statement_of(site))):
        if isinstance(node, Function):
            return
        if isinstance(node, ast.stmt):
            yield node


def statement_in(block: Sequence[ast.stmt], visit: Visit) -> ast.stmt | None:
    """Return the statement of `block` during which `visit` happened."""
    levels = (level for level in visit.chain() if level.site.statement)
    return next((s for level in levels for s in around(level.site) if s in block), None)


@dataclass
class Order:
    """An order places some earlier events and a last one among the statements of one block.

    The events may happen deep inside calls or nested blocks. Rules move whole statements, so they
    work with the statements that lead to the events.
    """

    frame: Frame
    block: list[ast.stmt]
    earlier: list[ast.stmt]
    last: ast.stmt

    @property
    def between(self) -> list[ast.stmt]:
        """The statements from the first of the earlier ones up to, but without, the last."""
        return self.block[self.block.index(self.earlier[0]) : self.block.index(self.last)]

    def above(self, statement: ast.stmt) -> list[ast.stmt]:
        return self.block[: self.block.index(statement)]

    def below(self, statement: ast.stmt) -> list[ast.stmt]:
        return self.block[self.block.index(statement) + 1 :]


def order_of(case: Case, earlier: Sequence[Visit], last: Visit, what: str) -> Order:
    """Return the innermost block that ran the `earlier` visits and then `last`, in one pass.

    `what` names the earlier visits for the user, as in "the write".
    """
    if not earlier:
        raise Declined(f"{what} was not seen")
    for level in last.chain():
        is_one_pass = all(_is_in_same_pass(visit, level) for visit in earlier)
        if is_one_pass and (order := _order_around(case, earlier, level.site)):
            return order
    raise Declined(f"{what} {_why_unordered(earlier, last)}", at=last.site)


def _why_unordered(earlier: Sequence[Visit], last: Visit) -> str:
    if any(loop_between(visit, last) for visit in earlier):
        return "ran in another iteration than this line"
    if all(statement_in([statement_of(last.site)], visit) for visit in earlier):
        return "happens within this same line"
    return "is not further up in the same block of code as this line"


def _is_in_same_pass(visit: Visit, level: Visit) -> bool:
    is_same_call = any(other.caller is level.caller for other in visit.chain())
    return is_same_call and not loop_between(visit, level)


def _order_around(case: Case, earlier: Sequence[Visit], site: Site) -> Order | None:
    for last in around(site):
        block = site.document.block_of(last)
        found = {statement_in(block[: block.index(last)], visit) for visit in earlier}
        if None not in found:
            return Order(case.frame(site), block, [s for s in block if s in found], last)
    return None
