"""Orders the rules' answers for one finding, and decides which of them are only choices."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.rule import Answer


def rank(answers: Sequence[Answer]) -> list[Candidate]:
    """Return the candidates, best first. Among equals, the order of the rules holds."""
    candidates = _fewest_copies_first(_with_doubts(answers))
    candidates.sort(key=lambda c: (c.is_choice, c.is_last_resort, bool(c.stops_gradients)))
    has_good_fix = candidates and not (candidates[0].is_choice or candidates[0].is_last_resort)
    if has_good_fix:
        return [candidate for candidate in candidates if _is_worth_showing_beside_fix(candidate)]
    return candidates


def _fewest_copies_first(candidates: list[Candidate]) -> list[Candidate]:
    """Reorder the plain copies among themselves. All other candidates keep their places."""
    copies = iter(sorted((c for c in candidates if c.copies_made), key=lambda c: c.copies_made))
    return [next(copies) if candidate.copies_made else candidate for candidate in candidates]


def _is_worth_showing_beside_fix(candidate: Candidate) -> bool:
    is_costly_choice = candidate.is_choice and candidate.is_last_resort
    return not (candidate.stops_gradients or is_costly_choice)


def _with_doubts(answers: Sequence[Answer]) -> list[Candidate]:
    """A fix that keeps the values keeps the write. If that was an accident, the fix hides it."""
    candidates = [candidate for answer in answers for candidate in answer.candidates]
    if doubter := next((each for each in candidates if each.doubts_write_to), None):
        return _doubted_by(doubter, candidates)
    if any(answer.internal_error and answer.rule.doubts_writes for answer in answers):
        effect = (
            "An internal error kept inplace_magic from asking whether the write is an accident."
        )
        when = "if the write was meant to change the tensor for all the code that uses it"
        return [_as_choice(each, effect, when) for each in candidates]
    return candidates


def _doubted_by(doubter: Candidate, candidates: list[Candidate]) -> list[Candidate]:
    effect = f"The write still reaches {doubter.doubts_write_to}."
    when = f"if {doubter.doubts_write_to} was meant to change"
    return [
        doubter,
        *(_as_choice(each, effect, when) for each in candidates if each is not doubter),
    ]


def _as_choice(candidate: Candidate, effect: str, when: str) -> Candidate:
    if candidate.is_choice:
        return candidate
    effect = f"{effect} {candidate.effect}".strip()
    return dataclasses.replace(candidate, standing=Standing.CHOICE, effect=effect, when=when)
