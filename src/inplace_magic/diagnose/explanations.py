"""Notes on lines that look as if they shared, saved or wrote a tensor, and did not."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import Tensor

from inplace_magic.diagnose.places import in_short
from inplace_magic.events import Detail, Site, Trace, Visit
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
    """Each `y = x` of a tensor, with a later site of its block, which shows that it ran."""
    blocks: dict[ast.stmt, list[Site]] = {}
    for site in trace.sites:
        if site.statement and not site.function.endswith(">"):
            blocks.setdefault(site.document.block_of(site.statement)[0], []).append(site)
    for first, sites in blocks.items():
        document = sites[0].document
        seen = [
            (site, ast.unparse(node))
            for site in sites
            for visit in site.visits[:1]
            for node in (visit.detail.values if visit.detail else ())
        ]
        block = document.block_of(first)
        for index, statement in enumerate(block):
            match statement:
                case ast.Assign([ast.Name() | ast.Attribute() as target], value) if _is_path(value):
                    name, later = ast.unparse(target), block[index + 1 :]
                    uses = (site for site, used in seen if used == name and site.statement in later)
                    use = next(uses, None)
                    if use and not _is_assigned(name, later[: later.index(use.statement)]):  # type: ignore[arg-type]
                        other = document.brief(value)
                        words = f"only binds a name: `{name}` is `{other}`, and nothing is copied"
                        yield use, document.typed_line(statement.lineno), Note("rebinding", words)


def _is_path(node: ast.expr) -> bool:
    """`x` or `self.x`, but not a property of tensors such as `x.T` or `x.grad`."""
    if isinstance(node, ast.Attribute):
        return not hasattr(Tensor, node.attr) and _is_path(node.value)
    return isinstance(node, ast.Name)


def _is_assigned(name: str, statements: list[ast.stmt]) -> bool:
    stored = (
        n for n in expressions.walk(*statements) if isinstance(getattr(n, "ctx", 0), ast.Store)
    )
    return name in map(ast.unparse, stored)
