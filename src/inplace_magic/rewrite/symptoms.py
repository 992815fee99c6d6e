"""Recognises a fault in another run, whose code may have been edited."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.diagnose.places import place
from inplace_magic.diagnose.summary import Diagnosis, Fault
from inplace_magic.model.events import BadWrite
from inplace_magic.report import EditedSource, Finding, Place
from inplace_magic.source import line_diff
from inplace_magic.source.document import split_lines

Lines = set[tuple[str, int]]


@dataclass(frozen=True)
class Symptom:
    """A symptom is the kind of a finding and the lines at which it showed."""

    kind: str
    writes: tuple[Place, ...] = ()
    saves: tuple[Place, ...] = ()
    backward: tuple[Place, ...] = ()  # the line of the pass that failed, and then its callers


def symptoms(diagnosis: Diagnosis) -> list[Symptom]:
    """Return a symptom for each finding, in the order of the report."""
    faults = {id(finding): fault for finding, fault in diagnosis.findings}
    return [_symptom(finding, faults.get(id(finding))) for finding in diagnosis.all_findings]


def _symptom(finding: Finding, fault: Fault | None) -> Symptom:
    failure = fault.failure if isinstance(fault, Overwrite) else fault
    backward = None if failure is None or isinstance(failure, BadWrite) else failure.backward
    chain = tuple(place(level.site) for level in backward.visit.chain()) if backward else ()
    return Symptom(finding.kind, tuple(finding.writes), tuple(finding.saves), chain)


def recurrences(
    before: Iterable[Symptom], sources: Sequence[EditedSource], after: Iterable[Symptom]
) -> list[tuple[Symptom, Symptom]]:
    """Pair the symptoms that two runs have in common. `sources` were edited between the runs."""
    origins = {source.file: _origins(source) for source in sources}

    def old_lines(places: Iterable[Place]) -> Lines:
        return {
            (at.file, line)
            for at in places
            for line in origins.get(at.file, {}).get(at.line, [at.line])
        }

    def agree(old: Sequence[Place], new: Lines) -> bool:
        return not (old and new) or any((at.file, at.line) in new for at in old)

    pairs = []
    earlier = list(before)
    for new in after:
        writes, saves = old_lines(new.writes), old_lines(new.saves)
        levels = [old_lines([level]) for level in new.backward]
        pairs += [
            (old, new)
            for old in earlier
            if old.kind == new.kind
            and agree(old.writes, writes)
            and agree(old.saves, saves)
            and all(agree([at], lines) for at, lines in zip(old.backward, levels, strict=False))
        ]
    return pairs


def persisting(
    before: Iterable[Symptom], sources: Sequence[EditedSource], after: Iterable[Symptom]
) -> set[Symptom]:
    """Return those of `before` that a run still has after the edits of `sources`."""
    return {old for old, _ in recurrences(before, sources, after)}


def new_lines(source: EditedSource) -> set[str]:
    return set(_stripped_lines(source.after)) - set(_stripped_lines(source.before))


def _origins(source: EditedSource) -> dict[int, Sequence[int]]:
    """Map each new line to the old lines that it may have come from."""
    before, after = _stripped_lines(source.before), _stripped_lines(source.after)
    origins: dict[int, Sequence[int]] = {}
    lost: list[int] = []
    opcodes = line_diff.opcodes(before, after)
    for tag, start, end, _, _ in opcodes:
        if tag != "equal":
            lost += range(start + 1, end + 1)
    for tag, start, end, new_start, new_end in opcodes:
        for index in range(new_start, new_end):
            moved = [] if tag == "equal" else [n for n in lost if before[n - 1] == after[index]]
            if moved:
                origins[index + 1] = moved
            elif end - start == new_end - new_start:
                origins[index + 1] = [start + index - new_start + 1]
            else:  # a line that was inserted may have been moved here and edited as well
                origins[index + 1] = range(start + 1, end + 1) or lost
    return origins


def _stripped_lines(text: str) -> list[str]:
    return [line.strip() for line in split_lines(text)]
