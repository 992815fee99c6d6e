"""Findings about saved tensors that were written to: `saved-modified` and `silent-write`."""

from __future__ import annotations

from inplace_magic.diagnose.findings.memory_map import memory_map
from inplace_magic.diagnose.findings.reuse import carried_notes
from inplace_magic.diagnose.findings.stale_marks import stale_marks
from inplace_magic.diagnose.findings.wrappers import wrapper_notes
from inplace_magic.diagnose.names import Names, operation_name
from inplace_magic.diagnose.operations import (
    is_input,
    is_output,
    saving_operation,
    writing_operation,
)
from inplace_magic.diagnose.overwrites import PAIRS_EXAMINED, SHAPE_ONLY, Overwrite, Pair
from inplace_magic.diagnose.places import line_of, line_words, loop_between, mark, operation_places
from inplace_magic.diagnose.regions import may_overlap
from inplace_magic.diagnose.views import view_chain
from inplace_magic.model.events import BackwardFailure, Stale
from inplace_magic.model.timeline import Save, Scope, View, Write
from inplace_magic.report import Finding
from inplace_magic.words import listed_code, quoted

_UNREADABLE = (
    "The tensor was saved or written where the check cannot look: in another thread, in compiled "
    "code or in a C++ extension. If it is compiled code, run the check once without "
    "`torch.compile`."
)
_ONLY_IF_BACKWARD = (
    "This matters only if you call backward on a result of that computation, which would then "
    "fail. If you only look at the values, as with predictions, you can ignore it."
)
# PyTorch misses a write either for the route that it takes, or for who keeps the saved tensor.
_UNCOUNTED = {
    "alias": "it does not notice a write through `.data` or a like alias",
    "assignment": "it does not notice an assignment to `.data`",
    "numpy": "it does not notice writes through NumPy",
    "fused": "it does not notice the writes of a fused optimizer",
    "statistics": "it does not notice updates of running statistics",
    "uncounted": "it does not notice the writes of this operation",
    "counted": "its count of writes to the tensor was set back afterwards",
}
_UNCHECKED = {
    "ctx": "it checks tensors given to `ctx.save_for_backward`, not attributes of `ctx`",
    "hooks": "saved-tensor hooks, such as `save_on_cpu`, switch its check off",
    "checkpoint": "a checkpoint runs its forward again during backward, on whatever is there then",
}


def stale_finding(overwrite: Overwrite, names: Names, home: str) -> Finding:
    chain = _views_of_save_and_write(overwrite)
    writes = ((write.visit.site, write.library) for write in overwrite.writes)
    saves = ((save.visit.site, (names.example(save) or save).library) for save in overwrite.saves)
    return Finding(
        kind="silent-write" if overwrite.is_silent else "saved-modified",
        severity="error" if _has_happened(overwrite.failure) else "warning",
        message=_headline(overwrite, names, home),
        writes=operation_places(writes),
        saves=operation_places(saves),
        marks=stale_marks(overwrite, chain, names),
        notes=_notes(overwrite, names),
        memory=memory_map(overwrite, chain),
    )


def unexplained_finding(failure: BackwardFailure, reason: str = _UNREADABLE) -> Finding:
    """Report PyTorch's error about a tensor that is in no graph that could be read."""
    message = "a write that was not seen changed a tensor that backward still needs"
    details = failure.message.partition("operation: ")[2].partition(" Hint:")[0]
    finding = Finding(
        "saved-modified", "error", message, notes=[f"PyTorch says: {details}", reason]
    )
    if failure.backward:
        finding.marks = [mark(failure.backward.visit.site, "backward", "raised the error")]
    return finding


def _has_happened(failure: BackwardFailure) -> bool:
    return failure.backward is not None or failure.raised is not None


def _views_of_save_and_write(overwrite: Overwrite) -> list[View]:
    lead = overwrite.lead
    views = overwrite.failure.views.get(lead.stale.memory, [])
    events: list[Save | Write] = [*filter(None, [lead.stale.save]), *lead.writes[:1]]
    chains = (view_chain(views, event.identity, event.layout, event.time) for event in events)
    return [view for chain in chains for view in chain]


def _is_written_elsewhere(pair: Pair) -> bool:
    """Return whether the writes went to other elements than the saved ones."""
    overlaps = (may_overlap(write.layout, pair.stale.layout) for write in pair.writes)
    return bool(pair.writes) and not pair.stale.changed and not any(overlaps)


def _saved_name(stale: Stale, scope: Scope, names: Names) -> str | None:
    return names.of_save(stale.save, scope) if stale.save else names.of_memory(stale.memory, scope)


def _headline(overwrite: Overwrite, names: Names, home: str) -> str:
    lead, scope = overwrite.lead, overwrite.failure.scope
    needs = "backward still needs" if _has_happened(overwrite.failure) else "a backward would need"
    if not lead.writes:
        saved = quoted(_saved_name(lead.stale, scope, names))
        return f"a write that was not seen changed {saved}, which {needs}{_for_line(lead, home)}"
    write = lead.writes[0]
    writer, for_line = _writer_words(write, home), _for_line(lead, home)
    if _is_written_elsewhere(lead):
        whole = quoted(names.of_write(write, scope))
        return f"{writer} writes to {whole}, and {needs} another part of it{for_line}"
    saved = _saved_words(lead, scope, names)
    if overwrite.is_silent:
        return f"wrong gradient: {writer} changes {saved}, which {needs}{for_line}"
    verb = "reshapes" if write.operation in SHAPE_ONLY else "overwrites"
    return f"{writer} {verb} {saved}, which {needs}{for_line}"


