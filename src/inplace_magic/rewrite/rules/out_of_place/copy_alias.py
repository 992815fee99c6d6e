"""`.detach()`, `.data` and `.numpy()` look like copies, so a write to one may be an accident."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.liveness import is_read
from inplace_magic.analysis.program import body_of
from inplace_magic.diagnose.views import view_chain
from inplace_magic.model.objects import TensorObject
from inplace_magic.model.timeline import Site, Write
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import WRITE_NOT_SEEN
from inplace_magic.rewrite.rules.copy.costs import size_in_bytes
from inplace_magic.source import expressions
from inplace_magic.source.names import names_bound
from inplace_magic.words import listed_code


@rule("write to a copy instead of a detached tensor or NumPy array", doubts_writes=True)
def copy_alias(case: Case) -> Iterator[Candidate]:
    """Copy a detached tensor or a NumPy array where it is made, so that a write stays in it.

    Before:
        y = w.exp()
        shown = y.detach()
        shown -= 1
        y.sum().backward()

    After:
        y = w.exp()
        shown = y.detach().clone()
        shown -= 1
        y.sum().backward()
    """
    if not case.overwrite.writes:
        raise Declined(WRITE_NOT_SEEN)
    found: list[Edit] = []
    originals: dict[str, None] = {}
    sizes: dict[ast.AST | None, int] = {}
    is_suspect = False
    for write in case.overwrite.writes:
        alias = _alias_site(case, write)
        original, copying = _copy_at(case, alias, is_array=write.route == "numpy")
        found += copying
        originals[original] = None
        made = next((visit.detail.result for visit in alias.visits if visit.detail), None)
        sizes[alias.node] = size_in_bytes((made or write).layout)
        if not _is_handle(case, alias, write):
            is_suspect |= _may_be_read(case, original, alias, write)
    names = listed_code(originals)
    yield Candidate(
        found,
        f"write to a copy, which shares no data with {names}",
        Standing.CHOICE,
        f"The write no longer reaches {names}.",
        f"if {names} was not meant to change",
        copied_bytes=sum(sizes.values()),
        doubts_write_to=names if is_suspect else None,
    )


def _alias_site(case: Case, write: Write) -> Site:
    """Return the place that made the alias through which `write` went."""
    site = write.visit.site
    if write.route == "numpy":
        visits = [case.failure.exported.get(write.memory)]
    else:
        views = case.failure.views.get(write.memory, [])
        chain = view_chain(views, write.identity, write.layout, write.time)
        visits = [view.visit for view in chain if view.operation == "detach"]
    if not any(visits):
        raise Declined(
            "no `.detach()`, `.data` or `.numpy()` was seen to make what this line writes to",
            at=site,
        )
    for visit in filter(None, visits):
        if visit.site.statement is not site.statement:
            return visit.site
    raise Declined(
        "this line itself makes the detached tensor or array, "
        "so the write seems meant for the original",
        at=site,
    )


def _copy_at(case: Case, alias: Site, *, is_array: bool) -> tuple[str, list[Edit]]:
    """Return the variable that the alias is made from, and the edits that copy the alias."""
    node = alias.node
    calls_numpy = expressions.called_name(node) == "numpy"
    if not isinstance(node, ast.Call | ast.Attribute) or calls_numpy != is_array:
        raise Declined("it is not clear where on this line the copy would go", at=alias)
    *_, original = expressions.chain(node)
    if not isinstance(original, ast.Name):
        source = alias.document.brief(original)
        raise Declined(f"the written tensor comes from `{source}`, not from a variable", at=alias)
    possible = case.frame(alias).resolve(node)
    if any(isinstance(value, TensorObject) and value.info.is_parameter for value in possible):
        raise Declined("this line may take an `nn.Parameter` in order to update it", at=alias)
    return original.id, edits.append(alias.document, node, ".copy()" if is_array else ".clone()")


def _may_be_read(case: Case, original: str, alias: Site, write: Write) -> bool:
    """Tell whether the code goes on to use the memory under another name than the alias."""
    scopes = filter(None, (case.scope, write.scope))
    holders = [name for scope in scopes for name, _ in scope.aliases(write.memory)]
    for site in (level.site for level in write.visit.chain()):
        body = body_of(site)
        names = {name.root for name in holders if name.visible_from(site)}
        if body is body_of(alias):
            names = (names | {original}) - names_bound(statement_of(alias))
        if any(is_read(name, body, statement_of(site)) for name in names):
            return True
    return False


def _is_handle(case: Case, alias: Site, write: Write) -> bool:
    """Tell whether the alias serves to update a leaf or an object's state, or as a buffer."""
    parts = expressions.chain(alias.node if isinstance(alias.node, ast.expr) else None)
    is_state = any(isinstance(part, ast.Attribute) and part.attr != "data" for part in parts)
    is_leaf = write.memory in case.program.leaves
    return is_state or is_leaf or _is_refilled(case, alias, write.visit.site)


def _is_refilled(case: Case, alias: Site, writer: Site) -> bool:
    """Tell whether a loop both writes and saves, while the alias is made once outside it."""
    savers = (level.site for save in case.overwrite.saves for level in save.visit.chain())
    saving_loops = {loop for saver in savers for loop in saver.loops}
    refilling = saving_loops.intersection(writer.loops).difference(alias.loops)
    return body_of(writer) is body_of(alias) and bool(refilling)
