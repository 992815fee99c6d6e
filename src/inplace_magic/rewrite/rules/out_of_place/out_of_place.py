"""A write can make a new tensor instead, where no other name can lead to the old one."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.diagnose.regions import may_overlap
from inplace_magic.diagnose.targets import is_splitting, restricting_view
from inplace_magic.model.events import BadWrite
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, Writing, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.next_writes import later_writes
from inplace_magic.rewrite.privacy import Privacy
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.out_of_place.rebinding import (
    PlainForm,
    aliases_at,
    for_each_writing,
    plain_form,
    written_variable,
)
from inplace_magic.source import expressions
from inplace_magic.source.names import names_read


@rule("compute a new tensor instead of writing in place")
def out_of_place(case: Case) -> Iterator[Candidate]:
    """Compute a new tensor, and give it the name of the one that was written.

    Before:
        y = w.exp()
        y += 1
        y.sum().backward()

    After:
        y = w.exp()
        y = y + 1
        y.sum().backward()
    """
    for write in case.overwrite.writes if isinstance(case.fault, Overwrite) else ():
        if write.route != "counted":
            raise Declined(
                "this line writes in a way that autograd does not track, "
                "such as through `.data`, NumPy or running statistics",
                at=write.visit.site,
            )
    privacy = Privacy(case)
    rebound = for_each_writing(case, lambda writing: _rebound(case, privacy, writing))
    found = [edit for each in rebound for edit in each]
    yield Candidate(found, "compute a new tensor instead of writing in place", Standing.SAME_VALUES)


def _rebound(case: Case, privacy: Privacy, writing: Writing) -> list[Edit]:
    site = writing.visit.site
    form = plain_form(case, site)
    is_private = _is_private(case, privacy, writing, form)
    if not is_private or privacy.other_holders(writing, site, form.target):
        raise privacy.objection(writing, site, form.target)
    if not isinstance(case.fault, BadWrite):
        return form.edits
    found = list(form.edits)
    for node, target in _refused_next(case, writing):
        later = plain_form(case, site, node)
        if not _is_private(case, privacy, writing, later):
            raise Declined(f"other code may rely on this write to `{ast.unparse(target)}`", at=node)
        found += later.edits
    return found


def _is_private(case: Case, privacy: Privacy, writing: Writing, form: PlainForm) -> bool:
    site, target = writing.visit.site, form.target
    frame, statement = case.frame(site), site.document.statement_of(target)
    match target:
        case _ if not form.is_assigned:
            return privacy.is_private(target, frame)
        case ast.Name():
            besides = _other_parts(case, writing, target)
            return privacy.is_sole_holder(target, statement, frame, besides=besides)
        case ast.Subscript(ast.Name() as container) if _is_only_entry(writing, target, container):
            return privacy.is_sole_holder(container, statement, frame)
    raise Declined(
        f"`{site.document.brief(target)}` is not a plain variable, "
        "so other code may rely on the write",
        at=target,
    )


def _is_only_entry(writing: Writing, entry: ast.expr, container: ast.Name) -> bool:
    """Tell whether a list or a dictionary holds the tensor once, and no loop is going over it."""
    site = writing.visit.site
    is_entry = any(visit.detail and entry in visit.detail.values for visit in site.visits)
    held = [name for name, _ in aliases_at(writing) if name.root == container.id]
    # `for level in levels[:-1]` goes over a list of its own, which would keep the old tensors.
    iterated = (loop.iter for loop in site.loops if isinstance(loop, ast.For))
    is_iterated = any(
        container.id in names_read(each) and expressions.called_name(each) != "range"
        for each in iterated
    )
    return is_entry and sum(name.visible_from(site) for name in held) == 1 and not is_iterated


def _other_parts(case: Case, writing: Writing, part: ast.Name) -> set[str]:
    """Return the variables for the other parts of a split, which a write to `part` misses."""
    view = restricting_view(case.fault) if isinstance(case.fault, BadWrite) else None
    site = writing.visit.site
    layouts = {
        name.path: tensor.layout for name, tensor in aliases_at(writing) if name.visible_from(site)
    }
    if view is None or not is_splitting(view) or part.id not in layouts:
        return set()
    return {name for name, other in layouts.items() if not may_overlap(other, layouts[part.id])}


def _refused_next(case: Case, writing: Writing) -> Iterator[tuple[ast.AST, ast.expr]]:
    """Yield the later writes to the other parts of a split, which PyTorch would refuse too."""
    site = writing.visit.site
    variable = written_variable(site, case.frame(site))
    others = _other_parts(case, writing, variable) if variable else set()
    for node, target in later_writes(statement_of(site), case.frame(site)):
        if expressions.root_name(target) in others:
            yield node, target
