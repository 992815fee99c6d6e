"""Findings about saved tensors that were written to: `saved-modified` and `silent-write`."""

from __future__ import annotations

from inplace_magic.diagnose import regions
from inplace_magic.diagnose.findings.memory_map import memory_map
from inplace_magic.diagnose.findings.stale_marks import stale_marks
from inplace_magic.diagnose.names import Names, operation_name
from inplace_magic.diagnose.overwrites import (
    PAIRS_EXAMINED,
    SHAPE_ONLY,
    Overwrite,
    Pair,
    line_of,
)
from inplace_magic.diagnose.places import (
    line_words,
    listed_code,
    mark,
    operation_places,
    quoted,
)
from inplace_magic.diagnose.views import view_chain
from inplace_magic.model.events import BackwardFailure, Save, Stale, View, Write
from inplace_magic.report import Finding

_UNCOUNTED = {
    "alias": "the write went through an alias with its own version counter, such as `.data`",
    "assignment": "assigning to `.data` does not move the version counter",
    "numpy": "NumPy writes to shared memory do not move the version counter",
    "fused": "fused optimizers do not move the version counter",
    "statistics": "updates of running statistics do not move the version counter",
    "uncounted": "this operation does not move the version counter",
    "counted": "the version counter was set back after the write",
}
_UNCHECKED = {
    "ctx": "it checks tensors given to `ctx.save_for_backward`, not attributes of `ctx`",
    "hooks": "saved-tensor hooks, such as `save_on_cpu`, switch its check off",
    "checkpoint": "a checkpoint runs its forward again during backward, on whatever is there then",
}


def stale_finding(overwrite: Overwrite, names: Names, home: str) -> Finding:
    failure = overwrite.failure
    lead = next((pair for pair in overwrite.pairs if pair.writes), overwrite.pairs[0])
    happened = failure.backward is not None or failure.raised is not None
    finding = Finding(
        "silent-write" if overwrite.is_silent else "saved-modified",
        "error" if happened else "warning",
        _headline(overwrite, lead, names, home),
        operation_places((write.visit.site, write.library) for write in overwrite.writes),
        operation_places((s.visit.site, (names.example(s) or s).library) for s in overwrite.saves),
    )
    chain = _chain(failure, lead)
    finding.marks = stale_marks(overwrite, lead, chain, names)
    finding.notes = _notes(overwrite, lead, names)
    finding.memory = memory_map(overwrite, lead, chain)
    return finding


def unexplained_finding(failure: BackwardFailure) -> Finding:
    """PyTorch raised, but the tensor is in no graph that could be read."""
    finding = Finding(
        "saved-modified", "error", "a saved tensor was modified, but the write was not seen"
    )
    if failure.backward:
        finding.marks = [mark(failure.backward.visit.site, "backward", "raised the error")]
    finding.notes = [
        "PyTorch says: " + failure.message.partition("operation: ")[2].partition(" Hint:")[0],
        "The tensor was saved or written where the check cannot look: in another thread, in "
        "compiled code or in a C++ extension. If it is compiled code, run the check once without "
        "`torch.compile`.",
    ]
    return finding


def _is_elsewhere(pair: Pair) -> bool:
    """The writes went to other elements than the saved ones."""
    overlaps = (regions.may_overlap(w.layout, pair.stale.layout) for w in pair.writes)
    return bool(pair.writes) and not pair.stale.changed and not any(overlaps)


def _saved_name(stale: Stale, names: Names, failure: BackwardFailure) -> str | None:
    if stale.save:
        return names.of_save(stale.save, failure.scope)
    return names.of_memory(stale.memory, failure.scope)


