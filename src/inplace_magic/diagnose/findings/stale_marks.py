"""The labels under the code in a finding about a saved tensor that was written to."""

from __future__ import annotations

import ast
import math

from inplace_magic.diagnose.names import Names, library_phrase, operation_name
from inplace_magic.diagnose.overwrites import (
    PAIRS_EXAMINED,
    SHAPE_ONLY,
    Overwrite,
    Pair,
    first_of_each,
    line_of,
)
from inplace_magic.diagnose.places import (
    caller_marks,
    iteration_words,
    loop_between,
    mark,
    quoted,
)
from inplace_magic.diagnose.regions import may_overlap
from inplace_magic.diagnose.views import view_marks
from inplace_magic.model.events import BackwardFailure, Save, View, Write
from inplace_magic.report import Mark
from inplace_magic.source import expressions

MARKED_LINES = 4
_BILINEAR = ("mul", "matmul", "dot", "linear")


def stale_marks(overwrite: Overwrite, lead: Pair, chain: list[View], names: Names) -> list[Mark]:
    events: list[Save | Write] = [*lead.writes[:1], *filter(None, [lead.stale.save])]
    calls = (call for event in events for call in caller_marks(event.visit))
    exports = _export_marks(overwrite.failure, lead)
    # An array is no view with a version counter, though `.numpy()` dispatches one.
    arrays = {(export.file, export.line, export.end) for export in exports}
    return [
        *(view for view in view_marks(chain) if (view.file, view.line, view.end) not in arrays),
        *exports,
        *_save_marks(overwrite, names),
        *_write_marks(overwrite, names),
        *_backward_marks(overwrite),
        *first_of_each(((call.line, call.start), call) for call in calls),
    ]


def _export_marks(failure: BackwardFailure, pair: Pair) -> list[Mark]:
    visit = failure.exported.get(pair.stale.memory)
    if visit and visit.site.line and any(write.route == "numpy" for write in pair.writes):
        return [mark(visit.site, "view", "tensor and array share this memory: nothing is copied")]
    return []


def _save_marks(overwrite: Overwrite, names: Names) -> list[Mark]:
    by_line = first_of_each(
        ((line_of(save.visit.site), names.of_save(save, overwrite.failure.scope)), (save, pair))
        for pair in overwrite.pairs[:PAIRS_EXAMINED]
        if (save := pair.stale.save) and save.visit.site.line
    )
    marks: dict[object, Mark] = {}
    for save, pair in by_line:
        operands = names.saved_operands(save) if not names.is_result(save) else []
        node = operands[0] if operands else None
        # By the time of backward, the name that it had when it was written may be gone.
        scopes = filter(None, [overwrite.failure.scope, *(write.scope for write in pair.writes)])
        name = next(filter(None, (names.of_save(save, scope) for scope in scopes)), None)
        label = _save_label(save, names, "this" if operands else quoted(name))
        label += iteration_words(save.visit, pair.writes[0].visit if pair.writes else None)
        if operands and (other := _gradient_of(save, names)):
            label += f", for the gradient of `{other}`"
        marks.setdefault(node or save.visit.site.node, mark(save.visit.site, "save", label, node))
    return list(marks.values())[:MARKED_LINES]


def _save_label(save: Save, names: Names, what: str) -> str:
    example = names.example(save)
    library = example.library if example and example.memory == save.memory else save.library
    saver = library_phrase(library) if library and library.module else operation_name(save.node)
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


def _write_marks(overwrite: Overwrite, names: Names) -> list[Mark]:
    marks = []
    for write in first_of_each((line_of(w.visit.site), w) for w in overwrite.writes)[:MARKED_LINES]:
        pair = next(pair for pair in overwrite.pairs if write in pair.writes)
        library = write.library
        node = None if library and library.module else names.written_node(write)
        if write.operation == "accumulate":
            label = "adds to this `.grad` in place"
        elif write.operation == "hook":
            label = "something that ran during this backward pass wrote it"
        elif library and (library.module or node is None):
            name = quoted(names.of_memory(write.memory, overwrite.failure.scope), "it")
            label = f"{library_phrase(library)} writes {name} in place with `{write.operation}`"
        else:
            label = "changes only the shape, in place" if write.operation in SHAPE_ONLY else ""
        label = label or "written in place"
        label += iteration_words(write.visit, pair.stale.save.visit if pair.stale.save else None)
        facts = _write_facts(overwrite, pair, write)
        label += f": {', '.join(facts)}" if facts else ""
        marks.append(mark(write.visit.site, "write", label, node))
    return marks


def _write_facts(overwrite: Overwrite, pair: Pair, write: Write) -> list[str]:
    statement = write.visit.site.statement
    own = [write]
    if isinstance(statement, ast.AugAssign):  # `x[i] += y` writes, then stores the result back
        own = [other for other in pair.writes if other.visit.site.statement is statement]
    version = own[-1].version + own[-1].bumps
    facts = [] if overwrite.is_silent else [f"version {write.version} → {version}"]
    if len(pair.writes) == len(own) and (count := pair.stale.changed_count):
        total = math.prod(pair.stale.layout.shape)
        share = f"{count:,} of {total:,}" if count < total else f"all {total:,}"
        words = f"{share} saved values replaced" if total > 1 else "saved value replaced"
        later = (w for w in overwrite.failure.writes[write.memory] if w.time > own[-1].time)
        is_repeated = any(may_overlap(w.layout, pair.stale.layout) for w in later)
        facts.append(words + " by this and later writes" * is_repeated)
    return facts


def _backward_marks(overwrite: Overwrite) -> list[Mark]:
    backward = overwrite.failure.backward
    if backward is None or not backward.visit.site.line:
        return []
    label = "used the new values" if overwrite.is_silent else "needs the old values"
    if not overwrite.is_silent and not any(
        pair.stale.changed is not False for pair in overwrite.pairs
    ):
        label = "finds the version changed, and raises"
    if overwrite.writes and loop_between(overwrite.writes[0].visit, backward.visit):
        label += iteration_words(backward.visit, overwrite.writes[0].visit)
    return [mark(backward.visit.site, "backward", label)]
