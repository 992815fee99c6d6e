"""A variable can be given a copy with no change of values, if it alone leads to the memory."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from inplace_magic.analysis.tensor_properties import is_always_tensor
from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.model.events import BadWrite
from inplace_magic.model.timeline import Save, Site, TensorInfo
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import around, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, Writing, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.privacy import Privacy
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import require_every_write_seen
from inplace_magic.rewrite.rules.copy.costs import runs_of, size_in_bytes
from inplace_magic.rewrite.rules.out_of_place.rebinding import (
    NO_VARIABLE,
    aliases_at,
    require_grad_mode,
    require_no_recomputation,
    seen_writings,
)
from inplace_magic.source.expressions import start
from inplace_magic.source.names import names_rebound
from inplace_magic.words import listed_code


class _Spot(NamedTuple):
    """A spot is a statement before which a variable could be given a copy of its tensor."""

    site: Site  # the write, or the call that leads to it, which lies in `statement`
    statement: ast.stmt
    variable: ast.Name
    tensor: TensorInfo


@rule("copy the tensor before the write")
def copy_before_writing(case: Case) -> Iterator[Candidate]:
    """Clone the tensor before the write, or before the loop or call that makes it.

    Before:
        y = w.exp()
        for i in range(3):
            y[i] = 0
        y.sum().backward()

    After:
        y = w.exp()
        y = y.clone()
        for i in range(3):
            y[i] = 0
        y.sum().backward()
    """
    require_no_recomputation(case)
    saves: list[Save] = []
    if isinstance(case.fault, Overwrite):
        require_every_write_seen(case)
        saves = case.overwrite.saves
    spots = [_safe_spot(case, writing, saves) for writing in seen_writings(case)]
    spots = _earliest(spots, saves)
    names = [spot.variable.id for spot in spots]
    yield Candidate(
        [
            edits.insert_before(spot.site.document, spot.statement, f"{name} = {name}.clone()")
            for spot, name in zip(spots, names, strict=True)
        ],
        f"write to a copy of {listed_code(dict.fromkeys(names))}",
        Standing.SAME_VALUES,
        copied_bytes=sum(size_in_bytes(spot.tensor.layout) for spot in spots),
        copies_made=sum(_runs(case, spot) for spot in spots),
    )


def _runs(case: Case, spot: _Spot) -> int:
    levels = (level for writing in case.writings for level in writing.visit.chain())
    return runs_of(case, spot.statement, next(each for each in levels if each.site is spot.site))


def _earliest(spots: list[_Spot], saves: Sequence[Save]) -> list[_Spot]:
    """One copy serves the later writes of its block, unless something is saved in between."""
    earliest: dict[object, _Spot] = {}
    for spot in spots:
        block = spot.site.document.block_of(spot.statement)
        before = block[: block.index(spot.statement)]
        saving = frozenset(filter(None, (statement_in(before, save.visit) for save in saves)))
        key = (id(block), spot.variable.id, saving)
        if key not in earliest or start(spot.statement) < start(earliest[key].statement):
            earliest[key] = spot
    return list(earliest.values())


def _safe_spot(case: Case, writing: Writing, saves: Sequence[Save]) -> _Spot:
    """Return the safe spot that runs least often, or decline for the one nearest the write."""
    safe, objections = [], dict[Site, Declined]()
    for level in writing.visit.chain():
        for spot in _spots(case, writing, level.site, saves):
            try:
                _require_safe(case, writing, spot)
            except Declined as objection:
                objections[level.site] = objection
            else:
                safe.append(spot)
    if safe:
        return min(safe, key=lambda spot: _runs(case, spot))
    if objections:
        raise next(iter(objections.values()))
    site = writing.visit.site
    if _saves_in(statement_of(site), saves):
        raise Declined("this line both saves and writes, so a copy before it may not help", at=site)
    raise Declined(NO_VARIABLE, at=site)


def _spots(case: Case, writing: Writing, site: Site, saves: Sequence[Save]) -> Iterator[_Spot]:
    """Yield the spots around `site` that come after the saves, outermost first."""
    statements = list(itertools.takewhile(lambda each: not _saves_in(each, saves), around(site)))
    variables = _variables(case, writing, site)
    for statement, (name, tensor) in itertools.product(reversed(statements), variables):
        uses = (n for n in ast.walk(statement) if isinstance(n, ast.Name) and n.id == name)
        if use := next(uses, None):
            yield _Spot(site, statement, use, tensor)


def _saves_in(statement: ast.stmt, saves: Sequence[Save]) -> bool:
    return any(statement_in([statement], save.visit) for save in saves)


def _variables(case: Case, writing: Writing, site: Site) -> list[tuple[str, TensorInfo]]:
    """Return the plain variables that lead from `site` to the written tensor."""
    aliases = aliases_at(writing)
    if isinstance(case.fault, BadWrite) and (target := case.fault.target):
        # A copy of its base would give a view with the same restriction.
        aliases = [(name, tensor) for name, tensor in aliases if tensor.identity == target.identity]
    return [
        (name.path, tensor)
        for name, tensor in aliases
        if name.path == name.root and name.visible_from(site)
    ]


def _require_safe(case: Case, writing: Writing, spot: _Spot) -> None:
    site, statement, variable, tensor = spot
    name, frame = variable.id, case.frame(site)
    if tensor.is_plain_leaf:
        raise Declined(
            f"`{name}` collects gradients, and the write would no longer reach it", at=site
        )
    require_grad_mode(statement, frame)
    if isinstance(frame.body, ast.Lambda):
        raise Declined("the write happens in a lambda, where no line can be added", at=site)
    if hasattr(statement, "body") and name in names_rebound(statement):
        raise Declined(f"`{name}` is assigned again inside this block", at=statement)
    privacy = Privacy(case)
    if not privacy.is_sole_holder(variable, statement, frame, inclusive=True):
        raise privacy.objection(writing, site, variable)
    if not is_always_tensor(variable, frame):
        raise Declined(f"`{name}` may not be a tensor every time that this line runs", at=site)
    if privacy.other_holders(writing, site, variable):
        raise privacy.objection(writing, site, variable)
