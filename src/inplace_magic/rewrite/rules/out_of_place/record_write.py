"""A write through `.data` in a forward pass changes values behind the gradient's back."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.calls import written_by
from inplace_magic.analysis.liveness import is_read
from inplace_magic.model.timeline import TensorInfo
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, Writing, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.costs import size_in_bytes
from inplace_magic.rewrite.rules.out_of_place.rebinding import (
    aliases_at,
    plain_form,
    require_grad_mode,
    seen_writings,
)
from inplace_magic.source import expressions
from inplace_magic.source.names import is_local
from inplace_magic.words import listed_code


@rule("let the gradient follow a write through `.data` or `.detach()`")
def record_write(case: Case) -> Iterator[Candidate]:
    """Replace a write through `.data` or `.detach()` with the operation that autograd records.

    Before:
        y = w.exp()
        y.data.clamp_(max=5)
        y.sum().backward()

    After:
        y = w.exp()
        y = y.clamp(max=5)
        y.sum().backward()
    """
    found: list[Edit] = []
    sizes: dict[str, int] = {}
    for writing in {each.visit.site.node: each for each in seen_writings(case)}.values():
        bypass, variable = _bypass(case, writing)
        tensor = _result_in(case, writing, variable)
        try:
            found += _as_operation(case, writing, bypass, variable)
            sizes.setdefault(variable.id, 0)
        except Declined:
            found += _on_copy(writing, bypass, variable)
            sizes[variable.id] = sizes.get(variable.id, 0) + size_in_bytes(tensor.layout)
    yield Candidate(
        found,
        f"compute a new {listed_code(sizes)} with an ordinary operation",
        Standing.CHOICE,
        "The gradient then takes the change into account.",
        "if the change is a part of the model, and its gradient should count",
        copied_bytes=sum(sizes.values()) or None,
    )


def _bypass(case: Case, writing: Writing) -> tuple[ast.expr, ast.Name]:
    """Return `y.data` and `y` for a write such as `y.data[0] += 1`."""
    site = writing.visit.site
    target = site.node if isinstance(site.node, ast.Attribute) else None
    match list(expressions.chain(target or written_by(site.node, case.frame(site)))):
        case [*_, ast.Attribute(attr="data") as bypass, ast.Name() as variable]:
            return bypass, variable
        case [*_, ast.Call(ast.Attribute(attr="detach")) as call, ast.Name() as variable]:
            return call, variable
    raise Declined("this line does not write through a variable's `.data` or `.detach()`", at=site)


def _result_in(case: Case, writing: Writing, variable: ast.Name) -> TensorInfo:
    """Return the tensor in `variable`, if it is a result that the code goes on to compute with."""
    site, name = writing.visit.site, variable.id
    frame, statement = case.frame(site), statement_of(site)
    held = (t for each, t in aliases_at(writing) if each.path == name and each.visible_from(site))
    tensor = next(held, None)
    if tensor is None or not tensor.requires_grad or tensor.memory in case.program.leaves:
        raise Declined(f"`{name}` was not seen to be the result of a forward pass", at=site)
    if not (is_local(name, frame.body) and is_read(name, frame.body, statement)):
        raise Declined(f"the code here would not go on with a new `{name}`", at=site)
    require_grad_mode(statement, frame)
    return tensor


def _as_operation(case: Case, writing: Writing, bypass: ast.expr, variable: ast.Name) -> list[Edit]:
    site = writing.visit.site
    document, statement = site.document, statement_of(site)
    if isinstance(statement, ast.Assign) and statement.targets == [bypass]:
        # In `y.data = y.data.clamp(0, 1)`, each `y.data` becomes `y`.
        same = (n for n in ast.walk(statement) if ast.unparse(n) == ast.unparse(bypass))
        return [edits.replace(document, n, variable.id) for n in same if isinstance(n, ast.expr)]
    form = plain_form(case, site, spelled=variable)
    if form.target is not bypass or not form.is_assigned:
        raise Declined("the write has no out-of-place form", at=site)
    return [*form.edits, edits.replace(document, bypass, variable.id)]


def _on_copy(writing: Writing, bypass: ast.expr, variable: ast.Name) -> list[Edit]:
    site, name = writing.visit.site, variable.id
    copying = edits.insert_before(site.document, statement_of(site), f"{name} = {name}.clone()")
    return [copying, edits.replace(site.document, bypass, name)]
