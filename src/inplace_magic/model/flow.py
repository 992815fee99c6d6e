"""Describes where the gradient of each backward line went."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from inplace_magic.model.timeline import Site
from inplace_magic.report import Fate
from inplace_magic.source.document import Document


class Line(NamedTuple):
    """A line of the user's code, as the editor numbers it."""

    document: Document
    number: int


@dataclass(slots=True, eq=False)
class Leaf:
    """A leaf is a parameter, or another tensor that collects a gradient."""

    name: str | None
    memory: int
    is_parameter: bool
    optimizers: tuple[str, ...] = ()  # the names of those that hold it


@dataclass(slots=True, eq=False)
class Outcome:
    """An outcome sums up what became of the gradients that one backward line gave to one leaf.

    Each list has its lines in the order in which they were met. None is a line that was not seen.
    """

    used_by: list[Line | None] = field(default_factory=list)
    cleared_by: list[Line | None] = field(default_factory=list)  # before any step had used it
    read_by: Line | None = None  # by something that need not be a step, such as a logger
    is_left_over: bool = False  # a step used it together with the next loss, after its own step

    @property
    def fate(self) -> Fate:
        if self.used_by:
            return "used"
        return "cleared" if self.cleared_by else "pending"

    @property
    def is_needed(self) -> bool:
        return bool(self.used_by or self.read_by)


@dataclass(slots=True, eq=False)
class Flow:
    """A flow says which parameters each backward line reached, and what became of the gradient."""

    outcomes: dict[Site, dict[Leaf, Outcome]] = field(default_factory=dict)
    # The sites whose operators read or wrote a `.grad`, with the memories of its leaves.
    touched: dict[Site, set[int]] = field(default_factory=dict)
