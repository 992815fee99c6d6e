"""Joins candidates for several findings into a rewrite of whole cells and files."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from inplace_magic.diagnose.summary import Diagnosis
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.planned import Rewrite
from inplace_magic.rewrite.symptoms import Symptom
from inplace_magic.source.document import Document, Function


@dataclass(frozen=True)
class Wish:
    """A wish asks that some findings be mended, by the first of these candidates that fits."""

    symptoms: Sequence[Symptom]
    candidates: Sequence[Candidate]


class Joiner:
    """A joiner makes the rewrites of one diagnosis."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis
        self._findings = len(diagnosis.all_findings)

    def join(self, wishes: Iterable[Wish]) -> Rewrite | None:
        """Grant each wish whose edits go together with those of the earlier ones."""
        taken = _Edits()
        parts: list[Candidate] = []
        mends: list[Symptom] = []
        for wish in wishes:
            if any(map(taken.include, wish.candidates)):
                mends += wish.symptoms
            elif part := next(filter(taken.add, _worth_taking(wish.candidates)), None):
                parts.append(dataclasses.replace(part, edits=()))
                mends += wish.symptoms
        if not parts:
            return None
        sources = tuple(edits.apply(taken.all))
        is_partial = len(mends) < self._findings
        return Rewrite(sources, tuple(parts), tuple(mends), is_partial, self._already_ran(taken))

    def _already_ran(self, taken: _Edits) -> tuple[str, ...]:
        """Name the sources in which these edits touch code that the check did not run."""
        names = (
            edit.document.name
            for edit in taken.all
            if edit.document.name != self._diagnosis.home
            and not any(_lies_in(edit, each) for each in self._running.get(edit.document, ()))
        )
        return tuple(dict.fromkeys(names))

    @cached_property
    def _running(self) -> dict[Document, set[Function]]:
        functions: dict[Document, set[Function]] = {}
        for site in self._diagnosis.names.trace.sites:
            for ancestor in site.document.ancestors(site.node) if site.node else ():
                if isinstance(ancestor, Function):
                    functions.setdefault(site.document, set()).add(ancestor)
        return functions


class _Edits:
    """These are edits that can be made together."""

    def __init__(self) -> None:
        self.all: dict[Edit, None] = {}
        self._in_order: defaultdict[str, list[Edit]] = defaultdict(list)  # by source
        self._rearranged: list[Edit] = []  # each stretch within which a candidate moves lines

    def include(self, candidate: Candidate) -> bool:
        return all(edit in self.all for edit in candidate.edits)

    def add(self, candidate: Candidate) -> bool:
        """Add the candidate's edits unless one of them clashes, and tell whether it was done."""
        if any(map(self._clashes, candidate.edits)) or _clash_among(candidate.edits):
            return False
        if stretch := _rearranged_by(candidate):
            if any(_disturbs(stretch, other) for other in self._rearranged):
                return False
            self._rearranged.append(stretch)
        for edit in candidate.edits:
            if edit not in self.all:
                self.all[edit] = None
                bisect.insort(self._in_order[edit.document.name], edit, key=_span)
        return True

    def _clashes(self, edit: Edit) -> bool:
        if edit in self.all:
            return not edit.text  # two rewrites would move the same statement
        others = self._in_order[edit.document.name]
        index = bisect.bisect(others, _span(edit), key=_span)
        return any(_collide(edit, other) for other in others[max(index - 1, 0) : index + 1])


def _worth_taking(candidates: Sequence[Candidate]) -> Sequence[Candidate]:
    """A move that clashes will fit in the next run, and is plainer than what would fit now."""
    return candidates[:1] if candidates and _rearranged_by(candidates[0]) else candidates


def _rearranged_by(candidate: Candidate) -> Edit | None:
    """Return the stretch within which the candidate moves lines, as an edit without text."""
    deleting = [edit for edit in candidate.edits if _deletes_line(edit)]
    if not deleting:
        return None
    document = deleting[0].document
    adding = (edit for edit in candidate.edits if edit.document is document and "\n" in edit.text)
    places = [offset for edit in (*deleting, *adding) for offset in _span(edit)]
    return Edit(document, min(places), max(places), "")


def _deletes_line(edit: Edit) -> bool:
    return not edit.text and "\n" in edit.document.text[edit.start : edit.end]


def _disturbs(stretch: Edit, other: Edit) -> bool:
    """Each move was checked against the lines as they stand, and not as the other leaves them."""
    return stretch.document.name == other.document.name and _collide(stretch, other)


def _clash_among(own: Iterable[Edit]) -> bool:
    ordered = sorted(own, key=lambda edit: (edit.document.name, _span(edit)))
    pairs = itertools.pairwise(ordered)
    return any(a.document.name == b.document.name and b.start < a.end for a, b in pairs)


def _collide(edit: Edit, other: Edit) -> bool:
    if _span(edit) == _span(other) and edit.start == edit.end:
        # Whole lines can follow each other. Two arguments or suffixes need not make sense together.
        return "\n" not in edit.text and "\n" not in other.text
    return edit.start < other.end and other.start < edit.end


def _span(edit: Edit) -> tuple[int, int]:
    return edit.start, edit.end


def _lies_in(edit: Edit, function: Function) -> bool:
    document = edit.document
    span = document.span(function)
    end = document.line_start(document.typed_line(function.end_lineno or 0) + 1)
    return span is not None and span[0] <= edit.start and edit.end <= end
