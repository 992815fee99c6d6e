"""An in-place operation that saves its result runs on a copy, which is then copied back."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import protecting


@rule("run the in-place operation on a copy")
def run_on_copy(case: Case) -> Iterator[Candidate]:
    if not all(pair.stale.save and pair.writes for pair in case.overwrite.pairs):
        raise Declined
    found = protecting(case, case.overwrite.saves, copies_back=True)
    yield Candidate(found, "compute on a copy, and copy the result back", Standing.SAME_VALUES)
