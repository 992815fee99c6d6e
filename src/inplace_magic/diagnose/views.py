"""Follows the views between a tensor and the memory it shares, and finds them in the code."""

from __future__ import annotations

import ast
from collections.abc import Container, Sequence

from inplace_magic.diagnose.places import mark
from inplace_magic.model.timeline import Layout, Site, View
from inplace_magic.report import Mark
from inplace_magic.source import expressions
from inplace_magic.source.document import Located


def view_chain(views: Sequence[View], identity: int, layout: Layout, time: float) -> list[View]:
    """Return the views that led to one tensor, the last made first."""
    chain = []
    for view in reversed(views):
        # Autograd hands out another tensor than the one that `detach` itself returned.
        is_detached = view.operation == "detach" and identity != view.source.identity
        if view.time <= time and any(
            made.layout == layout and (made.identity == identity or is_detached)
            for made in view.results
        ):
            chain.append(view)
            identity, layout, time = view.source.identity, view.source.layout, view.time
    return chain


def viewed_node(node: Located | None, modules: Container[str]) -> ast.expr | None:
    """Return `rows` for `rows[1].T`, `torch.transpose(rows, 0, 1)` and `for row in rows`."""
    if isinstance(node, ast.For):
        return node.iter
    inner = expressions.receiver(node)
    if isinstance(node, ast.Call) and (inner is None or expressions.is_in(inner, modules)):
        return node.args[0] if inner and node.args else None
    if isinstance(inner, ast.Subscript | ast.Call):
        return viewed_node(inner, modules) or inner
    return inner


def view_name(site: Site) -> ast.expr | None:
    """Return the target that the view made at `site` is bound to."""
    statement = site.statement
    if isinstance(statement, ast.For):
        return statement.target
    if isinstance(statement, ast.Assign) and isinstance(site.node, ast.Tuple):
        return site.node  # unpacking a tensor
    return expressions.assigned_name(statement, site.node)


def view_marks(chain: Sequence[View]) -> list[Mark]:
    """Mark the views that the user gave a name."""
    by_user = (view for view in chain if not (view.library and view.library.module))
    return list(filter(None, (_view_mark(view.visit.site) for view in by_user)))


def _view_mark(site: Site) -> Mark | None:
    target, viewed = view_name(site), viewed_node(site.node, site.torch_names)
    if target is None or viewed is None:
        return None
    name, base = site.document.brief(target), site.document.brief(viewed)
    if name == base:
        return None
    verb = "are views" if isinstance(target, ast.Tuple) else "is a view"
    label = f"`{name}` {verb} of `{base}`: they share their memory"
    if _hides_writes(site.node):
        label += f", but PyTorch does not notice writes to `{name}`"
    return mark(
        site, "view", label, site.node.iter if isinstance(site.node, ast.For) else site.node
    )


def _hides_writes(node: Located | None) -> bool:
    """Tell whether the view lacks its base's version counter, as `.numpy()` and `.data` do."""
    is_data = isinstance(node, ast.expr) and expressions.mentions_attribute(node, "data")
    return is_data or expressions.called_name(node) == "numpy"
