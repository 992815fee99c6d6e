"""What to do, in words, where no rewrite is certain."""

from __future__ import annotations

from inplace_magic.diagnose.faults import Fault
from inplace_magic.diagnose.places import line_words
from inplace_magic.diagnose.summary import Cause
from inplace_magic.events import BackwardFailure
from inplace_magic.report import Finding
from inplace_magic.rewrite.old_graphs import repeating_loop
from inplace_magic.rewrite.steps import is_update

_OLD_GRAPH = (
    "Something still holds the graph of an earlier backward. If it is state carried between "
    "iterations, `.detach()` it after each backward. If it is a list of earlier results, clear it. "
    "If it should be trained, compute it again after each step."
)
_BY_KIND = {
    "leaf-write": "If this is an update or initialisation, do it inside `with torch.no_grad():`. "
    "If it is part of the forward pass, compute a new tensor under a new name, and leave the leaf.",
    "view-write": "If the whole tensor must see the write, make the view by plain indexing with "
    "grad mode on. If not, write to a `.clone()` of the view.",
    "overlap-write": "Use `repeat`, or `.clone()` the tensor after `expand`. If source and "
    "target overlap, `.clone()` the source.",
    "out-argument": "Drop `out=` and assign the result.",
    "inference-write": "Write to a `.clone()`, move the write inside `inference_mode`, or make the "
    "tensor under `no_grad` instead.",
}
_BY_KEEPER = {
    "checkpoint": "Run backward before this write, or pass a `.clone()` of the tensor into the "
    "checkpoint as an argument. A clone inside it does not help: it is made again during backward.",
    "ctx": "Keep a `.clone()` on `ctx`, or use `ctx.save_for_backward` so that PyTorch checks it.",
}


def advise(finding: Finding, cause: Cause, home: str) -> str | None:
    if isinstance(cause, BackwardFailure):
        return _OLD_GRAPH if cause.raised == "freed" else None
    if not isinstance(cause, Fault):
        return _BY_KIND[finding.kind]
    if repeating_loop(cause.failure):
        return _OLD_GRAPH
    if is_update(cause):
        return (
            "Run every backward that needs the old weights before the step, with `inputs=` so that "
            "each loss reaches only its own parameters; or run the forward again after the step."
        )
    keeper = cause.saves[0].keeper if cause.saves else ""
    return _BY_KEEPER.get(keeper) or _around_the_write(cause, home)


def _around_the_write(fault: Fault, home: str) -> str:
    first = "Run backward before the write"
    if fault.writes:
        first += f" on {line_words(fault.writes[0].visit.site, home)}"
    if any(t.is_parameter and t.memory in fault.memories for _, t in fault.failure.scope.tensors):
        return f"{first}, or run the forward pass after it if that should see the new weights."
    return f"{first}, or write to a `.clone()` if nothing else has to see the change."
