"""The finding for a backward pass through a graph that an earlier one has freed."""

from __future__ import annotations

from inplace_magic.diagnose.overwrites import first_of_each, line_of
from inplace_magic.diagnose.places import (
    caller_marks,
    iteration_words,
    line_words,
    listed_code,
    loop_between,
    mark,
    places,
)
from inplace_magic.model.events import BackwardFailure, GraphJoin, Name, Visit
from inplace_magic.report import Finding, Mark


def carriers(join: GraphJoin) -> list[Name]:
    """The variables that held the old graph when the earlier backward pass ended."""
    tensors = join.used_by.scope.tensors if join.used_by.scope else []
    return [name for name, t in tensors if t.memory in join.memories and t.requires_grad]


def carried_note(failure: BackwardFailure) -> list[str]:
    paths = dict.fromkeys(name.path for join in failure.joins for name in carriers(join))
    if not paths:
        return []
    return [f"This backward reaches the graph of an earlier one through {listed_code(paths)}."]


def reuse_finding(failure: BackwardFailure, home: str) -> Finding:
    assert failure.backward is not None
    now = failure.backward.visit
    finding = Finding("graph-reused", "error", "")
    if not failure.freed:
        finding.message = f"{line_words(now.site, home)} runs backward through a freed graph"
        finding.marks = [mark(now.site, "backward", "needs saved tensors that are gone")]
        if freeing := failure.freed_unseen_by:
            finding.marks = _pass_marks(freeing.visit, now)
            finding.notes = [
                "That part of the graph was built before the check began, or where it cannot look. "
                "Run the forward pass under the check too, to see its lines."
            ]
            return finding
        finding.notes = [
            "The backward pass that freed it was not observed. Run the forward pass and each "
            "backward under the check (`%autograd_check on` checks every cell) to see the lines."
        ]
        return finding

    built, earlier = failure.freed[0]
    finding.message = (
        f"{line_words(now.site, home)} runs backward through what {line_words(built.site, home)} "
        "computed, but an earlier backward has freed that"
    )
    finding.saves = places([built.site])
    for visit in first_of_each((line_of(v.site), v) for v, _ in failure.freed)[:3]:
        label = "builds this part of the graph" + iteration_words(visit, now)
        finding.marks.append(mark(visit.site, "save", label))
    finding.marks += caller_marks(built)
    finding.marks += _pass_marks(earlier.visit, now)
    finding.notes = carried_note(failure)
    if failure.leaves_below_fault & failure.written:
        finding.notes.append(
            "`retain_graph=True` will not help: parameters of that part have been updated since, "
            "so it would give the in-place error, or train on an old graph."
        )
    elif loop_between(earlier.visit, now):
        finding.notes.append("Each backward frees the saved tensors of all that it goes through.")
    return finding


def _pass_marks(earlier: Visit, now: Visit) -> list[Mark]:
    first = f"frees its saved tensors{iteration_words(earlier, now)}"
    again = f"needs them again{iteration_words(now, earlier)}"
    if line_of(earlier.site) == line_of(now.site):
        return [mark(now.site, "write", f"{first}, and {again}")]
    return [mark(earlier.site, "backward", first), mark(now.site, "write", again)]
