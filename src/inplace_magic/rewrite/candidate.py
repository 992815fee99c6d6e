"""Describes what a rule proposes."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from inplace_magic.rewrite.edits import Edit


class Standing(enum.IntEnum):
    """A standing says how much is known of a rewrite, strongest first. A trial never raises it."""

    SAME_VALUES = enum.auto()  # by construction, for every caller, branch and iteration
    READING = enum.auto()  # the computation changes, and the run singles out what was meant
    CHOICE = enum.auto()  # it depends on what the user meant, or on code that did not run


@dataclass(frozen=True)
class Candidate:
    """A candidate is one rule's rewrite for one finding: its edits, and what users are told."""

    edits: Iterable[Edit]
    summary: str
    standing: Standing
    effect: str = ""  # what changes, or what it costs
    when: str | None = None  # "if ...": whom it suits, for when it is offered as a choice
    stops_gradients: tuple[str, ...] = ()
    assumes: tuple[str, ...] = ()  # sentences, each of which names the line that it is about
    copied_bytes: int | None = None  # for one run of the edited lines
    copies_made: int = 0  # in the whole run, if it is a plain copy that another could replace
    is_last_resort: bool = False
    only_drops_unread_gradients: bool = False
    reorders_updates: bool = False
    added_passes: tuple[str, ...] = ()  # new lines that run a backward pass, but of no new loss
    handing_over: tuple[str, ...] = ()  # new lines that add an added pass's gradients to `.grad`
    doubts_write_to: str | None = None  # a tensor that the code reads, and may change by accident

    def __post_init__(self) -> None:
        object.__setattr__(self, "edits", tuple(dict.fromkeys(self.edits)))
        if self.standing is not Standing.SAME_VALUES and not (self.effect and self.when):
            raise ValueError("a rewrite that may change values must say how, and whom it suits")

    @property
    def is_choice(self) -> bool:
        return self.standing is Standing.CHOICE or bool(self.stops_gradients)

    @property
    def keeps_values(self) -> bool:
        is_same = self.standing is Standing.SAME_VALUES or self.only_drops_unread_gradients
        return is_same and not self.is_choice
