"""A custom backward computes a new tensor, and leaves what `ctx` saved to the other nodes."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.bindings import bindings_of, parameters_of
from inplace_magic.model.events import Site
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.out_of_place.rebinding import plain_form
from inplace_magic.source import expressions
from inplace_magic.source.expressions import start


@rule("compute a new tensor in the custom `backward`")
def spare_saved_in_backward(case: Case) -> Iterator[Candidate]:
    writes = case.overwrite.writes
    if not writes or not all(case.backward.visit in write.visit.chain() for write in writes):
        raise Declined
    found = [edit for write in writes for edit in _out_of_place(case, write.visit.site)]
    yield Candidate(
        found,
        "compute a new tensor in `backward`",
        Standing.SAME_VALUES,
        "The saved tensor keeps what the forward pass gave it.",
    )


def _out_of_place(case: Case, site: Site) -> list[Edit]:
    changes, target, is_assigned = plain_form(case, site)
    frame, statement = case.frame(site), statement_of(site)
    name = getattr(target, "id", "")
    sources = [each.source for each in bindings_of(frame.body).get(name, ())]
    match [source for source in sources if not isinstance(source, ast.AugAssign)]:
        case [ast.Attribute(ast.Name(context), "saved_tensors")]:
            pass
        case _:
            raise Declined
    # No view of it may be made first, nor may it be read again while it keeps its old values.
    others = [
        s for s in frame.statements if s is not statement and name in expressions.names_read(s)
    ]
    is_read_first = any(start(other) < start(statement) for other in others)
    if [context] != parameters_of(frame.body)[:1] or is_read_first or (others and not is_assigned):
        raise Declined
    return changes