def _writer_words(write: Write, home: str) -> str:
    """Name the writing line. For a layer, name that, since one line may call a hundred of them."""
    return (
        writing_operation(write) if _in_place_layer(write) else line_words(write.visit.site, home)
    )


def _in_place_layer(write: Write) -> bool:
    return bool(write.library and write.library.module and write.library.module.in_place)


def _for_line(pair: Pair, home: str) -> str:
    save = pair.stale.save
    if save is None:
        return " for code that was not checked"
    if pair.writes:
        write = pair.writes[0]
        if line_of(save.visit.site) == line_of(write.visit.site):
            return ""
        if not _in_place_layer(write):  # the headline has just named that source
            home = write.visit.site.document.name
    return f" for {line_words(save.visit.site, home)}"


def _saved_words(pair: Pair, scope: Scope, names: Names) -> str:
    """Name the saved tensor by a variable, or else by the layer or operation that kept it."""
    name = _plainest_name(pair.stale, pair.writes[0], scope, names)
    save = pair.stale.save and (names.example(pair.stale.save) or pair.stale.save)
    if save is None or (name and "(" not in name):
        return quoted(name)
    layer = save.library.module if save.library else None
    saver = f"`{layer.kind}`" if layer else saving_operation(save)
    if is_output(save, names):
        return f"the output of {saver}"
    return quoted(name, f"{'the input of' if is_input(save, names) else 'a tensor in'} {saver}")


def _plainest_name(stale: Stale, write: Write, scope: Scope, names: Names) -> str | None:
    """Prefer a variable, which says more than the call that made or viewed the tensor."""
    candidates = (
        _saved_name(stale, scope, names),
        names.of_write(write, scope),
        names.of_memory(write.memory, write.scope or scope),
    )
    return min(filter(None, candidates), key=lambda name: "(" in name, default=None)


def _notes(overwrite: Overwrite, names: Names) -> list[str]:
    failure = overwrite.failure
    notes = []
    if overwrite.is_silent:
        notes.append(_silence_note(overwrite))
    elif overwrite.lead.writes:
        notes.append(_values_note(overwrite))
    if not _has_happened(failure):
        notes.append(_ONLY_IF_BACKWARD)
    notes += wrapper_notes(write.library for write in overwrite.writes)
    notes += _unseen_notes(overwrite)
    notes += _extent_notes(overwrite, names)
    if overwrite.count > 1:
        notes.append(f"This happened in {overwrite.count:,} backward passes.")
    if _reaches_earlier_iteration(failure):
        notes += carried_notes(failure)
    return notes


def _silence_note(overwrite: Overwrite) -> str:
    pair, save = overwrite.lead, overwrite.lead.stale.save
    wrong = "would be wrong" if overwrite.failure.is_passed else "is wrong"
    words = f"The gradient {wrong}, and PyTorch will not raise"
    if save and save.keeper in _UNCHECKED:
        return f"{words}: {_UNCHECKED[save.keeper]}."
    if pair.writes:
        return f"{words}: {_UNCOUNTED[pair.writes[0].route]}."
    return f"{words}."


def _unseen_notes(overwrite: Overwrite) -> list[str]:
    """Admit to each write and each save whose line the check could not find."""
    notes = []
    if not all(pair.writes for pair in overwrite.pairs):
        note = (
            "The write was not seen, so no line is blamed for it. It happened in a cell that was "
            "not checked, in another thread, in compiled code or in a C++ extension."
        )
        if overwrite.is_silent:
            note += " A NumPy write is also missed under a debugger."
        notes.append(note)
    if stale := next((pair.stale for pair in overwrite.pairs if not pair.stale.save), None):
        notes.append(
            f"`{operation_name(stale.node)}` keeps it, to compute a gradient later, but the check "
            "could not tell on which line. If that ran in an earlier cell, check that cell too: "
            "`%autograd_check on` checks every cell."
        )
    return notes


def _extent_notes(overwrite: Overwrite, names: Names) -> list[str]:
    scope = overwrite.failure.scope
    found = (_saved_name(pair.stale, scope, names) for pair in overwrite.pairs[:PAIRS_EXAMINED])
    known = dict.fromkeys(filter(None, found))
    return [f"This affects {listed_code(known)}."] if len(known) > 1 else []


def _reaches_earlier_iteration(failure: BackwardFailure) -> bool:
    if failure.backward is None:
        return False
    return any(loop_between(join.used_by.visit, failure.backward.visit) for join in failure.joins)


def _values_note(overwrite: Overwrite) -> str:
    versions = version_words(overwrite)
    if any(pair.stale.changed for pair in overwrite.pairs):
        return f"Keeping a tensor makes no copy, so the old values are gone. {versions}"
    if all(_is_written_elsewhere(pair) for pair in overwrite.pairs[:PAIRS_EXAMINED]):
        return (
            "The part that was kept is intact, but PyTorch fails after a write to any part of a "
            f"tensor. {versions}"
        )
    if all(pair.stale.changed is False for pair in overwrite.pairs):
        return f"PyTorch fails after any write, even if, as here, no number changed. {versions}"
    return f"Keeping a tensor makes no copy, so PyTorch fails after any write to it. {versions}"


def version_words(overwrite: Overwrite) -> str:
    """Explain the numbers in PyTorch's message, which in a loop are those of the last pass."""
    stales = [pair.stale for pair in overwrite.pairs]
    quoted_by_torch = (
        stale
        for stale in stales
        if f"version {stale.version}; expected version {stale.saved_version} "
        in overwrite.failure.message
    )
    stale = next(quoted_by_torch, overwrite.lead.stale)
    return (
        "The tensor's version, PyTorch's count of in-place writes to it, went from "
        f"{stale.saved_version} to {stale.version}."
    )
