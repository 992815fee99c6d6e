"""Findings of the light check, which knows the writes but not who saved what, or any values."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.diagnose.findings.layers import in_place_layer_marks
from inplace_magic.diagnose.findings.reuse import BACKWARD_FREES, reuse_finding
from inplace_magic.diagnose.findings.stale import unexplained_finding, version_words
from inplace_magic.diagnose.findings.stale_marks import MARKED_LINES, node_to_mark, write_label
from inplace_magic.diagnose.names import Names, operation_name
from inplace_magic.diagnose.overwrites import Overwrite, Pair, find_overwrites
from inplace_magic.diagnose.places import caller_marks, line_words, mark, operation_places
from inplace_magic.model.events import BackwardFailure
from inplace_magic.model.timeline import Scope, Write
from inplace_magic.report import Finding, Mark
from inplace_magic.words import quoted

BLIND_SPOT = (
    "The light check looks only when PyTorch raises. It does not see wrong gradients that raise "
    "nothing, as after a write through `.data` or NumPy."
)
ADVICE = (
    "Run this again under the full check, without `--light` or `light=True`. It adds the other "
    "lines that have a part in the error, the table and a rewrite."
)
_UNREADABLE = (
    "The light check cannot read the inputs that a checkpoint saved, what a write through a view "
    "saved, as in `x[i] *= y`, or what a C++ extension saved."
)
_UNSEEN = (
    "The light check does not see writes from before it began, in compiled code or in a C++ "
    "extension, nor `resize_`, `set_` and those to an optimizer's own state."
)


def findings(
    failure: BackwardFailure, names: Names, home: str
) -> Iterator[tuple[Finding, Overwrite | BackwardFailure]]:
    if failure.raised == "freed":
        finding = reuse_finding(failure, home)
        finding.notes = [BACKWARD_FREES]
        yield finding, failure
    elif not failure.stale:
        yield unexplained_finding(failure, _UNREADABLE), failure
    for overwrite in find_overwrites(failure):
        yield _stale_finding(overwrite, names, home), overwrite


def _stale_finding(overwrite: Overwrite, names: Names, home: str) -> Finding:
    writes = ((write.visit.site, write.library) for write in overwrite.writes_by_line)
    return Finding(
        kind="saved-modified",
        severity="error",
        message=_headline(overwrite.lead, overwrite.failure.scope, names, home),
        writes=operation_places(writes),
        marks=_marks(overwrite, names),
        notes=_notes(overwrite),
    )


def _marks(overwrite: Overwrite, names: Names) -> list[Mark]:
    failure, writes = overwrite.failure, overwrite.writes_by_line[:MARKED_LINES]
    marks = [_write_mark(write, failure.scope, names) for write in writes]
    if failure.backward and failure.backward.visit.site.line:
        marks.append(mark(failure.backward.visit.site, "backward", "fails"))
    if overwrite.lead.writes:
        first = overwrite.lead.writes[0]
        marks += [*in_place_layer_marks(first.library, names.trace), *caller_marks(first.visit)]
    return marks


def _notes(overwrite: Overwrite) -> list[str]:
    stale = overwrite.lead.stale
    notes = [
        f"An operation that PyTorch calls `{operation_name(stale.node)}` keeps this tensor, of "
        f"shape {list(stale.layout.shape)}, to compute a gradient later. "
        + version_words(overwrite)
    ]
    if not all(pair.writes for pair in overwrite.pairs):
        notes.append(_UNSEEN)
    return notes


def _headline(lead: Pair, scope: Scope, names: Names, home: str) -> str:
    stale = lead.stale
    if not lead.writes:
        saved = quoted(names.of_memory(stale.memory, scope))
        return f"a write that was not seen changed {saved}, which backward still needs"
    write = lead.writes[0]
    writer = line_words(write.visit.site, home)
    written = _written_name(write, scope, names)
    aliases = scope.aliases(stale.memory)
    # The written and the saved tensor may be different parts of one, or a tensor and its view.
    if all(name.path != written or tensor.layout == stale.layout for name, tensor in aliases):
        return f"{writer} writes in place to {quoted(written)}, which backward still needs"
    exact = (f"`{name.path}`, a view" for name, tensor in aliases if tensor.layout == stale.layout)
    saved = next(exact, "a view")
    return f"{writer} writes in place to `{written}`, and backward still needs {saved} of it"


def _written_name(write: Write, scope: Scope, names: Names) -> str | None:
    return names.of_write(write, write.scope or scope)


def _write_mark(write: Write, scope: Scope, names: Names) -> Mark:
    node = node_to_mark(write, names)
    label = write_label(write, node, write.scope or scope, names)
    return mark(write.visit.site, "write", label, node)
