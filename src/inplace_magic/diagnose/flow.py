"""Puts the gradient flow into the user's names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from inplace_magic.diagnose.grouping import grouped
from inplace_magic.diagnose.names import Names
from inplace_magic.diagnose.places import place, place_in
from inplace_magic.model.flow import Leaf, Line, Outcome
from inplace_magic.model.timeline import Site
from inplace_magic.report import Fate, FlowRow, Place, Reach
from inplace_magic.words import listed, listed_code

Outcomes = dict[Leaf, Outcome]
Cell = tuple[Fate, Place | None]


def flow_rows(names: Names) -> list[FlowRow]:
    """Return a row for each backward line. Leaves that fare alike in every row make one group."""
    outcomes = {site: _shown(found) for site, found in names.trace.flow.outcomes.items()}
    sites = grouped((site for site in outcomes if outcomes[site]), key=place)
    cells = {at: _cells([outcomes[site] for site in alike]) for at, alike in sites.items()}
    leaves = sorted({leaf for row in cells.values() for leaf in row}, key=lambda leaf: leaf.memory)
    columns = _columns(leaves, list(cells.values()))
    has_steps = any(each.used_by for found in outcomes.values() for each in found.values())
    rows = []
    for at, row in cells.items():
        reaches = [
            Reach(list(dict.fromkeys(map(_name, group))), *row[group[0]], heading)
            for heading, group in columns
            if group[0] in row
        ]
        notes = [note for site in sites[at] for note in _notes(site, outcomes[site], leaves)]
        rows.append(FlowRow(at, reaches, list(dict.fromkeys(notes)) if has_steps else []))
    return rows


def _columns(
    leaves: list[Leaf], rows: Sequence[Mapping[Leaf, object]]
) -> list[tuple[str, list[Leaf]]]:
    """Return each group of leaves that fare alike in every row, with its heading."""
    groups = grouped(leaves, key=lambda leaf: (leaf.optimizers, *(row.get(leaf) for row in rows)))
    return [(_heading(group, leaves), group) for group in groups.values()]


def _shown(outcomes: Outcomes) -> Outcomes:
    """Leave out the nameless inputs that only pass through a loop."""
    return {leaf: each for leaf, each in outcomes.items() if leaf.name or leaf.is_parameter}


def _cells(callers: list[Outcomes]) -> dict[Leaf, Cell]:
    """Sum up one line for all its callers. A gradient that is ever used counts as used."""
    pairs = grouped((pair for each in callers for pair in each.items()), key=lambda pair: pair[0])
    order = ("used", "cleared", "pending")
    return {
        leaf: min((_cell(*pair) for pair in found), key=lambda cell: order.index(cell[0]))
        for leaf, found in pairs.items()
    }


def _cell(leaf: Leaf, outcome: Outcome) -> Cell:
    if outcome.read_by and not (outcome.used_by or leaf.is_parameter or leaf.optimizers):
        return "used", _place([outcome.read_by])  # `w = w - w.grad` makes a new leaf
    return outcome.fate, _place(outcome.used_by or outcome.cleared_by)


def _place(lines: list[Line | None]) -> Place | None:
    return next((place_in(*line) for line in lines if line and line.number), None)


def _name(leaf: Leaf) -> str:
    return leaf.name or "a parameter"


def _heading(group: list[Leaf], everything: list[Leaf]) -> str:
    owners, optimizers = listed(owners_of(group, everything), 2), listed(group[0].optimizers, 2)
    return f"{owners} ({optimizers})" if optimizers else owners


def owners_of(group: list[Leaf], everything: list[Leaf]) -> list[str]:
    """Return the names of the largest modules that hold leaves of the group and no others."""
    own = set(map(_name, group))
    taken = {path for name in set(map(_name, everything)) - own for path in _paths(name)}
    free = ([path for path in _paths(_name(leaf)) if path not in taken] for leaf in group)
    return list(dict.fromkeys(paths[0] for paths in free if paths))


def _paths(name: str) -> list[str]:
    """Return `net`, `net.0` and `net.0.weight` for the last of these. `self` alone says nothing."""
    ends = [found.start() for found in re.finditer(r"[.\[]", name)]
    return [name[:end] for end in (*ends, len(name)) if name[:end] != "self"]


def _notes(site: Site, outcomes: Outcomes, everything: list[Leaf]) -> Iterator[str]:
    code = f"`{site.document.brief(site.node)}`" if site.node else "this line"
    fates = [each for leaf, each in outcomes.items() if leaf.is_parameter or each.cleared_by]
    is_needed = any(each.is_needed for each in outcomes.values())
    if fates and not is_needed and all(each.cleared_by for each in fates):
        where = _on_line(fates[0].cleared_by, site)
        yield (
            f"{code} trains nothing: its gradient is always cleared{where} before any step uses it."
        )
    if left := [leaf for leaf, each in outcomes.items() if each.is_left_over]:
        owners = listed_code(owners_of(left, everything), 2)
        yield (
            f"{code} also trains {owners}: nothing clears that gradient, so the step"
            f"{_on_line(outcomes[left[0]].used_by, site)} uses it together with the next loss's."
        )


def _on_line(lines: list[Line | None], home: Site) -> str:
    at = _place(lines)
    if at is None:
        return ""
    return f" on line {at.line}" + ("" if at.file == home.document.name else f" of {at.file}")
