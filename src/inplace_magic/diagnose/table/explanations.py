"""Notes on lines that look as if they shared, saved or wrote a tensor, and did not."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import takewhile

from torch import Tensor

from inplace_magic.diagnose.grouping import grouped
from inplace_magic.diagnose.places import in_short, is_anonymous
from inplace_magic.model.events import Trace
from inplace_magic.model.timeline import Detail, Site, Visit
from inplace_magic.report import Note
from inplace_magic.source import expressions
from inplace_magic.source.names import is_load, names_deleted, names_rebound, paths_stored

_COPYING_IF_NEEDED = ("reshape", "flatten", "contiguous")


def explanations(visits: list[Visit]) -> list[Note]:
    details = [(visit.site, visit.detail) for visit in visits if visit.detail]
    notes = [note for site, detail in details for note in _on_new_tensor(site, detail)]
    saves = any(detail.saves or detail.hides_saves for _, detail in details)
    if not saves and any(detail.records for _, detail in details):
        notes.append(Note("saves-nothing", "saves nothing"))
    return list(dict.fromkeys(notes))


def _on_new_tensor(site: Site, detail: Detail) -> Iterator[Note]:
    node = site.node
    if node is None or detail.result is None or detail.result.memory not in detail.born:
        return
    code = in_short(site.document, node)
    if isinstance(node, ast.Subscript) and is_load(node):
        yield Note("copy", f"`{code}` is a copy, not a view")
    elif expressions.called_name(node) in _COPYING_IF_NEEDED:
        yield Note("copy", f"`{code}` had to make a copy here, and not a view")
    elif target := _updated_name(site, detail):
        words = (
            f"`{site.document.brief(target)}` now names a new tensor; the old one is not changed"
        )
        yield Note("rebinding", words)


def _updated_name(site: Site, detail: Detail) -> ast.expr | None:
    """Return `x` for `x = x + 1` or `x = x.clamp(0)`, which look like their in-place twins."""
    target, old = expressions.assigned_name(site.statement, site.node), _twins_target(site.node)
    if target and old and old in detail.values and ast.unparse(old) == ast.unparse(target):
        return target
    return None


def _twins_target(node: ast.AST | None) -> ast.expr | None:
    """Return the operand that the in-place form of this operation would write to."""
    if isinstance(node, ast.BinOp):
        return node.left
    has_twin = hasattr(Tensor, f"{expressions.called_name(node)}_")
    return expressions.receiver(node) if has_twin else None


def plain_rebindings(trace: Trace) -> Iterator[tuple[Site, int, Note]]:
    """Yield a note for each line that only moves a name, with a site that ran as often.

    Those are `y = x` of a tensor, and `h = 3` or `del h` between a save of `h` and a backward.
    """
    by_first_statement: dict[ast.stmt, list[Site]] = {}
    for site in trace.sites:
        if site.statement and not is_anonymous(site):
            first = site.document.block_of(site.statement)[0]
            by_first_statement.setdefault(first, []).append(site)
    for first, sites in by_first_statement.items():
        block = sites[0].document.block_of(first)
        yield from _rebindings_in(block, sites, trace)
        yield from _saved_names_dropped(block, sites, trace)


def _last_backward_among(sites: list[Site], trace: Trace) -> Site | None:
    backwards = {level.site for each in trace.backwards for level in each.visit.chain()}
    return next((site for site in reversed(sites) if site in backwards), None)


def _saved_names_dropped(
    block: list[ast.stmt], sites: list[Site], trace: Trace
) -> Iterator[tuple[Site, int, Note]]:
    """Yield a note where a name lets go of a saved tensor, without computing from any tensor."""
    last = _last_backward_among(sites, trace)
    if last is None:
        return
    details = (visit for site in sites for visit in site.visits[:1] if visit.detail)
    visits = grouped(details, key=lambda visit: visit.site.statement)
    saved = {save.memory for detail in trace.details() for save in detail.saves}
    memories: dict[str, int] = {}  # where each name's tensor lies
    for statement in takewhile(lambda each: each is not last.statement, block):
        own = visits.get(statement, [])
        is_plain = isinstance(statement, ast.Assign | ast.Delete) and not any(map(_reads, own))
        for name in sorted(names_rebound(statement) | names_deleted(statement)):
            if memories.pop(name, None) in saved and is_plain:
                words = f"only the name `{name}` changes: the saved tensor stays as it was"
                yield last, last.document.typed_line(statement.lineno), Note("rebinding", words)
        for visit in own:
            memories |= _named_memories(visit, statement)


def _reads(visit: Visit) -> bool:
    return bool(visit.detail and visit.detail.read)


def _named_memories(visit: Visit, statement: ast.stmt) -> dict[str, int]:
    """Return the memory of each variable that the visit read or assigned, as it is afterwards."""
    assert visit.detail is not None
    rebound, result = names_rebound(statement), visit.detail.result
    found = {
        node.id: tensor.memory
        for node, tensor in visit.detail.values.items()
        if isinstance(node, ast.Name) and node.id not in rebound
    }
    target = expressions.assigned_name(statement, visit.site.node)
    if result and isinstance(target, ast.Name):
        found[target.id] = result.memory
    return found


def _rebindings_in(
    block: list[ast.stmt], sites: list[Site], trace: Trace
) -> Iterator[tuple[Site, int, Note]]:
    document = sites[0].document
    for index, statement in enumerate(block):
        match statement:
            case ast.Assign([ast.Name() | ast.Attribute() as target], value) if _is_path(value):
                new, old = ast.unparse(target), ast.unparse(value)
                witness = _first_use({new, old}, block[index + 1 :], sites)
                if not witness and block is document.tree.body and _still_same(new, old, trace):
                    witness = min(sites, key=lambda site: site.count)
                if witness:
                    words = f"`{new}` is only another name for `{old}`: nothing is copied"
                    yield witness, document.typed_line(statement.lineno), Note("rebinding", words)


def _first_use(paths: set[str], later: list[ast.stmt], sites: list[Site]) -> Site | None:
    """Return the site that uses one of `paths` as a tensor, before any of them is bound anew."""
    for statement in later:
        for site in sites:
            if site.statement is statement and paths & _tensor_operands(site):
                return site
        if paths & paths_stored(statement):
            break
    return None


def _tensor_operands(site: Site) -> set[str]:
    detail = site.visits[0].detail if site.visits else None
    return set(map(ast.unparse, detail.values)) if detail else set()


def _still_same(new: str, old: str, trace: Trace) -> bool:
    """Return whether both names still lead to one tensor at the end of a whole run."""
    identities = {name.code: tensor.identity for name, tensor in trace.scope.tensors}
    return not trace.is_cut_short and new in identities and identities[new] == identities.get(old)


def _is_path(node: ast.expr) -> bool:
    """Accept `x` or `self.x`, but not a property of tensors such as `x.T` or `x.grad`."""
    if isinstance(node, ast.Attribute):
        return not hasattr(Tensor, node.attr) and _is_path(node.value)
    return isinstance(node, ast.Name)