def _headline(overwrite: Overwrite, lead: Pair, names: Names, home: str) -> str:
    save, failure = lead.stale.save, overwrite.failure
    name = _saved_name(lead.stale, names, failure)
    saved = quoted(name)
    saver = line_words(save.visit.site, home) if save else "code that was not checked"
    if not lead.writes:
        return f"{saved} was modified after {saver} saved it, but the write was not seen"
    write = lead.writes[0]
    writer = line_words(write.visit.site, home)
    if save and line_of(save.visit.site) == line_of(write.visit.site):
        saver = "the same line"
    if _is_elsewhere(lead):
        whole = quoted(names.of_write(write, failure.scope))
        return f"{writer} writes to {whole}, and {saver} saved another part of it for backward"
    # A variable says more than the call that made or viewed it.
    holder = names.of_memory(write.memory, write.scope or failure.scope)
    known = [each for each in (name, names.of_write(write, failure.scope), holder) if each]
    saved = quoted(min(known, key=lambda each: "(" in each, default=None))
    verb = "reshapes" if write.operation in SHAPE_ONLY else "overwrites"
    if overwrite.is_silent:
        use = "needs" if save and save.keeper == "checkpoint" else "saved"
        return f"wrong gradient: {writer} changes {saved}, which {saver} {use} for backward"
    return f"{writer} {verb} {saved}, which {saver} saved for backward"


def _chain(failure: BackwardFailure, pair: Pair) -> list[View]:
    views = failure.views.get(pair.stale.memory, [])
    events: list[Save | Write] = [*filter(None, [pair.stale.save]), *pair.writes[:1]]
    return [v for e in events for v in view_chain(views, e.identity, e.layout, e.time)]


def _notes(overwrite: Overwrite, lead: Pair, names: Names) -> list[str]:
    failure, save = overwrite.failure, lead.stale.save
    notes = []
    if overwrite.is_silent:
        reason = _UNCHECKED.get(save.keeper if save else "")
        if reason is None and lead.writes:
            reason = _UNCOUNTED[lead.writes[0].route]
        because = f": {reason}" if reason else ""
        notes.append(f"The gradient is wrong, and PyTorch will not raise{because}.")
    elif lead.writes:
        notes.append(_values_note(overwrite))
    if failure.backward is None and failure.raised is None:
        notes.append("No backward has run yet. One that goes through this result will fail.")
    if not all(pair.writes for pair in overwrite.pairs):
        notes.append(
            "The write was not seen, so no line is blamed for it. It happened in a cell that was "
            "not checked, in another thread, in compiled code or in a C++ extension."
            + (" A NumPy write is also missed under a debugger." if overwrite.is_silent else "")
        )
    if not all(pair.stale.save for pair in overwrite.pairs):
        stale = next(pair.stale for pair in overwrite.pairs if not pair.stale.save)
        notes.append(
            f"{operation_name(stale.node)} saved it at version {stale.saved_version} and it is now "
            f"at {stale.version}, but the check could not tell on which line. If that ran in an "
            "earlier cell, check that cell too: `%autograd_check on` checks every cell."
        )
    if len(overwrite.pairs) > 1:
        found = (_saved_name(p.stale, names, failure) for p in overwrite.pairs[:PAIRS_EXAMINED])
        known = [name for name in dict.fromkeys(found) if name]
        which = f", in {listed_code(known)}" if known else ""
        notes.append(f"{len(overwrite.pairs):,} saves are affected{which}.")
    if failure.count > 1:
        notes.append(f"This happened in {failure.count:,} backward passes.")
    return notes


def _values_note(overwrite: Overwrite) -> str:
    counter = "A tensor's version counts the in-place writes to it"
    if any(pair.stale.changed for pair in overwrite.pairs):
        return f"Saving makes no copy, so the values really were overwritten. {counter}."
    if all(_is_elsewhere(pair) for pair in overwrite.pairs[:PAIRS_EXAMINED]):
        return (
            f"The saved values are intact; only the version counter is shared. {counter} or to "
            "any of its views, and PyTorch checks only that count."
        )
    if all(pair.stale.changed is False for pair in overwrite.pairs):
        return f"The saved values are still the same. {counter}; PyTorch checks only that count."
    return f"{counter}, and PyTorch refuses a saved tensor whose count has moved."
