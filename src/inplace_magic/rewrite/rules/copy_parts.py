"""Works on copies of the parts of a split, when nothing leads to the whole."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.edits import Declined
from inplace_magic.rewrite.splits import Split
from inplace_magic.source import expressions


def copy_parts(case: Case) -> Iterator[Candidate]:
    split = Split(case)
    if case.refusal.earlier_write or not case.sharing(split.frame).is_private(split.whole):
        raise Declined
    part = case.program.unused_name("part", split.frame) if not split.frame.is_top_level else "part"
    part = "part" if "part" not in expressions.names_read(split.call) else part
    found = edits.surround(split.frame.document, split.call, f"[{part}.clone() for {part} in ", "]")
    yield Candidate(found, "work on copies of the parts", Standing.SAME_VALUES)
