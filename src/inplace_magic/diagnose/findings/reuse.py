"""The finding for a backward pass through a graph that an earlier one has freed."""

from __future__ import annotations

from inplace_magic.diagnose.grouping import first_of_each
from inplace_magic.diagnose.places import (
    caller_marks,
    iteration_words,
    line_of,
    line_words,
    mark,
    places,
)
from inplace_magic.model.events import BackwardFailure, GraphJoin
from inplace_magic.model.timeline import Visit
from inplace_magic.report import Finding, Mark
from inplace_magic.words import listed_code

BACKWARD_FREES = (
    "Operations keep tensors to compute their gradients later. Each backward frees those of all "
    "that it goes through."
)
_MARKED_BUILDERS = 3


def reuse_finding(failure: BackwardFailure, home: str) -> Finding:
    assert failure.backward is not None
    now = failure.backward.visit
    if not failure.freed:
        return _unseen_graph_finding(failure, now, home)
    built, freed_by = failure.freed[0]
    message = (
        f"{line_words(now.site, home)} runs backward through what {line_words(built.site, home)} "
        "computed, but an earlier backward has freed that"
    )
    finding = Finding("graph-reused", "error", message, saves=places([built.site]))
    builders = first_of_each((visit for visit, _ in failure.freed), key=lambda v: line_of(v.site))
    for visit in builders[:_MARKED_BUILDERS]:
        # A write into a part of a tensor may keep none, and backward frees its record all the same.
        what = "keeps tensors" if visit.saved else "records a step"
        label = f"{what}{iteration_words(visit, now)}, to compute a gradient later"
        finding.marks.append(mark(visit.site, "save", label))
    finding.marks += caller_marks(built)
    finding.marks += _pass_marks(freed_by.visit, now)
    finding.notes = [BACKWARD_FREES, *carried_notes(failure)]
    if failure.is_behind_update:
        finding.notes.append(
            "`retain_graph=True` will not help: the parameters behind that result have been "
            "updated since, so it would fail in another way, or train on out-of-date values."
        )
    if failure.count > 1:
        finding.notes.append(f"This happened in {failure.count:,} backward passes.")
    return finding


def _unseen_graph_finding(failure: BackwardFailure, now: Visit, home: str) -> Finding:
    if freed_by := failure.freed_unseen_by:
        marks = _pass_marks(freed_by.visit, now)
        note = (
            "That part was computed before the check began, or where it cannot look. "
            "Run the forward pass under the check too, to see its lines."
        )
    else:
        marks = [mark(now.site, "backward", "needs tensors that an earlier backward has freed")]
        note = (
            "The backward pass that freed it was not observed. Run the forward pass and each "
            "backward under the check (`%autograd_check on` checks every cell) to see the lines."
        )
    message = f"{line_words(now.site, home)} runs backward through what an earlier one has freed"
    return Finding("graph-reused", "error", message, notes=[note], marks=marks)


def carried_notes(failure: BackwardFailure) -> list[str]:
    """Name the variables through which this backward reaches an earlier one's graph, if any."""
    paths = dict.fromkeys(path for join in failure.joins for path in _carriers(join))
    if not paths:
        return []
    return [
        f"This backward reaches what an earlier one went through, by way of {listed_code(paths)}."
    ]


def _carriers(join: GraphJoin) -> list[str]:
    """Return the variables that held the old graph when the earlier backward pass ended."""
    variables = join.used_by.scope.tensors if join.used_by.scope else []
    return [
        name.path
        for name, tensor in variables
        if tensor.memory in join.memories and tensor.requires_grad
    ]


def _pass_marks(earlier: Visit, now: Visit) -> list[Mark]:
    first = f"frees the kept tensors{iteration_words(earlier, now)}"
    again = f"needs them again{iteration_words(now, earlier)}"
    if line_of(earlier.site) == line_of(now.site):
        return [mark(now.site, "write", f"{first}, and {again}")]
    return [mark(earlier.site, "backward", first), mark(now.site, "write", again)]
