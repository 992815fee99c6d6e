"""Copies of the parts of a split keep every value, as long as nothing else leads to the whole."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.diagnose.regions import may_overlap
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.privacy import Privacy
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import protect_saves
from inplace_magic.rewrite.rules.copy.costs import bytes_to_protect, size_in_bytes
from inplace_magic.rewrite.rules.views.splits import Split


@rule("work on copies of the parts")
def copy_parts(case: Case) -> Iterator[Candidate]:
    """Copy the parts that a split gives, because a copy may be written to.

    Before:
        left, right = (w * 2).chunk(2)
        left += 1

    After:
        left, right = [part.clone() for part in (w * 2).chunk(2)]
        left += 1
    """
    split, bad_write = Split(case), case.bad_write
    if bad_write.earlier_write:
        reason = "this line may be meant to change the parts too, and copies would not see that"
        raise Declined(reason, at=bad_write.earlier_write.visit.site)
    found = edits.surround(split.frame.document, split.call, "[part.clone() for part in ", "]")
    # An operation that has saved the written part since the split still needs a copy of its own.
    target = bad_write.target
    later = (save for save in bad_write.saves if save.time > split.view.time)
    saves = [save for save in later if target and may_overlap(save.layout, target.layout)]
    found += protect_saves(case, saves, copies_back=True)
    summary, whole = "work on copies of the parts", split.frame.document.brief(split.whole)
    size = size_in_bytes(split.view.source.layout) + bytes_to_protect(case, saves)
    if Privacy(case).is_private(split.whole, split.frame):
        yield Candidate(found, summary, Standing.SAME_VALUES, copied_bytes=size)
    else:
        effect, when = f"`{whole}` keeps its values.", f"if `{whole}` was not meant to change"
        yield Candidate(found, summary, Standing.CHOICE, effect, when, copied_bytes=size)
