"""What one run of the user's code gave. It is plain data, so it can come from another process."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from torch import Tensor

from inplace_magic.report import FlowRow
from inplace_magic.rewrite.planned import Plan, Rewrite


@dataclass
class Pass:
    """One backward pass."""

    code: str  # the user's line that started it, stripped
    losses: list[Tensor]
    returned: list[Tensor]  # by `autograd.grad`


@dataclass
class Results:
    """The numbers that a run computed. A tensor has the same key in every run."""

    passes: list[Pass] = field(default_factory=list)
    steps: list[list[Tensor | None]] = field(default_factory=list)  # sketches of the gradients
    values: dict[Hashable, Tensor] = field(default_factory=dict)
    gradients: dict[Hashable, Tensor | None] = field(default_factory=dict)  # at the end
    labels: dict[Hashable, str] = field(default_factory=dict)
    updated: set[Hashable] = field(default_factory=set)
    waiting: set[Hashable] = field(default_factory=set)  # for their optimizer's first step

    @property
    def losses(self) -> list[Tensor]:
        return [loss for each in self.passes for loss in each.losses]


@dataclass
class Outcome:
    plan: Plan  # for its findings, in the text as it was run
    results: Results
    error: str | None = None  # the first line of what it raised
    failing_code: str | None = None  # the user's innermost line that raised it, stripped
    stopped_after: int | None = None  # backward passes, if the run was cut short
    flow: list[FlowRow] = field(default_factory=list)


class CannotRun(Exception):
    """A `Run` raises this in place of a trial. The argument follows "Not verified: "."""


# A Run runs the code from its starting state, with a rewrite's edits laid over its sources.
Run = Callable[[Rewrite], Outcome]
