"""What trials showed about one rewrite."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class NotRun:
    pass


@dataclass(frozen=True)
class Blocked:
    reason: str


@dataclass(frozen=True)
class NeedsRerun:
    """It edits code that has already run, such as a constructor."""

    sources: tuple[str, ...]


@dataclass(frozen=True)
class Crashed:
    error: str


@dataclass(frozen=True)
class StillFaulty:
    kind: str


@dataclass(frozen=True)
class RanClean:
    stopped_after: int | None
    values_match: bool = False  # there was a reference, but no gradient to compare


@dataclass(frozen=True)
class Matched:
    stopped_after: int | None
    gradients: int
    weights: int
    has_loss: bool
    largest_difference: float


@dataclass(frozen=True)
class Differed:
    what: str


Verification = NotRun | Blocked | NeedsRerun | Crashed | StillFaulty | RanClean | Matched | Differed
