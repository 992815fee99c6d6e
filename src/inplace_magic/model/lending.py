"""Describes what it took to let a run go on past its faults."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from inplace_magic.model.timeline import Site

KEPT_PASSES = 3  # each backward line keeps so many graphs, before it is known whether it has to
GROWING_PASSES = 8  # a graph that grows is followed through so many backward passes

# An obstacle is a reason why a backward pass could not be given what it needed.
Obstacle = Literal[
    "growing",
    "freed",
    "not keepable",
    "idle",
    "checkpoint",
    "context",
    "hooks",
    "double backward",
    "reshaped",
    "unseen",
]

MustRaise = Callable[[Site], bool]  # tells where the program has to get PyTorch's own error


@dataclass(slots=True, eq=False)
class Lending:
    """A lending sums up the copies and the kept graphs of one run, and says what they missed."""

    is_supported: bool = True  # by this PyTorch
    has_stood_back: bool = False  # at a site where PyTorch must raise by itself
    copied_bytes: int = 0
    keeping: dict[Site, None] = field(default_factory=dict)  # backward lines whose graph was needed
    stopped_by: Obstacle | None = None  # a backward pass raised after all
    wrong_by: Obstacle | None = None  # one used values that a silent write had changed
