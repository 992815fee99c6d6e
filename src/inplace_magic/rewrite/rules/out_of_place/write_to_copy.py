"""Where other names hold the written tensor, only the user knows if they should see the write."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from inplace_magic.analysis.liveness import is_read
from inplace_magic.model.timeline import Site, TensorInfo
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, Writing, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.costs import size_in_bytes
from inplace_magic.rewrite.rules.out_of_place.rebinding import (
    NO_VARIABLE,
    aliases_at,
    plain_form,
    require_grad_mode,
    require_no_recomputation,
    seen_writings,
    written_variable,
)
from inplace_magic.source import expressions
from inplace_magic.source.names import is_local
from inplace_magic.words import listed_code


@rule("write to a copy that other names do not see")
def write_to_copy(case: Case) -> Iterator[Candidate]:
    """Send the write to a new tensor, although other names may hold the old one.

    Before:
        y = w.exp()
        kept = y
        y[0] = 0
        y.sum().backward()

    After:
        y = w.exp()
        kept = y
        y = y.clone()
        y[0] = 0
        y.sum().backward()
    """
    require_no_recomputation(case)
    found: list[Edit] = []
    copied: dict[str, int] = {}
    rebound: dict[str, None] = {}
    for writing in seen_writings(case):
        site = writing.visit.site
        _require_outside_expression_scope(site)
        name, tensor = _assignable_variable(case, writing)
        _require_write_is_used(case, site, name)
        if name in copied:
            continue
        if plain := _plain_edits(case, site, name):
            found += plain
            rebound[name] = None
        else:
            line = f"{name} = {name}.clone()"
            found.append(edits.insert_before(site.document, statement_of(site), line))
            copied[name] = size_in_bytes(tensor.layout)
    names = listed_code({**rebound, **copied})
    yield Candidate(
        found,
        f"write to a copy of {names}" if copied else f"compute a new {names} instead",
        Standing.CHOICE,
        "Whatever else holds that tensor keeps the old values.",
        f"if only {names} has to see the write",
        copied_bytes=sum(copied.values()) or None,
        is_last_resort=True,
    )


def _plain_edits(case: Case, site: Site, name: str) -> list[Edit]:
    """Return `y = y + 1` for `y += 1`, which needs no copy, or nothing if there is no such form."""
    try:
        form = plain_form(case, site)
    except Declined:
        return []
    return form.edits if form.is_assigned and ast.unparse(form.target) == name else []


def _require_outside_expression_scope(site: Site) -> None:
    """A line before the statement would be outside its lambda, or run once for all its elements."""
    around = site.document.ancestors(site.node) if site.node else ()
    parts = itertools.takewhile(lambda node: not isinstance(node, ast.stmt), around)
    if any(isinstance(node, ast.Lambda) or hasattr(node, "generators") for node in parts):
        raise Declined(
            "the write happens in a lambda or a comprehension, where no line can be added", at=site
        )


def _assignable_variable(case: Case, writing: Writing) -> tuple[str, TensorInfo]:
    site = writing.visit.site
    frame = case.frame(site)
    variable = written_variable(site, frame)
    if variable is None:
        raise Declined(NO_VARIABLE, at=site)
    held = [
        tensor
        for name, tensor in aliases_at(writing)
        if name.path == variable.id and name.visible_from(site)
    ]
    if not held:
        raise Declined(NO_VARIABLE, at=site)
    if held[0].is_parameter:
        raise Declined(
            f"`{variable.id}` is an `nn.Parameter`, and the write would no longer reach it", at=site
        )
    if not is_local(variable.id, frame.body):
        raise Declined(f"`{variable.id}` is a variable from outside this function", at=site)
    return variable.id, held[0]


def _require_write_is_used(case: Case, site: Site, name: str) -> None:
    node, frame, statement = site.node, case.frame(site), statement_of(site)
    is_value = isinstance(node, ast.Call) and not expressions.is_discarded(statement, node)
    if not (is_value or is_read(name, frame.body, statement)):
        raise Declined(
            f"the code here does not read `{name}` after this line, so the write may be lost",
            at=site,
        )
    require_grad_mode(statement, frame)
