"""`h = h.clone()` ahead of the write, in a frame where only `h` leads to that memory."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence

from inplace_magic.analysis.kinds import is_always_tensor, without_grad
from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.diagnose.places import listed_code
from inplace_magic.model.events import BadWrite, Save, Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import around, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, Writing
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.out_of_place.rebinding import (
    require_no_recomputation,
    was_held_only_by,
)
from inplace_magic.source.expressions import start


@rule("copy the tensor before the write")
def copy_before_writing(case: Case) -> Iterator[Candidate]:
    is_fault = isinstance(case.fault, Overwrite)
    require_no_recomputation(case)
    if is_fault and not all(pair.writes for pair in case.overwrite.pairs):
        raise Declined
    earliest: dict[object, tuple[Site, ast.stmt, str]] = {}
    for writing in case.writings:
        saves = case.overwrite.saves if is_fault else []
        site, statement, name = _place(case, writing, saves)
        block = site.document.block_of(statement)
        # One copy serves the later writes of its block, unless something is saved in between.
        before = block[: block.index(statement)]
        saved = frozenset(filter(None, (statement_in(before, save.visit) for save in saves)))
        key = (id(block), name, saved)
        if key not in earliest or start(statement) < start(earliest[key][1]):
            earliest[key] = site, statement, name
    if earliest:
        found = (
            edits.insert_before(s.document, at, f"{n} = {n}.clone()")
            for s, at, n in earliest.values()
        )
        names = dict.fromkeys(name for *_, name in earliest.values())
        yield Candidate(found, f"write to a copy of {listed_code(names)}", Standing.SAME_VALUES)


def _place(case: Case, writing: Writing, saves: Sequence[Save]) -> tuple[Site, ast.stmt, str]:
    aliases = writing.scope.aliases(writing.memory) if writing.scope else []
    if isinstance(case.fault, BadWrite) and (target := case.fault.target):
        # A copy of its base would give a view with the same restriction.
        aliases = [(name, tensor) for name, tensor in aliases if tensor.identity == target.identity]
    for level in writing.visit.chain():
        site = level.site
        frame = case.frame(site)
        aliasing = case.aliasing(frame)
        options = itertools.takewhile(
            lambda statement: not any(statement_in([statement], save.visit) for save in saves),
            around(site),
        )
        names = [
            n.path
            for n, t in aliases
            if n.path == n.root and n.visible_from(site) and not t.is_plain_leaf
        ]
        for statement, name in itertools.product(reversed(list(options)), names):
            uses = (n for n in ast.walk(statement) if isinstance(n, ast.Name) and n.id == name)
            use = next(uses, None)
            if use is None or without_grad(statement, frame) or isinstance(frame.body, ast.Lambda):
                continue
            is_rebound = hasattr(statement, "body") and _rebinds(statement, name)
            if is_rebound or not (
                aliasing.is_sole_holder(name, statement, inclusive=True)
                and is_always_tensor(use, frame)
            ):
                continue
            if was_held_only_by(writing, site, aliasing.holders(name, statement) or ()):
                return site, statement, name
    raise Declined


def _rebinds(statement: ast.stmt, name: str) -> bool:
    updated = (node.target for node in ast.walk(statement) if isinstance(node, ast.AugAssign))
    parts = set(ast.walk(statement)) - set(updated)
    return any(
        isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store) for n in parts
    )
