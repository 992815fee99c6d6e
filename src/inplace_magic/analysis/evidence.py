"""What the run shows of a piece of code: whether it ran, and what it did then."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property

from inplace_magic.analysis.effects import NONE, Effects, Location, locations, may_leave
from inplace_magic.model.events import Trace
from inplace_magic.model.timeline import Detail, Site, Visit
from inplace_magic.source.document import Document, Function

_CONDITIONS = (ast.IfExp, ast.BoolOp, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Evidence:
    """Evidence answers questions about the user's code from the trace alone.

    The trace has a site only where an operator ran. That `log.info(...)` ran has to be told from
    the sites around it. `fault` is the visit at which the fault showed.
    """

    def __init__(self, trace: Trace, fault: Visit | None) -> None:
        self._trace = trace
        self._fault = fault
        self._sites: dict[ast.AST, list[Site]] = {}  # those in each node, at any depth
        self._called: dict[ast.AST | None, list[Site]] = {}
        for site in trace.sites:
            if site.caller:
                self._called.setdefault(site.caller.node, []).append(site)
            if node := site.node or site.statement:
                for each in (node, *site.document.ancestors(node)):
                    self._sites.setdefault(each, []).append(site)

    def sites_at(self, node: ast.AST) -> list[Site]:
        return [site for site in self._sites.get(node, ()) if site.node is node]

    def sites_under(self, call: ast.AST | None) -> list[Site]:
        """Return the sites in the user's functions that `call` ran, with none between them."""
        return self._called.get(call, [])

    def details_at(self, node: ast.AST) -> Iterator[Detail]:
        visits = (visit for site in self.sites_at(node) for visit in site.visits)
        return (visit.detail for visit in visits if visit.detail)

    def has_run(self, node: ast.AST, document: Document) -> bool:
        """Tell whether a call or a statement is certain to have run."""
        if self.sites_at(node):
            return True
        statement = document.statement_of(node)
        return not self._may_be_skipped(node, document) and self._was_passed(statement, document)

    def runs_with_function(self, node: ast.AST, document: Document) -> bool:
        """Tell whether every call of the function around `node` runs it."""
        statement = document.statement_of(node)
        function = document.parent(statement)
        if not isinstance(function, ast.FunctionDef) or self._may_be_skipped(node, document):
            return False
        return not any(map(may_leave, function.body[: function.body.index(statement)]))

    def _may_be_skipped(self, node: ast.AST, document: Document) -> bool:
        """Tell whether its statement can run without `node`.

        A comprehension may have been empty until the fault, but hardly for a whole run.
        """
        skipping = _CONDITIONS + _COMPREHENSIONS if self._trace.is_cut_short else _CONDITIONS
        return any(isinstance(each, skipping) for each in document.ancestors(node))

    def _was_passed(self, statement: ast.stmt, document: Document) -> bool:
        block = document.block_of(statement)
        index = block.index(statement)
        if any(self._sites_in(later) for later in block[index + 1 :]):
            return True
        for start in range(index, -1, -1):
            if start < index and may_leave(block[start]):
                return False
            if sites := self._sites_in(block[start]):
                return self._went_on(sites, block[start : index + 1])
        parent = document.parent(statement)
        return isinstance(parent, ast.With) and self._was_passed(parent, document)

    def _sites_in(self, statement: ast.stmt) -> list[Site]:
        """A definition's sites show that it was called, which may have been by a later cell."""
        is_definition = isinstance(statement, Function | ast.ClassDef)
        return [] if is_definition else self._sites.get(statement, [])

    def _went_on(self, sites: list[Site], stretch: list[ast.stmt]) -> bool:
        """Tell whether the run came out of the statements that it entered at `sites`."""
        if not self._trace.is_cut_short:
            return True
        inside = {site for statement in stretch for site in self._sites_in(statement)}
        entered = min((visit.time for site in sites for visit in site.visits), default=None)
        return entered is not None and any(
            visit.time > entered and inside.isdisjoint(level.site for level in visit.chain())
            for visit in self._visits_latest_first
        )

    @cached_property
    def _visits_latest_first(self) -> list[Visit]:
        visits = [visit for site in self._trace.sites for visit in site.visits]
        if self._fault:
            visits.append(self._fault)
        return sorted(visits, key=lambda visit: -visit.time)

    def observed(self, node: ast.AST) -> Effects:
        """Return the writes that installed code made at `node`, other than an optimizer's."""
        written = {
            write.memory
            for detail in self.details_at(node)
            for write in detail.writes
            if write.library and not write.library.is_optimizer and write.memory not in detail.born
        }
        if leaves := self._touched_gradients(node):  # Clipping writes to memories that are `.grad`.
            written &= leaves
        return Effects(writes=locations("memory", written)) if written else NONE

    def training_at(self, node: ast.AST) -> Effects:
        """Return the steps, backward passes and uses of gradients that were seen at `node`."""
        writes = (write for detail in self.details_at(node) for write in detail.writes)
        stepped = {w.memory for w in writes if w.library and w.library.is_optimizer}
        memories = locations("memory", stepped)
        touched = locations("gradient", self._touched_gradients(node))
        used = Effects(locations("gradient", stepped) | touched, memories | touched, steps=memories)
        return used | self.backward_at(node)

    def backward_at(self, node: ast.AST) -> Effects:
        """Return the effects of the backward passes at `node` on the leaves that they reached."""
        found = NONE
        for backward in self._trace.backwards:
            if backward.visit.site.node is node:
                written = locations("gradient", backward.leaves) | {Location("graph")}
                reads = locations("memory", backward.leaves)
                found |= Effects(reads, written, accumulates=backward.accumulates)
        return found

    def _touched_gradients(self, node: ast.AST) -> set[int]:
        """Return the leaves whose `.grad` the operators at `node` read or wrote."""
        touched = self._trace.flow.touched
        return {leaf for site in self.sites_at(node) for leaf in touched.get(site, ())}
