"""Finds where a tensor was expanded when that happened before the check began."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from inplace_magic.diagnose.views import view_chain
from inplace_magic.model.events import BadWrite
from inplace_magic.source.document import Document
from inplace_magic.source.expressions import called_name

EXPANDING_SEVERAL = ("meshgrid", "broadcast_tensors")
EXPANDING = ("expand", "expand_as", "broadcast_to", *EXPANDING_SEVERAL)


def expansion(
    bad_write: BadWrite, documents: Iterable[Document]
) -> tuple[Document, ast.expr] | None:
    """The expression that made the target's elements share memory."""
    target = bad_write.target
    if target is None:
        return None
    for view in view_chain(bad_write.views, target.identity, target.layout, float("inf")):
        site = view.visit.site
        if view.operation == "expand" and isinstance(site.node, ast.expr):
            return site.document, site.node

    # Not observed, so accept only the one assignment to this name that expands anything.
    endings = {
        name.path.rpartition(".")[2]
        for name, tensor in bad_write.scope.aliases(target.memory)
        if 0 in tensor.layout.stride
    }
    for document in documents:
        calls = [
            call
            for node in ast.walk(document.tree)
            if _assigned(node) & endings
            for call in ast.walk(node)
            if isinstance(call, ast.Call) and called_name(call) in EXPANDING
        ]
        if calls:
            return (document, calls[0]) if len(calls) == 1 else None
    return None


def _assigned(node: ast.AST) -> set[str]:
    match node:
        case ast.Assign(targets=targets):
            parts = (part for target in targets for part in getattr(target, "elts", [target]))
            return {getattr(part, "attr", None) or getattr(part, "id", "") for part in parts}
        case ast.Call(args=[ast.Constant(value=str(name)), *_]):
            if called_name(node) in ("register_buffer", "register_parameter"):
                return {name}
    return set()
