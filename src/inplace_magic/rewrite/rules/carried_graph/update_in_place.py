"""An assignment to a parameter's name leaves the optimizer with a leaf that nothing else sees."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.model.objects import GraphNode, TensorObject, leaves_below
from inplace_magic.model.timeline import Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import without_retain_graph
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.source.names import names_read
from inplace_magic.words import listed_code


@rule("update the parameter in place, under `no_grad`")
def update_in_place(case: Case) -> Iterator[Candidate]:
    """Copy new values into a trained leaf, where the code replaces the leaf with a result.

    Before:
        for i in range(3):
            w.pow(2).sum().backward()
            w_opt.step()
            w = w / w.norm()

    After:
        for i in range(3):
            w.pow(2).sum().backward()
            w_opt.step()
            with torch.no_grad():
                w.copy_(w / w.norm())
    """
    found, names = [], []
    for entry in old_graph(case).entries:
        if entry.made is None:
            raise Declined("the result was not seen being computed, and may be from an earlier run")
        site = entry.made.site
        name, value = _replacement_at(site)
        _require_replaced_parameter(case, name, entry, site)
        found.append(_copy_under_no_grad(case, name, value, site))
        names.append(name)
    yield Candidate(
        (*found, *without_retain_graph(case)),
        f"change {listed_code(names)} in place, under `no_grad`",
        Standing.CHOICE,
        "The optimizer's parameter itself gets the new values.",
        f"if {listed_code(names)} should remain the parameter that the optimizer trains",
    )


def _replacement_at(site: Site) -> tuple[str, ast.expr]:
    match site.statement:
        case ast.Assign([ast.Name(name)], value) if name in names_read(value):
            return name, value
    raise Declined("this line does not replace a parameter, as `w = w / w.norm()` would", at=site)


def _require_replaced_parameter(case: Case, name: str, entry: GraphNode, site: Site) -> None:
    """Decline unless `name` has moved on from a leaf that now lives only in an optimizer."""
    parameters = leaves_below([entry]) & case.program.held
    if not parameters:
        raise Declined(
            f"the `{name}` of this line comes from no parameter of an optimizer", at=site
        )
    if len(parameters) > 1:
        raise Declined(f"this line computes `{name}` from several parameters, not one", at=site)
    (parameter,) = parameters
    now = case.frame(site).current(ast.Name(name))
    infos = (tensor.info for tensor in case.program.tensors)
    shapes = {info.layout.shape for info in infos if info.memory == parameter}
    if not isinstance(now, TensorObject) or shapes != {now.info.layout.shape}:
        raise Declined(
            f"the `{name}` of this line was not seen to have the parameter's shape", at=site
        )
    if case.scope.aliases(parameter):
        raise Declined(
            f"the `{name}` of this line does not replace {listed_code(case.named(parameters))}, "
            "which is still there",
            at=site,
        )


def _copy_under_no_grad(case: Case, name: str, value: ast.expr, site: Site) -> Edit:
    document, statement = site.document, statement_of(site)
    torch, imports = case.torch(case.frame(site))
    indent = edits.indentation(document, statement)
    inside = indent + edits.indent_step(document)
    start, end = edits.line_range(document, statement)  # This declines a shared line.
    assigned = document.segment(value).replace("\n", "\n" + edits.indent_step(document))
    rest_of_line = document.text[edits.span(document, statement)[1] : end]
    header = "".join(
        indent + line + document.newline for line in (*imports, f"with {torch}.no_grad():")
    )
    return Edit(document, start, end, f"{header}{inside}{name}.copy_({assigned}){rest_of_line}")
