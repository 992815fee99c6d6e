"""Reads from a copy, where the source of a write overlaps its target."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.calls import written_by
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import protecting
from inplace_magic.source import expressions


@rule("read from a copy of the source")
def copy_source(case: Case) -> Iterator[Candidate]:
    bad_write = case.bad_write
    site, target = bad_write.visit.site, bad_write.target
    written = set(expressions.chain(written_by(site.node, case.frame(site))))
    sources = expressions.operands(site.node)
    if isinstance(site.statement, ast.Assign) and site.node in site.statement.targets:
        sources = [site.statement.value]
    held = {
        node: case.names.value(bad_write.visit, node) for node in sources if node not in written
    }
    shared = [
        node for node, value in held.items() if value and target and value.memory == target.memory
    ]
    if not shared:
        raise Declined
    found = [edit for node in shared for edit in edits.append(site.document, node, ".clone()")]
    found += protecting(case, bad_write.saves, copies_back=True)
    yield Candidate(found, "read from a copy", Standing.SAME_VALUES)
