"""`.clone()` on the operand or the result that is saved."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.diagnose.names import operation_name
from inplace_magic.diagnose.places import listed
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import protecting
from inplace_magic.rewrite.updates import hides_old_weights


@rule("give the operation its own copy of the tensor that it keeps")
def copy_saved(case: Case) -> Iterator[Candidate]:
    saves = case.overwrite.saves
    if not all(
        pair.stale.save and pair.writes for pair in case.overwrite.pairs
    ) or hides_old_weights(case):
        raise Declined
    found = protecting(case, saves, copies_back=False)
    savers = list(dict.fromkeys(operation_name(save.node) for save in saves))
    whose = "its" if len(savers) == 1 else "their"
    if all(map(case.names.is_result, saves)):
        summary = f"let {listed(savers)} keep {whose} result, and go on with a copy"
    else:
        summary = f"give {listed(savers)} {whose} own copy"
    yield Candidate(found, summary, Standing.SAME_VALUES)
