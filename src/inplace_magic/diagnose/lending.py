"""Words what a check that keeps going got past, what that cost, and why it stopped if it did."""

from __future__ import annotations

from inplace_magic.diagnose.places import line_words
from inplace_magic.model.events import Trace
from inplace_magic.model.lending import GROWING_PASSES, KEPT_PASSES, Lending, Obstacle
from inplace_magic.words import in_bytes, listed

_UNSUPPORTED = "Going on past a fault needs torch 2.11 or later, so this was an ordinary check."
_REASONS: dict[Obstacle, str] = {
    "growing": "the graph grows with every iteration, so it was followed for only "
    f"{GROWING_PASSES} of them",
    "freed": f"that graph had not been kept. A backward line keeps its first {KEPT_PASSES} "
    "graphs, and later ones only if one of those was needed again",
    "not keepable": "a graph cannot be kept if a part of it was computed outside the check, in a "
    "checkpoint or in compiled code, or holds tensors on `ctx` or in saved-tensor hooks",
    "idle": f"no second backward had used this line's graph in its first {KEPT_PASSES} passes, so "
    "its large tensors were no longer copied",
    "checkpoint": "a checkpoint computes its forward pass again, and cannot be given old values",
    "context": "a tensor that is stored on `ctx`, and not with `save_for_backward`, cannot be "
    "given its old values",
    "hooks": "saved-tensor hooks hold this tensor, so it cannot be given its old values",
    "double backward": "with `create_graph=True`, this tensor cannot be given its old values",
    "reshaped": "the tensor was also reshaped in place, so its old values cannot be put back",
    "unseen": "the check did not see the tensor being kept, or the write coming, so it has no copy",
}


def lending_notes(trace: Trace, home: str) -> list[str]:
    lending = trace.lending
    if lending is None:
        return []
    if not lending.is_supported:
        return [_UNSUPPORTED]
    notes = []
    if any(failure.is_passed for failure in trace.failures):
        notes += [_still_to_fix(trace), *_costs(lending, home)]
    if lending.wrong_by:
        notes.append(f"The run went on with a wrong gradient: {_REASONS[lending.wrong_by]}.")
    elif any(bad_write.kind == "silent-write" for bad_write in trace.bad_writes):
        notes.append("The run went on with a wrong gradient, which old values cannot mend.")
    if lending.stopped_by:
        notes.append(f"PyTorch raised after all: {_REASONS[lending.stopped_by]}.")
    elif trace.error and any(bad_write.message == trace.error for bad_write in trace.bad_writes):
        notes.append("The run ended where PyTorch refuses a write, which no copy can get past.")
    return notes


def _still_to_fix(trace: Trace) -> str:
    otherwise = "PyTorch raises" if trace.has_passed_errors else "the gradient is wrong"
    return (
        "Backward was given the values that it needed, so the run went on. "
        f"The code still has to be fixed: on its own, {otherwise}."
    )


def _costs(lending: Lending, home: str) -> list[str]:
    costs = []
    if lending.copied_bytes:
        costs.append(f"The copies of old values came to {in_bytes(lending.copied_bytes)} in all.")
    if lending.keeping:
        lines = listed(list(dict.fromkeys(line_words(site, home) for site in lending.keeping)))
        costs.append(
            f"Each graph of {lines} was kept until no variable held it, or until that line had "
            f"run {KEPT_PASSES} more times."
        )
    return costs
