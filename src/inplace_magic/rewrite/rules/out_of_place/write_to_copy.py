"""A copy ahead of the write, where others may hold the tensor and may have been meant to see it."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from inplace_magic.analysis.bindings import is_local
from inplace_magic.analysis.kinds import without_grad
from inplace_magic.analysis.liveness import is_read
from inplace_magic.diagnose.places import listed_code
from inplace_magic.model.events import Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.out_of_place.rebinding import (
    require_no_recomputation,
    written_variable,
)
from inplace_magic.source import expressions


@rule("write to a copy that other names do not see")
def write_to_copy(case: Case) -> Iterator[Candidate]:
    require_no_recomputation(case)
    found = []
    names: dict[str, None] = {}
    for writing in case.writings:
        site = writing.visit.site
        frame, statement = case.frame(site), statement_of(site)
        variable = written_variable(site, frame)
        if _is_inside_expression_scope(site):
            raise Declined
        aliases = writing.scope.aliases(writing.memory) if writing.scope else []
        held = [
            t for n, t in aliases if variable and n.path == variable.id and n.visible_from(site)
        ]
        if (
            variable is None
            or not held
            or held[0].is_parameter
            or not is_local(variable.id, frame.body)
        ):
            raise Declined
        is_value = isinstance(site.node, ast.Call) and not expressions.is_discarded(
            statement, site.node
        )
        if not (is_value or is_read(variable.id, frame.body, statement)) or without_grad(
            statement, frame
        ):
            raise Declined  # the write would simply be lost
        if variable.id not in names:
            names[variable.id] = None
            found.append(
                edits.insert_before(
                    site.document, statement, f"{variable.id} = {variable.id}.clone()"
                )
            )
    if found:
        yield Candidate(
            found,
            f"write to a copy of {listed_code(names)}",
            Standing.CHOICE,
            "Whatever else holds that tensor keeps the old values.",
            f"if only {listed_code(names)} has to see the write",
            is_last_resort=True,
        )


def _is_inside_expression_scope(site: Site) -> bool:
    """A line before the statement would be outside its lambda, or run once for all its elements."""
    around = site.document.ancestors(site.node) if site.node else ()
    parts = itertools.takewhile(lambda node: not isinstance(node, ast.stmt), around)
    return any(isinstance(node, ast.Lambda) or hasattr(node, "generators") for node in parts)
