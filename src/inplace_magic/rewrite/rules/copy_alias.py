"""`shown = image.detach().numpy(); shown -= 1`, where a copy may have been meant."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.places import listed_code
from inplace_magic.diagnose.views import view_chain
from inplace_magic.events import Site, Write
from inplace_magic.objects import (
    TensorObject,
)
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.edits import Declined, Edit
from inplace_magic.source import expressions


def copy_alias(case: Case) -> Iterator[Candidate]:
    found: list[Edit] = []
    originals: dict[str, None] = {}
    for write in case.fault.writes:
        site = _alias_site(case, write)
        if not isinstance(site.node, ast.Call | ast.Attribute):
            raise Declined
        is_array = expressions.called_name(site.node) == "numpy"
        original = list(expressions.chain(site.node))[-1]
        if (write.route == "numpy") != is_array or not isinstance(original, ast.Name):
            raise Declined
        held = case.frame(site).resolve(site.node)
        is_weight = any(isinstance(v, TensorObject) and v.info.is_parameter for v in held)
        if is_weight or site.statement is write.visit.site.statement:
            raise Declined  # a write that is meant for the tensor itself
        found += edits.append(site.document, site.node, ".copy()" if is_array else ".clone()")
        originals[original.id] = None
    if found:
        yield Candidate(
            found,
            "write to a copy, not to an alias",
            Standing.CHOICE,
            f"The write no longer reaches {listed_code(originals)}.",
            f"if {listed_code(originals)} was not meant to change",
        )


def _alias_site(case: Case, write: Write) -> Site:
    if write.route == "numpy":
        visit = case.failure.exported.get(write.memory)
    else:
        views = case.failure.views.get(write.memory, [])
        chain = view_chain(views, write.identity, write.layout, write.time)
        visit = next((view.visit for view in chain if view.operation == "detach"), None)
    if visit is None:
        raise Declined
    return visit.site
