"""Notes on lines that look as if they shared, saved or wrote a tensor, and did not."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import Tensor

from inplace_magic.diagnose.places import in_short
from inplace_magic.model.events import Detail, Site, Trace, Visit
from inplace_magic.report import Note
from inplace_magic.source import expressions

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
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        yield Note("copy", f"`{code}` is a copy, not a view")
    elif expressions.called_name(node) in _COPYING_IF_NEEDED:
        yield Note("copy", f"`{code}` had to copy")
    elif target := _updated_name(site, detail):
        words = f"rebinds `{site.document.brief(target)}`; the old tensor is not written"
        yield Note("rebinding", words)


def _updated_name(site: Site, detail: Detail) -> ast.expr | None:
    """`x` in `x = x + 1` or `x = x.clamp(0)`: these look like their in-place twins."""
    node = site.node
    target = expressions.assigned_name(site.statement, node)
    has_twin = hasattr(Tensor, f"{expressions.called_name(node)}_")
    old = node.left if isinstance(node, ast.BinOp) else has_twin and expressions.receiver(node)
    is_same = target and old and old in detail.values and ast.unparse(old) == ast.unparse(target)
    return target if is_same else None


def plain_rebindings(trace: Trace) -> Iterator[tuple[Site, int, Note]]:
    """Each `y = x` of a tensor, with a site of its block that ran as often."""
    blocks: dict[ast.stmt, list[Site]] = {}
    for site in trace.sites:
        if site.statement and not site.function.endswith(">"):
            blocks.setdefault(site.document.block_of(site.statement)[0], []).append(site)
    for first, sites in blocks.items():
        document = sites[0].document
        block = document.block_of(first)
        for index, statement in enumerate(block):
            match statement:
                case ast.Assign([ast.Name() | ast.Attribute() as target], value) if _is_path(value):
                    new, old = ast.unparse(target), ast.unparse(value)
                    witness = _first_use((new, old), block[index + 1 :], sites)
                    if not witness and block is document.tree.body and _still_same(new, old, trace):
                        witness = min(sites, key=lambda site: site.count)
                    if witness:
                        words = f"only binds a name: `{new}` is `{old}`, and nothing is copied"
                        yield (
                            witness,
                            document.typed_line(statement.lineno),
                            Note("rebinding", words),
                        )


def _first_use(names: tuple[str, ...], later: list[ast.stmt], sites: list[Site]) -> Site | None:
    """Where one of `names` is used as a tensor, before either is bound anew."""
    for statement in later:
        for site in (site for site in sites if site.statement is statement):
            values = (n for visit in site.visits[:1] if visit.detail for n in visit.detail.values)
            if any(ast.unparse(node) in names for node in values):
                return site
        stored = (n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", None), ast.Store))
        if any(ast.unparse(node) in names for node in stored):
            break
    return None


def _still_same(new: str, old: str, trace: Trace) -> bool:
    identities = {name.code: tensor.identity for name, tensor in trace.scope.tensors}
    return not trace.is_cut_short and new in identities and identities[new] == identities.get(old)


def _is_path(node: ast.expr) -> bool:
    """`x` or `self.x`, but not a property of tensors such as `x.T` or `x.grad`."""
    if isinstance(node, ast.Attribute):
        return not hasattr(Tensor, node.attr) and _is_path(node.value)
    return isinstance(node, ast.Name)
