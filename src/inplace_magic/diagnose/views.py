"""The chain of views between a tensor and the memory it shares."""

from __future__ import annotations

import ast
from collections.abc import Container, Sequence

from inplace_magic.diagnose.places import mark
from inplace_magic.model.events import Layout, Site, View
from inplace_magic.report import Mark
from inplace_magic.source import expressions
from inplace_magic.source.document import Located


def view_chain(views: Sequence[View], identity: int, layout: Layout, time: float) -> list[View]:
    """The views that led to one tensor, the last made first."""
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
    """`rows` in `rows[1].T`, `torch.transpose(rows, 0, 1)` and `for row in rows`."""
    if isinstance(node, ast.For):
        return node.iter
    inner = expressions.receiver(node)
    if isinstance(node, ast.Call) and (inner is None or expressions.is_in(inner, modules)):
        return node.args[0] if inner and node.args else None
    is_chained = isinstance(inner, ast.Subscript | ast.Call)
    return viewed_node(inner, modules) or inner if is_chained else inner


def view_name(site: Site) -> ast.expr | None:
    statement = site.statement
    if isinstance(statement, ast.For):
        return statement.target
    if isinstance(statement, ast.Assign) and isinstance(site.node, ast.Tuple):
        return site.node  # unpacking a tensor
    return expressions.assigned_name(statement, site.node)


def view_marks(chain: Sequence[View]) -> list[Mark]:
    """Marks for the views that the user gave a name."""
    marks = []
    for view in chain:
        site = view.visit.site
        name, source = view_name(site), viewed_node(site.node, site.torch_names)
        if name is None or source is None or (view.library and view.library.module):
            continue
        ours, theirs = site.document.brief(name), site.document.brief(source)
        if ours == theirs:
            continue
        verb = "are views" if isinstance(name, ast.Tuple) else "is a view"
        counter = "same version counter"
        if isinstance(site.node, ast.expr) and expressions.mentions_attribute(site.node, "data"):
            counter = "but its own version counter"
        if expressions.called_name(site.node) == "numpy":
            counter = "and no version counter"
        node = site.node.iter if isinstance(site.node, ast.For) else site.node
        marks.append(
            mark(site, "view", f"`{ours}` {verb} of `{theirs}`: same memory, {counter}", node)
        )
    return marks
