"""The labels under the code in a finding about a saved tensor that was written to."""

from __future__ import annotations

import ast
from collections.abc import Hashable

from inplace_magic.diagnose.findings.layers import in_place_layer_marks
from inplace_magic.diagnose.grouping import first_of_each
from inplace_magic.diagnose.names import Names, layer_phrase, operation_name
from inplace_magic.diagnose.operations import is_output, saving_operation
from inplace_magic.diagnose.overwrites import PAIRS_EXAMINED, SHAPE_ONLY, Overwrite, Pair
from inplace_magic.diagnose.places import caller_marks, iteration_words, line_of, loop_between, mark
from inplace_magic.diagnose.views import view_marks
from inplace_magic.model.events import BackwardFailure
from inplace_magic.model.timeline import Save, Scope, View, Write
from inplace_magic.report import Mark
from inplace_magic.source import expressions
from inplace_magic.words import quoted

MARKED_LINES = 4
_PURPOSE = ", to compute a gradient later"
_BILINEAR = ("mul", "matmul", "dot", "linear")


def stale_marks(overwrite: Overwrite, chain: list[View], names: Names) -> list[Mark]:
    lead = overwrite.lead
    events: list[Save | Write] = [*lead.writes[:1], *filter(None, [lead.stale.save])]
    visits = [event.visit for event in events]
    backward = overwrite.failure.backward
    if backward and not backward.visit.site.document.is_cell:
        visits.append(backward.visit)
    calls = (call for visit in visits for call in caller_marks(visit, visits))
    exports = _export_marks(overwrite.failure, lead)
    # An array is no view with a version counter, though `.numpy()` dispatches one.
    arrays = {(export.file, export.line, export.end) for export in exports}
    return [
        *(view for view in view_marks(chain) if (view.file, view.line, view.end) not in arrays),
        *exports,
        *(
            mark
            for write in lead.writes[:1]
            for mark in in_place_layer_marks(write.library, names.trace)
        ),
        *_save_marks(overwrite, names),
        *(
            _write_mark(overwrite, write, names)
            for write in overwrite.writes_by_line[:MARKED_LINES]
        ),
        *_backward_marks(overwrite),
        *first_of_each(calls, key=lambda call: (call.line, call.start)),
    ]


def _export_marks(failure: BackwardFailure, pair: Pair) -> list[Mark]:
    visit = failure.exported.get(pair.stale.memory)
    if visit and visit.site.line and any(write.route == "numpy" for write in pair.writes):
        return [mark(visit.site, "view", "tensor and array share this memory: nothing is copied")]
    return []


def _save_marks(overwrite: Overwrite, names: Names) -> list[Mark]:
    scope = overwrite.failure.scope
    marks: dict[ast.AST | None, Mark] = {}
    for save, pair in _distinct_saves(overwrite, names):
        site = save.visit.site
        operands = [] if names.is_result(save) else names.saved_operands(save)
        node = operands[0] if operands else None
        what = "this" if node else quoted(_name_at_any_time(save, pair, scope, names))
        label = _save_label(save, what, names)
        if pair.writes and loop_between(save.visit, pair.writes[0].visit):
            label += iteration_words(save.visit, pair.writes[0].visit)
        other = _other_factor(save, names) if node else None
        label += f", to compute the gradient of `{other}` later" if other else _PURPOSE
        marks.setdefault(node or site.node, mark(site, "save", label, node))
    return list(marks.values())[:MARKED_LINES]


def _distinct_saves(overwrite: Overwrite, names: Names) -> list[tuple[Save, Pair]]:
    """Return the first save of each name on each line."""
    first: dict[Hashable, tuple[Save, Pair]] = {}
    for pair in overwrite.pairs[:PAIRS_EXAMINED]:
        if (save := pair.stale.save) and save.visit.site.line:
            name = names.of_save(save, overwrite.failure.scope)
            first.setdefault((line_of(save.visit.site), name), (save, pair))
    return list(first.values())


def _name_at_any_time(save: Save, pair: Pair, at_failure: Scope, names: Names) -> str | None:
    # By the time of backward, the name that the tensor had when it was written may be gone.
    for scope in (at_failure, *(write.scope for write in pair.writes)):
        if scope and (name := names.of_save(save, scope)):
            return name
    return None


def _save_label(save: Save, what: str, names: Names) -> str:
    example = names.example(save)
    saver = saving_operation(example if example and example.memory == save.memory else save)
    match save.keeper:
        case "ctx":
            return f"`{operation_name(save.node)}` keeps {what} as `ctx.{save.slot}`"
        case "checkpoint":
            return f"the checkpoint reads {what} again"
        case "checkpoint-input":
            return f"the checkpoint keeps {'its input' if what == 'a tensor' else what}"
    if is_output(save, names):
        return f"{saver} keeps its output"
    if what == "a tensor" and save.slot == "result":
        return f"{saver} keeps the output of its `{operation_name(save.node)}`"
    return f"{saver} keeps {what}"


def _other_factor(save: Save, names: Names) -> str | None:
    """Return the factor of a product for whose gradient the saved factor is kept."""
    example = names.example(save)
    if example is None or example.library or operation_name(save.node) not in _BILINEAR:
        return None
    site, saved = example.visit.site, names.saved_operands(save)
    others = [
        (node, value)
        for node in expressions.operands(site.node)
        if node not in saved and (value := names.value(example.visit, node))
    ]
    match others:
        case [(node, value)] if value.requires_grad:
            return site.document.brief(node)
    return None


def node_to_mark(write: Write, names: Names) -> ast.expr | None:
    """Return the written part of the line, or None if a layer wrote and the whole call is meant."""
    return None if write.library and write.library.module else names.written_node(write)


def _write_mark(overwrite: Overwrite, write: Write, names: Names) -> Mark:
    save = next(pair for pair in overwrite.pairs if write in pair.writes).stale.save
    node = node_to_mark(write, names)
    label = write_label(write, node, overwrite.failure.scope, names)
    label += iteration_words(write.visit, save.visit if save else None)
    return mark(write.visit.site, "write", label, node)


def write_label(write: Write, node: ast.expr | None, scope: Scope, names: Names) -> str:
    if write.operation == "accumulate":
        return "adds to this `.grad` in place"
    if write.operation == "hook":
        return "something that ran during this backward pass wrote it"
    if node is None:
        name = quoted(names.of_memory(write.memory, scope), "it")
        return f"{layer_phrase(write.library) or ''} overwrites {name} in place".lstrip()
    if write.operation in SHAPE_ONLY:
        return "changes only the shape, in place"
    return "written in place"


def _backward_marks(overwrite: Overwrite) -> list[Mark]:
    backward = overwrite.failure.backward
    if backward is None or not backward.visit.site.line:
        return []
    is_passed = overwrite.failure.is_passed
    fails = "would fail" if is_passed else "fails"
    if overwrite.is_silent:
        label = "would use the new values" if is_passed else "used the new values"
    elif all(pair.stale.changed is False for pair in overwrite.pairs):
        label = f"notices the write, and {fails}"
    else:
        label = f"needs the old values, and {fails}"
    if overwrite.writes and loop_between(overwrite.writes[0].visit, backward.visit):
        label += iteration_words(backward.visit, overwrite.writes[0].visit)
    return [mark(backward.visit.site, "backward", label)]
