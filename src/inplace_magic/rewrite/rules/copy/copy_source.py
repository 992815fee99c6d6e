"""PyTorch refuses a write whose source overlaps its target."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.calls import written_by
from inplace_magic.model.timeline import Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import protect_saves
from inplace_magic.rewrite.rules.copy.costs import bytes_to_protect, size_in_bytes
from inplace_magic.source import expressions


@rule("read from a copy of the source")
def copy_source(case: Case) -> Iterator[Candidate]:
    """Clone the source of a write, so that it no longer overlaps the target.

    Before:
        y = w * 2
        y[1:] += y[:-1]

    After:
        y = w * 2
        y[1:] += y[:-1].clone()
    """
    bad_write = case.bad_write
    site, target = bad_write.visit.site, bad_write.target
    found, size = [], bytes_to_protect(case, bad_write.saves)
    for source in _sources(case, site):
        tensor = case.names.value(bad_write.visit, source)
        if tensor and target and tensor.memory == target.memory:
            found += edits.append(site.document, source, ".clone()")
            size += size_in_bytes(tensor.layout)
    if not found:
        raise Declined("it was not seen which value on this line overlaps the written one", at=site)
    found += protect_saves(case, bad_write.saves, copies_back=True)
    yield Candidate(found, "read from a copy", Standing.SAME_VALUES, copied_bytes=size)


def _sources(case: Case, site: Site) -> list[ast.expr]:
    """Return the expressions that the write at `site` reads from."""
    if isinstance(site.statement, ast.Assign) and site.node in site.statement.targets:
        return [site.statement.value]
    written = set(expressions.chain(written_by(site.node, case.frame(site))))
    return [operand for operand in expressions.operands(site.node) if operand not in written]
