"""Which situation a finding is in. That decides which rules are asked."""

from __future__ import annotations

import contextlib
import enum

from inplace_magic.diagnose.faults import Fault
from inplace_magic.diagnose.places import loop_between
from inplace_magic.diagnose.refused import is_splitting, overlaps_source, restricting_view
from inplace_magic.events import Refusal, Write
from inplace_magic.rewrite.analysis.effects import Location
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.edits import Declined
from inplace_magic.rewrite.old_graph import old_graph


class Situation(enum.Enum):
    OVERWRITTEN = enum.auto()
    STEP_BEFORE_BACKWARD = enum.auto()
    FORWARD_BEFORE_LAST_STEP = enum.auto()  # made in one iteration, for the next
    SECOND_BACKWARD = enum.auto()
    CARRIED_GRAPH = enum.auto()
    COMPUTED_ONCE = enum.auto()
    LEAF = enum.auto()
    PART_OF_SPLIT = enum.auto()
    VIEW_WITHOUT_GRAD = enum.auto()
    VIEW_FROM_FUNCTION = enum.auto()
    REPEATED_ELEMENTS = enum.auto()
    OVERLAPPING_SOURCE = enum.auto()
    OUT_ARGUMENT = enum.auto()
    INFERENCE_TENSOR = enum.auto()
    INFERENCE_TENSOR_SAVED = enum.auto()


def situation_of(case: Case) -> Situation | None:
    cause = case.cause
    if isinstance(cause, Refusal):
        return _of_refusal(cause)
    with contextlib.suppress(Declined):
        is_carried = old_graph(case).is_made_in_loop
        return Situation.CARRIED_GRAPH if is_carried else Situation.COMPUTED_ONCE
    if not isinstance(cause, Fault):
        return Situation.SECOND_BACKWARD if case.failure.raised == "freed" else None
    updates = [write for write in cause.writes if is_update(case, write)]
    now = case.failure.backward
    if not (updates and now):
        return Situation.OVERWRITTEN
    if loop_between(updates[0].visit, now.visit) and not any(
        loop_between(save.visit, updates[0].visit) for save in cause.saves
    ):
        return Situation.FORWARD_BEFORE_LAST_STEP
    return Situation.STEP_BEFORE_BACKWARD


def is_update(case: Case, write: Write) -> bool:
    """An optimizer's step, or one that is written out."""
    if write.library and write.library.is_optimizer:
        return True
    site = write.visit.site
    if write.memory not in case.failure.written or site.statement is None:
        return False
    nearby = site.loops[-1] if site.loops and site.function else site.statement
    reads = case.effects([nearby], case.frame(site)).reads
    return not reads.isdisjoint({Location("gradient", write.memory), Location("gradient")})


def _of_refusal(refusal: Refusal) -> Situation | None:
    match refusal.kind:
        case "out-argument":
            return Situation.OUT_ARGUMENT
        case "inference-write":
            return Situation.INFERENCE_TENSOR
        case "inference-saved":
            return Situation.INFERENCE_TENSOR_SAVED
        case "overlap-write" if overlaps_source(refusal):
            return Situation.OVERLAPPING_SOURCE
        case "overlap-write":
            return Situation.REPEATED_ELEMENTS
        case "leaf-write":
            return Situation.LEAF
        case "view-write" if refusal.is_leaf and not refusal.earlier_write:
            return Situation.LEAF
        case "view-write":
            view = restricting_view(refusal)
            if view is None or view.by_function:
                return Situation.VIEW_FROM_FUNCTION
            return Situation.PART_OF_SPLIT if is_splitting(view) else Situation.VIEW_WITHOUT_GRAD
    return None
