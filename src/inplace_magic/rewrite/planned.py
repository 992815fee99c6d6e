"""Rewrites of whole cells and files, and the plan that lists them. They are plain data."""

from __future__ import annotations

from dataclasses import dataclass, field

from inplace_magic.report import DeclinedRewrite, EditedSource
from inplace_magic.rewrite.candidate import Candidate
from inplace_magic.rewrite.symptoms import Symptom


@dataclass(frozen=True)
class Rewrite:
    """A rewrite applies candidates together. It holds only text, so another process can send it."""

    sources: tuple[EditedSource, ...]
    parts: tuple[Candidate, ...]
    mends: tuple[Symptom, ...] = ()  # on the lines of the text before the rewrite
    is_partial: bool = False  # a fault is known that it leaves
    already_ran: tuple[str, ...] = ()  # sources in which it edits code that the check did not run

    @property
    def summary(self) -> str:
        return "; ".join(dict.fromkeys(part.summary for part in self.parts))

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

    @property
    def handing_over(self) -> set[str]:
        return {line for part in self.parts for line in part.handing_over}

    def then(self, later: Rewrite) -> Rewrite:
        """Join this rewrite with `later`, which was made for the text that this one leaves."""
        sources = {source.file: source for source in self.sources}
        for source in later.sources:
            before = sources.get(source.file, source).before
            sources[source.file] = EditedSource(source.file, before, source.after, source.is_cell)
        return Rewrite(
            tuple(sources.values()),
            (*self.parts, *later.parts),
            self.mends if self.parts else later.mends,
            later.is_partial,
            tuple(dict.fromkeys((*self.already_ran, *later.already_ran))),
        )


AS_WRITTEN = Rewrite((), ())


@dataclass
class Plan:
    """A plan lists the rewrites for one run, best first.

    The first fix mends every finding that has a fix. The others mend one finding each, and are for
    when a run refutes the first. Each choice is the first fix with one finding decided otherwise.
    """

    symptoms: list[Symptom] = field(default_factory=list)  # one for each finding
    fixes: list[Rewrite] = field(default_factory=list)
    choices: list[Rewrite] = field(default_factory=list)
    question: str = ""  # the fact that makes it a matter of choice
    advice: dict[Symptom, str] = field(default_factory=dict)  # what to do by hand
    held_back: dict[Symptom, str] = field(default_factory=dict)  # why not the usual rewrite
    declined: list[DeclinedRewrite] = field(default_factory=list)
    internal_errors: dict[str, str] = field(default_factory=dict)  # by the title of the rule
    first_failing_pass: int = 0
