"""Finds the situation that a fault is in, which decides which rules are asked."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from inplace_magic.analysis.effects import Location
from inplace_magic.diagnose.overwrites import Overwrite
from inplace_magic.diagnose.places import loop_between
from inplace_magic.diagnose.summary import Diagnosis
from inplace_magic.diagnose.targets import is_splitting, overlaps_source, restricting_view
from inplace_magic.model.events import BackwardFailure, BadWrite
from inplace_magic.model.timeline import Write
from inplace_magic.rewrite.case import Case, single_cases
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import old_graph


class Situation(enum.Enum):
    OVERWRITTEN = enum.auto()
    STEP_BEFORE_BACKWARD = enum.auto()
    FORWARD_BEFORE_LAST_STEP = enum.auto()  # made in one iteration, for the next
    SECOND_BACKWARD = enum.auto()
    CARRIED_GRAPH = enum.auto()
    COMPUTED_ONCE = enum.auto()
    FORGOTTEN_PARAMETER = enum.auto()  # computed once, from an `nn.Parameter` that never learns
    LEAF = enum.auto()
    PART_OF_SPLIT = enum.auto()
    VIEW_WITHOUT_GRAD = enum.auto()
    VIEW_FROM_FUNCTION = enum.auto()
    REPEATED_ELEMENTS = enum.auto()
    OVERLAPPING_SOURCE = enum.auto()
    OUT_ARGUMENT = enum.auto()
    INFERENCE_TENSOR = enum.auto()
    INFERENCE_TENSOR_SAVED = enum.auto()


def cases(diagnosis: Diagnosis) -> Iterator[tuple[Case, Situation | None]]:
    """Yield a case for each finding. The updates that spoil one backward pass make one case."""
    together: dict[tuple[BackwardFailure, Situation], list[Case]] = {}
    for case in single_cases(diagnosis):
        situation = situation_of(case)
        if (
            isinstance(case.fault, Overwrite)
            and situation
            and situation is not Situation.OVERWRITTEN
        ):
            together.setdefault((case.failure, situation), []).append(case)
        else:
            yield case, situation
    for (failure, situation), group in together.items():
        whole = Overwrite(failure, [pair for case in group for pair in case.overwrite.pairs])
        yield Case(whole, diagnosis, group[0].program), situation


def situation_of(case: Case) -> Situation | None:
    fault = case.fault
    if isinstance(fault, BadWrite):
        return _of_bad_write(fault)
    with contextlib.suppress(Declined):
        old = old_graph(case)
        if old.is_made_in_loop:
            return Situation.CARRIED_GRAPH
        return Situation.FORGOTTEN_PARAMETER if old.forgotten else Situation.COMPUTED_ONCE
    if not isinstance(fault, Overwrite):
        return Situation.SECOND_BACKWARD if case.failure.raised == "freed" else None
    return _of_overwrite(case, fault)


def _of_overwrite(case: Case, overwrite: Overwrite) -> Situation:
    update = next((write for write in overwrite.writes if is_update(case, write)), None)
    backward = case.failure.backward
    if update is None or backward is None:
        return Situation.OVERWRITTEN
    is_saved_in_same_pass = not any(loop_between(s.visit, update.visit) for s in overwrite.saves)
    if is_saved_in_same_pass and loop_between(update.visit, backward.visit):
        return Situation.FORWARD_BEFORE_LAST_STEP
    return Situation.STEP_BEFORE_BACKWARD


def is_update(case: Case, write: Write) -> bool:
    """Tell whether the write is an optimizer's step, or a step that is written out by hand."""
    if write.library and write.library.is_optimizer:
        return True
    site = write.visit.site
    if write.memory not in case.failure.written or site.statement is None:
        return False
    nearby = site.loops[-1] if site.loops and site.function else site.statement
    reads = case.effects([nearby], case.frame(site)).reads
    return not reads.isdisjoint({Location("gradient", write.memory), Location("gradient")})


def _of_bad_write(bad_write: BadWrite) -> Situation | None:
    match bad_write.kind:
        case "out-argument":
            return Situation.OUT_ARGUMENT
        case "inference-write":
            return Situation.INFERENCE_TENSOR
        case "inference-saved":
            return Situation.INFERENCE_TENSOR_SAVED
        case "overlap-write" if overlaps_source(bad_write):
            return Situation.OVERLAPPING_SOURCE
        case "overlap-write":
            return Situation.REPEATED_ELEMENTS
        case "leaf-write":
            return Situation.LEAF
        case "view-write":
            return _of_view_write(bad_write)
    return None


def _of_view_write(bad_write: BadWrite) -> Situation:
    if bad_write.is_leaf and not bad_write.earlier_write:
        return Situation.LEAF
    view = restricting_view(bad_write)
    if view is None or view.by_function:
        return Situation.VIEW_FROM_FUNCTION
    return Situation.PART_OF_SPLIT if is_splitting(view) else Situation.VIEW_WITHOUT_GRAD
