"""Statements that stand side by side, and which of them an event happened under."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.analysis.effects import NONE, Effects, commute
from inplace_magic.analysis.frames import Frame
from inplace_magic.diagnose.places import loop_between
from inplace_magic.model.events import Site, Visit
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.source.document import Function


def around(site: Site) -> Iterator[ast.stmt]:
    """The statement of `site`, then those around it in the same function."""
    for node in (statement_of(site), *site.document.ancestors(statement_of(site))):
        if isinstance(node, Function):
            return
        if isinstance(node, ast.stmt):
            yield node


def statement_in(block: Sequence[ast.stmt], visit: Visit) -> ast.stmt | None:
    """The statement of `block` during which `visit` happened."""
    levels = (level for level in visit.chain() if level.site.statement)
    return next((s for level in levels for s in around(level.site) if s in block), None)


@dataclass
class Order:
    """Some events and a later one, as statements of one block."""

    frame: Frame
    block: list[ast.stmt]
    earlier: list[int]
    last: int

    @property
    def first(self) -> int:
        return self.earlier[0]


def order_of(case: Case, earlier: Sequence[Visit], last: Visit) -> Order:
    """Only within one call of the block's function, and one pass of the loops around it."""
    for level in last.chain() if earlier else ():
        if any(loop_between(visit, level) or not _is_same_call(visit, level) for visit in earlier):
            continue
        for statement in around(level.site):
            block = level.site.document.block_of(statement)
            found = [statement_in(block[: block.index(statement)], visit) for visit in earlier]
            if all(found):
                indices = sorted({block.index(each) for each in found if each})
                return Order(case.frame(level.site), block, indices, block.index(statement))
    raise Declined


def _is_same_call(visit: Visit, level: Visit) -> bool:
    return any(other.caller is level.caller for other in visit.chain())


def deferred(order: Order, effects: Sequence[Effects]) -> list[ast.stmt]:
    """The earlier statements and all that depends on them, if these can follow the last one.

    `effects` has those of each statement from the first to the last.
    """
    moved: list[ast.stmt] = []
    together = NONE
    for index, own in enumerate(effects, order.first):
        if index in order.earlier or not commute(together, own):
            if index == order.last or own.runs_backward or own.may_leave or own.is_unknown:
                raise Declined
            moved.append(order.block[index])
            together |= own
    return moved
