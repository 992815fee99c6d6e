"""What a custom Function saved may be saved by other operations too, so it has to stay intact."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.frames import Frame
from inplace_magic.model.timeline import Site
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.out_of_place.rebinding import plain_form, seen_writings
from inplace_magic.source.expressions import start
from inplace_magic.source.names import bindings_of, names_read, parameters_of


@rule("compute a new tensor in the custom `backward`")
def spare_saved_in_backward(case: Case) -> Iterator[Candidate]:
    """Compute a new tensor in a custom `backward`, instead of writing to a saved one.

    Before:
        class HalfSquare(torch.autograd.Function):
            @staticmethod
            def forward(ctx, t):
                ctx.save_for_backward(t)
                return t * t / 2
            @staticmethod
            def backward(ctx, grad):
                (t,) = ctx.saved_tensors
                return t.mul_(grad)
        h = w + 1
        (h * w + HalfSquare.apply(h)).sum().backward()

    After:
        class HalfSquare(torch.autograd.Function):
            @staticmethod
            def forward(ctx, t):
                ctx.save_for_backward(t)
                return t * t / 2
            @staticmethod
            def backward(ctx, grad):
                (t,) = ctx.saved_tensors
                return t.mul(grad)
        h = w + 1
        (h * w + HalfSquare.apply(h)).sum().backward()
    """
    visits = [writing.visit for writing in seen_writings(case)]
    for visit in visits:
        if case.backward.visit not in visit.chain():
            raise Declined(
                "this line does not run as part of the backward pass that needs the tensor",
                at=visit.site,
            )
    found = [edit for visit in visits for edit in _out_of_place(case, visit.site)]
    yield Candidate(
        found,
        "compute a new tensor in `backward`",
        Standing.SAME_VALUES,
        "The saved tensor keeps what the forward pass gave it.",
    )


def _out_of_place(case: Case, site: Site) -> list[Edit]:
    found, target, is_assigned = plain_form(case, site)
    frame, statement = case.frame(site), statement_of(site)
    if not (isinstance(target, ast.Name) and _is_from_saved_tensors(target.id, frame)):
        raise Declined(
            f"`{site.document.brief(target)}` may not come straight from `ctx.saved_tensors`",
            at=site,
        )
    for other in frame.statements:
        if other is statement or target.id not in names_read(other):
            continue
        if start(other) < start(statement):
            raise Declined(
                f"this statement uses `{target.id}`, and may make a view of it before the write",
                at=other,
            )
        if not is_assigned:
            raise Declined(
                f"this statement uses `{target.id}` after the write, and may need the new values",
                at=other,
            )
    return found


def _is_from_saved_tensors(name: str, frame: Frame) -> bool:
    bindings = bindings_of(frame.body).get(name, ())
    match [binding.source for binding in bindings if not binding.is_update]:
        case [ast.Attribute(ast.Name(context), "saved_tensors")]:
            return parameters_of(frame.body)[:1] == [context]
    return False
