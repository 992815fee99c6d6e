"""Findings about saved tensors that were written to: `saved-modified` and `silent-write`."""

from __future__ import annotations

import math
import re

from inplace_magic.diagnose import regions
from inplace_magic.diagnose.faults import Fault, Pair, first_of_each, line_of
from inplace_magic.diagnose.names import Names, library_phrase, operation_name
from inplace_magic.diagnose.places import (
    caller_marks,
    iteration_words,
    line_words,
    listed_code,
    loop_between,
    mark,
    places,
    quoted,
)
from inplace_magic.diagnose.views import view_chain, view_marks
from inplace_magic.report import Finding, Mark, MemoryMap
from inplace_magic.source import expressions
from inplace_magic.trace.events import Incident, Layout, Save, Stale, View, Write

MARKED_LINES = 4
_PAIRS_EXAMINED = 200
SHAPE_ONLY = frozenset(
    {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"}
)
_SCATTERED = re.compile(r"_?index|masked|scatter|put_|embedding|tri[lu]_|fill_diagonal")
_BILINEAR = ("mul", "matmul", "dot", "linear")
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


def stale_finding(fault: Fault, names: Names, home: str) -> Finding:
    incident = fault.incident
    lead = next((pair for pair in fault.pairs if pair.writes), fault.pairs[0])
    happened = incident.backward is not None or incident.raised is not None
    finding = Finding(
        "silent-write" if fault.is_silent else "saved-modified",
        "error" if happened else "warning",
        _headline(fault, lead, names, home),
        places(write.visit.site for write in fault.writes),
        places(save.visit.site for save in fault.saves),
    )
    chain = _chain(incident, lead)
    finding.marks = [
        *view_marks(chain),
        *_export_marks(incident, lead),
        *_save_marks(fault, names),
        *_write_marks(fault, names),
        *_backward_marks(fault),
    ]
    events: list[Save | Write] = [*lead.writes[:1], *filter(None, [lead.stale.save])]
    calls = (call for event in events for call in caller_marks(event.visit))
    finding.marks += first_of_each(((call.line, call.start), call) for call in calls)
    finding.notes = _notes(fault, lead, names)
    finding.memory = _memory_map(fault, lead, chain)
    return finding


def unexplained_finding(incident: Incident) -> Finding:
    """PyTorch raised, but the tensor is in no graph that could be read."""
    finding = Finding(
        "saved-modified", "error", "a saved tensor was modified, but the write was not seen"
    )
    if incident.backward:
        finding.marks = [mark(incident.backward.visit.site, "backward", "raised the error")]
    finding.notes = [
        "PyTorch says: " + incident.message.partition("operation: ")[2].partition(" Hint:")[0],
        "The tensor was saved or written where the check cannot look: in another thread, in "
        "compiled code or in a C++ extension.",
    ]
    return finding


def _is_elsewhere(pair: Pair) -> bool:
    """The writes went to other elements than the saved ones."""
    overlaps = (regions.may_overlap(w.layout, pair.stale.layout) for w in pair.writes)
    return bool(pair.writes) and not pair.stale.changed and not any(overlaps)


def _saved_name(stale: Stale, names: Names, incident: Incident) -> str | None:
    if stale.save:
        return names.of_save(stale.save, incident.scope)
    return names.of_memory(stale.memory, incident.scope)


def _headline(fault: Fault, lead: Pair, names: Names, home: str) -> str:
    save, incident = lead.stale.save, fault.incident
    saved = quoted(_saved_name(lead.stale, names, incident))
    saver = line_words(save.visit.site, home) if save else "code that was not checked"
    if not lead.writes:
        return f"{saved} was modified after {saver} saved it, but the write was not seen"
    write = lead.writes[0]
    writer = line_words(write.visit.site, home)
    if save and line_of(save.visit.site) == line_of(write.visit.site):
        saver = "the same line"
    if _is_elsewhere(lead):
        whole = quoted(names.of_write(write, incident.scope))
        return f"{writer} writes to {whole}, and {saver} saved another part of it for backward"
    if "(" in saved and (written := names.of_write(write, incident.scope)):
        saved = quoted(written)  # a variable says more than the call that made or viewed it
    verb = "reshapes" if write.operation in SHAPE_ONLY else "overwrites"
    if fault.is_silent:
        use = "needs" if save and save.keeper == "checkpoint" else "saved"
        return f"wrong gradient: {writer} changes {saved}, which {saver} {use} for backward"
    return f"{writer} {verb} {saved}, which {saver} saved for backward"


def _chain(incident: Incident, pair: Pair) -> list[View]:
    views = incident.views.get(pair.stale.memory, [])
    events: list[Save | Write] = [*filter(None, [pair.stale.save]), *pair.writes[:1]]
    return [v for e in events for v in view_chain(views, e.identity, e.layout, e.time)]


def _export_marks(incident: Incident, pair: Pair) -> list[Mark]:
    visit = incident.exported.get(pair.stale.memory)
    if visit and visit.site.line and any(write.route == "numpy" for write in pair.writes):
        return [mark(visit.site, "view", "tensor and array share this memory: nothing is copied")]
    return []


def _save_marks(fault: Fault, names: Names) -> list[Mark]:
    by_line = first_of_each(
        ((line_of(save.visit.site), names.of_save(save, fault.incident.scope)), (save, pair))
        for pair in fault.pairs[:_PAIRS_EXAMINED]
        if (save := pair.stale.save) and save.visit.site.line
    )
    marks: dict[object, Mark] = {}
    for save, pair in by_line:
        operands = names.saved_operands(save) if not names.is_result(save) else []
        node = operands[0] if operands else None
        label = _save_label(save, names, fault.incident, is_operand=bool(operands))
        label += iteration_words(save.visit, pair.writes[0].visit if pair.writes else None)
        if operands and (other := _gradient_of(save, names)):
            label += f", for the gradient of `{other}`"
        marks.setdefault(node or save.visit.site.node, mark(save.visit.site, "save", label, node))
    return list(marks.values())[:MARKED_LINES]


def _save_label(save: Save, names: Names, incident: Incident, *, is_operand: bool) -> str:
    example = names.example(save)
    library = example.library if example and example.memory == save.memory else save.library
    saver = library_phrase(library) if library and library.module else operation_name(save.node)
    what = "this" if is_operand else quoted(names.of_save(save, incident.scope))
    if save.keeper == "ctx":
        return f"{saver} keeps {what} as `ctx.{save.slot}`"
    if save.keeper == "checkpoint":
        return f"reads {what} inside a checkpoint"
    if save.keeper == "checkpoint-input":
        return f"the checkpoint saves {what if what != 'a tensor' else 'its input'}"
    return (
        f"{saver} saves {'its result' if names.is_result(save) else what} at version {save.version}"
    )


def _gradient_of(save: Save, names: Names) -> str | None:
    """A product keeps each factor for the sake of the other."""
    example = names.example(save)
    if example is None or example.library or operation_name(save.node) not in _BILINEAR:
        return None
    site, saved = example.visit.site, names.saved_operands(save)
    values = ((n, names.value(example.visit, n)) for n in expressions.operands(site.node))
    others = [(node, value) for node, value in values if value and node not in saved]
    if len(others) == 1 and others[0][1].requires_grad:
        return site.document.brief(others[0][0])
    return None


def _write_marks(fault: Fault, names: Names) -> list[Mark]:
    marks = []
    for write in first_of_each((line_of(w.visit.site), w) for w in fault.writes)[:MARKED_LINES]:
        pair = next(pair for pair in fault.pairs if write in pair.writes)
        library = write.library
        node = None if library and library.module else names.written_node(write)
        if write.operation == "accumulate":
            label = "adds to this `.grad` in place"
        elif write.operation == "hook":
            label = "something that ran during this backward pass wrote it"
        elif library and (library.module or node is None):
            name = quoted(names.of_memory(write.memory, fault.incident.scope), "it")
            label = f"{library_phrase(library)} writes {name} in place with `{write.operation}`"
        else:
            label = "changes only the shape, in place" if write.operation in SHAPE_ONLY else ""
        label = label or "written in place"
        label += iteration_words(write.visit, pair.stale.save.visit if pair.stale.save else None)
        facts = (
            [] if fault.is_silent else [f"version {write.version} → {write.version + write.bumps}"]
        )
        if len(pair.writes) == 1 and (count := pair.stale.changed_count):
            total = math.prod(pair.stale.layout.shape)
            share = f"{count:,} of {total:,}" if count < total else f"all {total:,}"
            facts.append(f"{share} saved values replaced" if total > 1 else "saved value replaced")
        label += f": {', '.join(facts)}" if facts else ""
        marks.append(mark(write.visit.site, "write", label, node))
    return marks


def _backward_marks(fault: Fault) -> list[Mark]:
    backward = fault.incident.backward
    if backward is None or not backward.visit.site.line:
        return []
    label = "used the new values" if fault.is_silent else "needs the old values"
    if not fault.is_silent and not any(pair.stale.changed is not False for pair in fault.pairs):
        label = "finds the version changed, and raises"
    if fault.writes and loop_between(fault.writes[0].visit, backward.visit):
        label += iteration_words(backward.visit, fault.writes[0].visit)
    return [mark(backward.visit.site, "backward", label)]


def _notes(fault: Fault, lead: Pair, names: Names) -> list[str]:
    incident, save = fault.incident, lead.stale.save
    notes = []
    if fault.is_silent:
        reason = _UNCHECKED.get(save.keeper if save else "")
        if reason is None and lead.writes:
            reason = _UNCOUNTED[lead.writes[0].route]
        because = f": {reason}" if reason else ""
        notes.append(f"The gradient is wrong, and PyTorch will not raise{because}.")
    elif lead.writes:
        notes.append(_values_note(fault))
    if incident.backward is None and incident.raised is None:
        notes.append("No backward has run yet. One that goes through this result will fail.")
    if not all(pair.writes for pair in fault.pairs):
        notes.append(
            "The write was not seen, so no line is blamed for it. It happened in a cell that was "
            "not checked, in another thread, in compiled code or in a C++ extension."
            + (" A NumPy write is also missed under a debugger." if fault.is_silent else "")
        )
    if not all(pair.stale.save for pair in fault.pairs):
        stale = next(pair.stale for pair in fault.pairs if not pair.stale.save)
        notes.append(
            f"{operation_name(stale.node)} saved it at version {stale.saved_version} and it is now "
            f"at {stale.version}, but that forward pass was not observed. Run it under the check "
            "too (`%autograd_check on` checks every cell) to see the rest."
        )
    if len(fault.pairs) > 1:
        found = (_saved_name(p.stale, names, incident) for p in fault.pairs[:_PAIRS_EXAMINED])
        known = [name for name in dict.fromkeys(found) if name]
        which = f", in {listed_code(known)}" if known else ""
        notes.append(f"{len(fault.pairs):,} saves are affected{which}.")
    if incident.count > 1:
        notes.append(f"This happened in {incident.count:,} backward passes.")
    return notes


def _values_note(fault: Fault) -> str:
    counter = "A tensor's version counts the in-place writes to it"
    if any(pair.stale.changed for pair in fault.pairs):
        return f"Saving makes no copy, so the values really were overwritten. {counter}."
    if all(_is_elsewhere(pair) for pair in fault.pairs[:_PAIRS_EXAMINED]):
        return (
            f"The saved values are intact; only the version counter is shared. {counter} or to "
            "any of its views, and PyTorch checks only that count."
        )
    if all(pair.stale.changed is False for pair in fault.pairs):
        return f"The saved values are still the same. {counter}; PyTorch checks only that count."
    return f"{counter}, and PyTorch refuses a saved tensor whose count has moved."


def _memory_map(fault: Fault, pair: Pair, chain: list[View]) -> MemoryMap | None:
    incident = fault.incident
    stale, saved_at = pair.stale, pair.stale.save.time if pair.stale.save else 0
    writes = [w for w in incident.writes.get(stale.memory, []) if w.time > saved_at]
    # With these, the target tensor is not the set of elements that were written.
    if not pair.writes or any(
        w.operation in SHAPE_ONLY
        or w.route in ("numpy", "assignment")
        or _SCATTERED.match(w.operation)
        for w in writes
    ):
        return None
    wholes: list[tuple[str | None, Layout]] = [
        (name.path, tensor.layout)
        for scope in (pair.writes[0].scope, incident.scope)
        for name, tensor in (scope.aliases(stale.memory) if scope else ())
    ]
    wholes += [(None, view.source.layout) for view in chain]
    if not wholes:
        return None
    name, base = max(wholes, key=lambda whole: whole[1].end - whole[1].offset)
    written = list({write.layout for write in writes})
    saved = list({p.stale.layout for p in fault.pairs if p.writes[:1] == pair.writes[:1]})
    return regions.draw(name or "the shared memory", base, saved, written)
