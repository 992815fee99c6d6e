"""`shown = image.detach().numpy(); shown -= 1`, where a copy may have been meant."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.liveness import is_read
from inplace_magic.analysis.program import body_of
from inplace_magic.diagnose.places import listed_code
from inplace_magic.diagnose.views import view_chain
from inplace_magic.model.events import Site, Write
from inplace_magic.model.objects import TensorObject
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.source import expressions


@rule("write to a copy instead of a detached tensor or NumPy array", doubts_writes=True)
def copy_alias(case: Case) -> Iterator[Candidate]:
    found: list[Edit] = []
    originals: dict[str, None] = {}
    is_suspect = False
    for write in case.overwrite.writes:
        site = _alias_site(case, write)
        if not isinstance(site.node, ast.Call | ast.Attribute):
            raise Declined
        is_array = expressions.called_name(site.node) == "numpy"
        original = list(expressions.chain(site.node))[-1]
        if (write.route == "numpy") != is_array or not isinstance(original, ast.Name):
            raise Declined
        held = case.frame(site).resolve(site.node)
        if any(isinstance(v, TensorObject) and v.info.is_parameter for v in held):
            raise Declined  # a write that is meant for the weight itself
        found += edits.append(site.document, site.node, ".copy()" if is_array else ".clone()")
        originals[original.id] = None
        if not _is_handle(case, site, write):
            is_suspect |= _may_be_read(case, original.id, site, write)
    if found:
        yield Candidate(
            found,
            "write to a copy, not to an alias",
            Standing.CHOICE,
            f"The write no longer reaches {listed_code(originals)}.",
            f"if {listed_code(originals)} was not meant to change",
            doubts_write_to=listed_code(originals) if is_suspect else None,
        )


def _alias_site(case: Case, write: Write) -> Site:
    """An alias in the writing statement, as in `x.data += 1`, is meant to reach its original."""
    if write.route == "numpy":
        visits = [case.failure.exported.get(write.memory)]
    else:
        views = case.failure.views.get(write.memory, [])
        chain = view_chain(views, write.identity, write.layout, write.time)
        visits = [view.visit for view in chain if view.operation == "detach"]
    for visit in filter(None, visits):
        if visit.site.statement is not write.visit.site.statement:
            return visit.site
    raise Declined


def _may_be_read(case: Case, original: str, alias: Site, write: Write) -> bool:
    """Whether the code goes on to compute with the memory, under another name than the alias."""
    scopes = filter(None, (case.scope, write.scope))
    holders = [name for scope in scopes for name, _ in scope.aliases(write.memory)]
    for site in (level.site for level in write.visit.chain()):
        body = body_of(site)
        names = {name.root for name in holders if name.visible_from(site)}
        if body is body_of(alias):
            names = (names | {original}) - expressions.names_bound(statement_of(alias))
        if any(is_read(name, body, statement_of(site)) for name in names):
            return True
    return False


def _is_handle(case: Case, alias: Site, write: Write) -> bool:
    """One for updating a leaf or an object's state, or one that a loop fills again and again."""
    parts = expressions.chain(alias.node if isinstance(alias.node, ast.expr) else None)
    is_state = any(isinstance(part, ast.Attribute) and part.attr != "data" for part in parts)
    site = write.visit.site
    is_refilled = body_of(site) is body_of(alias) and any(
        loop in level.site.loops and loop not in alias.loops
        for save in case.overwrite.saves
        for level in save.visit.chain()
        for loop in site.loops
    )
    return is_state or is_refilled or write.memory in case.program.leaves
