"""A function that computes a score under `no_grad` may write to its argument by accident."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.tensor_properties import without_grad
from inplace_magic.model.timeline import Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import arguments_for
from inplace_magic.rewrite.rules.copy.costs import size_in_bytes
from inplace_magic.rewrite.rules.out_of_place.rebinding import (
    aliases_at,
    seen_writings,
    written_variable,
)
from inplace_magic.source import expressions
from inplace_magic.words import listed_code


@rule("pass a copy to the function that writes", doubts_writes=True)
def copy_argument(case: Case) -> Iterator[Candidate]:
    """Pass a copy to a function that writes to its argument while it computes something else.

    Before:
        @torch.no_grad()
        def count(scores):
            return scores.round_().sum()
        y = w.sigmoid()
        hits = count(y)
        y.sum().backward()

    After:
        @torch.no_grad()
        def count(scores):
            return scores.round_().sum()
        y = w.sigmoid()
        hits = count(y.clone())
        y.sum().backward()
    """
    found: list[Edit] = []
    copied: dict[str, int] = {}
    for writing in seen_writings(case):
        site, caller = writing.visit.site, writing.visit.caller
        if caller is None:
            raise Declined("this line is not inside a function that your own code calls", at=site)
        _require_signs_of_accident(case, site, caller.site)
        argument = _written_argument(case, site, caller.site)
        found += edits.append(caller.site.document, argument, ".clone()")
        sizes = (
            size_in_bytes(t.layout) for name, t in aliases_at(writing) if name.path == argument.id
        )
        copied[argument.id] = max(sizes, default=0)
    names = listed_code(copied)
    yield Candidate(
        found,
        f"pass a copy of {names}",
        Standing.CHOICE,
        f"The write no longer reaches {names}.",
        f"if {names} was not meant to change",
        copied_bytes=sum(copied.values()) or None,
        doubts_write_to=names,
    )


def _require_signs_of_accident(case: Case, site: Site, caller: Site) -> None:
    """The signs are a write that autograd does not record, in a call that is made for its value."""
    call = caller.node
    if not isinstance(call, ast.Call):
        raise Declined("this line runs the function without a plain call to it", at=caller)
    if "unrecorded" not in site.circumstances:
        raise Declined("nothing was seen to suggest that this line writes by accident", at=site)
    is_off_inside = without_grad(statement_of(site), case.frame(site))
    if not (is_off_inside or without_grad(call, case.frame(caller))):
        raise Declined(
            "neither this line nor the call of its function is directly under `no_grad`, "
            "so nothing suggests an accident",
            at=site,
        )
    if expressions.is_discarded(caller.statement, call):
        raise Declined(
            "this line ignores the function's result, so the write may be the point of the call",
            at=caller,
        )


def _written_argument(case: Case, site: Site, caller: Site) -> ast.Name:
    frame = case.frame(site)
    variable = written_variable(site, frame)
    if variable is None:
        raise Declined("this line was not seen to write to an argument of its function", at=site)
    if case.aliasing(frame).of_parameter(variable.id).returns:
        raise Declined(
            f"the function may return `{variable.id}`, so the write may be what it is for", at=site
        )
    for argument in arguments_for(case, variable.id, frame, caller):
        if isinstance(argument, ast.Name):
            return argument
    raise Declined(f"this call was not seen to pass a plain variable as `{variable.id}`", at=caller)
