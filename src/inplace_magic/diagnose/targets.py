"""Finds out how the target of a bad write came to be: which views and expansions led to it."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable

from inplace_magic.diagnose.views import view_chain
from inplace_magic.model.events import BadWrite
from inplace_magic.model.timeline import View
from inplace_magic.source.document import Document
from inplace_magic.source.expressions import called_name

EXPANDING_SEVERAL = ("meshgrid", "broadcast_tensors")
EXPANDING = ("expand", "expand_as", "broadcast_to", *EXPANDING_SEVERAL)


def target_chain(bad_write: BadWrite) -> list[View]:
    """Return the views that led to the target, the last made first."""
    target = bad_write.target
    if target is None:
        return []
    return view_chain(bad_write.views, target.identity, target.layout, math.inf)


def restricting_view(bad_write: BadWrite) -> View | None:
    """Return the view in the target's ancestry that autograd cannot rebase."""
    for view in target_chain(bad_write):
        if view.by_function or is_splitting(view) or not view.grad_enabled:
            return view
    return None


def is_splitting(view: View) -> bool:
    return view.operation.startswith(("split", "unbind", "chunk"))


def overlaps_source(bad_write: BadWrite) -> bool:
    return "some elements of the input tensor" in bad_write.message


def expansion(
    bad_write: BadWrite, documents: Iterable[Document]
) -> tuple[Document, ast.expr] | None:
    """Return the expression that made the target's elements share memory."""
    if bad_write.target is None:
        return None
    for view in target_chain(bad_write):
        site = view.visit.site
        if view.operation == "expand" and isinstance(site.node, ast.expr):
            return site.document, site.node

    # The expansion was not observed, so accept only the one assignment that could have made it.
    names = {
        name.path.rpartition(".")[2]
        for name, tensor in bad_write.scope.aliases(bad_write.target.memory)
        if 0 in tensor.layout.stride
    }
    for document in documents:
        if calls := _expansions_assigned_to(names, document):
            return (document, calls[0]) if len(calls) == 1 else None
    return None


def _expansions_assigned_to(names: set[str], document: Document) -> list[ast.Call]:
    assignments = (node for node in ast.walk(document.tree) if _assigned(node) & names)
    return [
        part
        for assignment in assignments
        for part in ast.walk(assignment)
        if isinstance(part, ast.Call) and called_name(part) in EXPANDING
    ]


def _assigned(node: ast.AST) -> set[str]:
    """Return `mask` for `mask = ...`, `self.mask = ...` and `register_buffer("mask", ...)`."""
    match node:
        case ast.Assign(targets=targets):
            parts = (part for target in targets for part in getattr(target, "elts", [target]))
            return {getattr(part, "attr", None) or getattr(part, "id", "") for part in parts}
        case ast.Call(args=[ast.Constant(value=str(name)), *_]):
            if called_name(node) in ("register_buffer", "register_parameter"):
                return {name}
    return set()
