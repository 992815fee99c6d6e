"""An in-place operation that saves its result has no place for a plain `.clone()`."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import (
    protect_saves,
    require_every_save_seen,
    require_every_write_seen,
)
from inplace_magic.rewrite.rules.copy.costs import bytes_to_protect


@rule("run the in-place operation on a copy")
def run_on_copy(case: Case) -> Iterator[Candidate]:
    """Run an in-place operation on a copy, and copy the result back.

    Before:
        y = w * 2
        y.exp_()
        y[0] = 0
        y.sum().backward()

    After:
        y = w * 2
        y.copy_(y.clone().exp_())
        y[0] = 0
        y.sum().backward()
    """
    require_every_write_seen(case)
    require_every_save_seen(case)
    found = protect_saves(case, case.overwrite.saves, copies_back=True)
    summary = "compute on a copy, and copy the result back"
    size = bytes_to_protect(case, case.overwrite.saves)
    yield Candidate(found, summary, Standing.SAME_VALUES, copied_bytes=size)
