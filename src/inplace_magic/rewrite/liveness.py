"""Would anyone miss a write if it went to a new tensor instead?"""

from __future__ import annotations

import ast
from typing import Literal

from inplace_magic.diagnose.regions import may_overlap
from inplace_magic.events import Layout, Name, Scope, Site, Visit, Write
from inplace_magic.source import expressions

# "later cells": only a global that this source does not read again. "yes" includes "unknown".
Need = Literal["no", "later cells", "yes"]


def need_for_write(
    visit: Visit, scope: Scope | None, memory: int, layout: Layout, rebound: ast.expr | None
) -> Need:
    """`rebound` is the expression that will be given the new tensor."""
    if scope is None or not scope.complete:
        return "yes"
    aliases = scope.aliases(memory)
    text = ast.unparse(rebound) if rebound else None
    own = [(n, t) for n, t in aliases if n.code == text and n.visible_from(visit.site)]
    need: Need = "no"
    for name, tensor in aliases:
        if not may_overlap(tensor.layout, layout):
            continue
        if any(_is_same_holder(name, mine) for mine, _ in own):
            continue
        site = next((v.site for v in visit.chain() if name.visible_from(v.site)), None)
        if site is None or name.path != name.root or _may_be_read(name, visit):
            return "yes"
        if name.is_global and not any(_rebinds(v.site, name) for v in visit.chain()):
            need = "later cells"
    return need


def is_needed(write: Write, rebound: ast.expr | None = None) -> bool:
    return need_for_write(write.visit, write.scope, write.memory, write.layout, rebound) != "no"


def can_rebind(site: Site, target: ast.expr, scope: Scope | None) -> bool:
    """Assigning to a global or an enclosing variable inside a function would make a new local."""
    if not isinstance(target, ast.Name) or site.statement is None:
        return False
    function = site.document.scope_of(site.statement)
    if isinstance(function, ast.Module):
        return not site.function
    arguments = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    return scope is not None and target.id in arguments | expressions.names_bound(function)


def is_read_after(site: Site, name: str) -> bool:
    statement = site.statement
    if statement is None:
        return True
    end = (statement.end_lineno or 0, statement.end_col_offset or 0)
    running = site.node or statement
    inside = set(ast.walk(running))
    repeated = set(ast.walk(site.loops[0])) if site.loops else set()
    own = set(ast.walk(statement))
    function = site.document.scope_of(statement)
    is_rebound = not isinstance(statement, ast.AugAssign) and name in expressions.names_bound(
        statement
    )
    for node in ast.walk(function):
        if not isinstance(node, ast.Name) or node.id != name or node in inside:
            continue
        is_read = isinstance(node.ctx, ast.Load) or isinstance(
            site.document.parent(node), ast.AugAssign
        )
        is_closure = site.document.scope_of(node) is not function
        is_later = (node.lineno, node.col_offset) >= end or node in repeated
        if is_read and (node in own or (not is_rebound and (is_later or is_closure))):
            return True
    # In a loop, the next pass reads it in this very expression.
    return (
        not is_rebound and bool(site.loops) and name not in expressions.names_bound(site.loops[-1])
    )


def _may_be_read(name: Name, visit: Visit) -> bool:
    sites = [v.site for v in visit.chain() if name.visible_from(v.site)]
    return any(
        is_read_after(site, name.root) for site in sites if not (name.is_global and site.function)
    )


def _rebinds(site: Site, name: Name) -> bool:
    statement = site.statement
    if site.function or not isinstance(statement, ast.Assign):
        return False
    return name.root in expressions.names_bound(statement)


def _is_same_holder(name: Name, mine: Name) -> bool:
    """`self.total` in a method and `meter.total` outside it are one attribute."""
    if name is mine:
        return True
    return "." in mine.path and name.path.endswith("." + mine.path.partition(".")[2])
