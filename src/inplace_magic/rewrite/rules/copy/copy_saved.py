"""A `.clone()` at the saving line leaves the write, and all who rely on it, as they are."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.diagnose.operations import saving_operation, spelling
from inplace_magic.model.timeline import Save
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import (
    protect_saves,
    require_every_save_seen,
    require_every_write_seen,
    require_no_old_weights,
)
from inplace_magic.rewrite.rules.copy.costs import bytes_to_protect, copies_to_protect
from inplace_magic.words import listed, quoted


@rule("give the operation its own copy of the tensor that it keeps")
def copy_saved(case: Case) -> Iterator[Candidate]:
    """Clone the operand or the result that an operation saves.

    Before:
        y = model(x)
        x += 1
        y.sum().backward()

    After:
        y = model(x.clone())
        x += 1
        y.sum().backward()
    """
    require_every_write_seen(case)
    require_every_save_seen(case)
    require_no_old_weights(case)
    saves = case.overwrite.saves
    found = protect_saves(case, saves, copies_back=False)
    savers = list(dict.fromkeys(map(_saver, saves)))
    whose = "its" if len(savers) == 1 else "their"
    if all(map(case.names.is_result, saves)):
        summary = f"let {listed(savers)} keep {whose} result, and go on with a copy"
    else:
        summary = f"give {listed(savers)} {whose} own copy"
    yield Candidate(
        found,
        summary,
        Standing.SAME_VALUES,
        copied_bytes=bytes_to_protect(case, saves),
        copies_made=copies_to_protect(case, saves),
    )


def _saver(save: Save) -> str:
    """The edit is to the line, so its own word fits better than one of the layers that it ran."""
    return quoted(spelling(save.visit.site), saving_operation(save))
