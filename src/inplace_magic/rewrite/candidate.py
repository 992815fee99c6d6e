"""What a rule proposes, and the whole-text rewrites that are made of such proposals."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field

from inplace_magic.report import DeclinedRewrite, EditedSource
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
    is_last_resort: bool = False
    only_drops_unread_gradients: bool = False
    added_passes: tuple[str, ...] = ()  # new lines that run a backward pass, but of no new loss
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


@dataclass(frozen=True)
class Rewrite:
    """A rewrite applies candidates together. It holds only text, so another process can send it."""

    sources: tuple[EditedSource, ...]
    parts: tuple[Candidate, ...]
    already_ran: tuple[str, ...] = ()  # sources in which it edits code that the check did not run

    @property
    def is_choice(self) -> bool:
        return any(part.is_choice for part in self.parts)

    @property
    def keeps_values(self) -> bool:
        return all(part.keeps_values for part in self.parts)

    @property
    def is_last_resort(self) -> bool:
        return any(part.is_last_resort for part in self.parts)

    @property
    def added_passes(self) -> set[str]:
        return {line for part in self.parts for line in part.added_passes}

    def then(self, later: Rewrite) -> Rewrite:
        """Join this rewrite with `later`, which was made for the text that this one leaves."""
        sources = {source.file: source for source in self.sources}
        for source in later.sources:
            before = sources.get(source.file, source).before
            sources[source.file] = EditedSource(source.file, before, source.after, source.is_cell)
        ran = dict.fromkeys((*self.already_ran, *later.already_ran))
        return Rewrite(tuple(sources.values()), (*self.parts, *later.parts), tuple(ran))


AS_WRITTEN = Rewrite((), ())


@dataclass
class Plan:
    """A plan lists the rewrites for one run, best first. Each of them covers all findings."""

    fixes: list[Rewrite] = field(default_factory=list)
    choices: list[Rewrite] = field(default_factory=list)
    question: str = ""  # the fact that makes it a matter of choice
    advice: list[str] = field(default_factory=list)
    declined: list[DeclinedRewrite] = field(default_factory=list)
    internal_errors: dict[str, str] = field(default_factory=dict)  # by the title of the rule
