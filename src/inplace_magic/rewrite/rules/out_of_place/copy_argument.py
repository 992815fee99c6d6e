"""`score = dice(out, y)`, where `dice` thresholds its argument under `no_grad`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.callees import UserCall
from inplace_magic.analysis.kinds import without_grad
from inplace_magic.diagnose.places import listed_code
from inplace_magic.model.events import Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.out_of_place.rebinding import written_variable
from inplace_magic.source import expressions


@rule("pass a copy to the function that writes", doubts_writes=True)
def copy_argument(case: Case) -> Iterator[Candidate]:
    found: list[Edit] = []
    names: dict[str, None] = {}
    for write in case.overwrite.writes:
        caller = write.visit.caller
        if caller is None:
            raise Declined
        argument = _argument(case, write.visit.site, caller.site)
        found += edits.append(caller.site.document, argument, ".clone()")
        names[argument.id] = None
    if found:
        yield Candidate(
            found,
            f"pass a copy of {listed_code(names)}",
            Standing.CHOICE,
            f"The write no longer reaches {listed_code(names)}.",
            f"if {listed_code(names)} was not meant to change",
            doubts_write_to=listed_code(names),
        )


def _argument(case: Case, site: Site, caller: Site) -> ast.Name:
    """A result in the graph that a function changes unrecorded, while it computes another value."""
    call = caller.node
    if not isinstance(call, ast.Call) or "unrecorded" not in site.circumstances:
        raise Declined
    frame, outer = case.frame(site), case.frame(caller)
    variable = written_variable(site, frame)
    is_off = without_grad(statement_of(site), frame) or without_grad(call, outer)
    if variable is None or not is_off or expressions.is_discarded(caller.statement, call):
        raise Declined
    if case.aliasing(frame).of_parameter(variable.id).returns:
        raise Declined  # the changed tensor is what the caller asked for
    match outer.callees(call):
        case [UserCall(inner, arguments)] if inner.body is frame.body:
            for name, argument in arguments:
                if name == variable.id and isinstance(argument, ast.Name):
                    return argument
    raise Declined
