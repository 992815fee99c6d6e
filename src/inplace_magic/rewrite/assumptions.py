"""Finds the calls that a candidate has to trust, by asking its rule again without that trust."""

from __future__ import annotations

import ast
import bisect
import dataclasses
import itertools
from collections.abc import Callable, Sequence

from inplace_magic.diagnose.places import in_short, place_in, place_words
from inplace_magic.report import Place
from inplace_magic.rewrite.candidate import Candidate
from inplace_magic.rewrite.case import Case
from inplace_magic.words import listed

Asking = Callable[[frozenset[ast.Call]], Sequence[Candidate]]

MOST_SINGLED_OUT = 2  # Each costs several answers of the rule, and a sentence in the report.
_MOST_LINES = 4  # of one file


def with_assumptions(candidate: Candidate, case: Case, suspecting: Asking) -> Candidate:
    """Add sentences that name the trusted calls which could make the candidate wrong.

    `suspecting` returns what the rule proposes if the given calls may do anything.
    """

    def matters(calls: list[ast.Call]) -> bool:
        if not calls:
            return False
        return not any(_is_same(candidate, each) for each in suspecting(frozenset(calls)))

    calls = _nearest_first(case)
    sentences: list[str] = []
    while len(sentences) < MOST_SINGLED_OUT and matters(calls):
        index = _first_that_matters(calls, matters)
        sentences.append(_about_one(calls[index], case))
        named = set(ast.walk(calls[index]))
        calls = [call for call in calls[index + 1 :] if call not in named]
    if matters(calls):
        sentences.append(_about_the_rest(calls, case))
    return dataclasses.replace(candidate, assumes=(*candidate.assumes, *dict.fromkeys(sentences)))


def _is_same(first: Candidate, second: Candidate) -> bool:
    return first.edits == second.edits and first.is_choice == second.is_choice


def _nearest_first(case: Case) -> list[ast.Call]:
    def distance(call: ast.Call) -> tuple[bool, str, int, int]:
        file = _place(call, case).file
        return file != case.diagnosis.home, file, call.lineno, call.col_offset

    return sorted(case.program.trusted_calls, key=distance)


def _first_that_matters(calls: list[ast.Call], matters: Callable[[list[ast.Call]], bool]) -> int:
    """Return the index at which the calls so far begin to matter. All of them together do."""
    return bisect.bisect_left(range(len(calls) - 1), True, key=lambda n: matters(calls[: n + 1]))


def _about_one(call: ast.Call, case: Case) -> str:
    code = in_short(case.program.trusted_calls[call].document, call)
    line = place_words(_place(call, case), case.diagnosis.home)
    return (
        f"`{code}` on {line} was not seen to run. "
        "It is assumed to change no weight and use no gradient."
    )


def _about_the_rest(calls: list[ast.Call], case: Case) -> str:
    places = [_place(call, case) for call in calls]
    parts = []
    for file, group in itertools.groupby(places, key=lambda place: place.file):
        numbers = list(dict.fromkeys(str(place.line) for place in group))
        lines = f"{'line' if len(numbers) == 1 else 'lines'} {listed(numbers, _MOST_LINES)}"
        parts.append(lines if file == case.diagnosis.home else f"{lines} of {file}")
    return f"The same is assumed of calls on {'; '.join(parts)}."


def _place(call: ast.Call, case: Case) -> Place:
    document = case.program.trusted_calls[call].document
    return place_in(document, document.typed_line(call.lineno))
