"""Findings of the light check, which knows the writes but not who saved what, or any values."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.diagnose.findings.reuse import reuse_finding
from inplace_magic.diagnose.findings.stale import unexplained_finding
from inplace_magic.diagnose.findings.stale_marks import MARKED_LINES
from inplace_magic.diagnose.names import Names, library_phrase, operation_name
from inplace_magic.diagnose.overwrites import (
    Overwrite,
    Pair,
    find_overwrites,
    first_of_each,
    line_of,
)
from inplace_magic.diagnose.places import caller_marks, line_words, mark, operation_places, quoted
from inplace_magic.model.events import BackwardFailure, Scope, Write
from inplace_magic.report import Finding, Mark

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
        finding.notes = ["Each backward frees the saved tensors of all that it goes through."]
        yield finding, failure
    elif not failure.stale:
        finding = unexplained_finding(failure)
        finding.notes[1:] = [_UNREADABLE]
        yield finding, failure
    yield from (
        (_stale_finding(overwrite, names, home), overwrite)
        for overwrite in find_overwrites(failure)
    )


def _stale_finding(overwrite: Overwrite, names: Names, home: str) -> Finding:
    failure = overwrite.failure
    lead = next((pair for pair in overwrite.pairs if pair.writes), overwrite.pairs[0])
    writes = first_of_each((line_of(write.visit.site), write) for write in overwrite.writes)
    finding = Finding(
        "saved-modified",
        "error",
        _headline(lead, failure.scope, names, home),
        operation_places((write.visit.site, write.library) for write in writes),
    )
    finding.marks = [_write_mark(write, failure.scope, names) for write in writes[:MARKED_LINES]]
    if failure.backward and failure.backward.visit.site.line:
        finding.marks.append(mark(failure.backward.visit.site, "backward", "raises the error"))
    finding.marks += caller_marks(lead.writes[0].visit) if lead.writes else []
    stale = lead.stale
    finding.notes = [
        f"{operation_name(stale.node)} saved a tensor of shape {list(stale.layout.shape)} at "
        f"version {stale.saved_version}, and it is now at {stale.version}. A tensor's version "
        "counts the in-place writes to it or to any of its views."
    ]
    if not all(pair.writes for pair in overwrite.pairs):
        finding.notes.append(_UNSEEN)
    if len(overwrite.pairs) > 1:
        finding.notes.append(f"{len(overwrite.pairs):,} saves are affected.")
    return finding


def _headline(lead: Pair, scope: Scope, names: Names, home: str) -> str:
    stale = lead.stale
    saver = operation_name(stale.node)
    if not lead.writes:
        saved = quoted(names.of_memory(stale.memory, scope))
        return f"{saved} was modified after {saver} saved it, but the write was not seen"
    write = lead.writes[0]
    writer = line_words(write.visit.site, home)
    written = _written_name(write, scope, names)
    aliases = scope.aliases(stale.memory)
    # The two may be different parts of one tensor, or a tensor and its view.
    if all(name.path != written or tensor.layout == stale.layout for name, tensor in aliases):
        return f"{writer} writes in place to {quoted(written)}, which {saver} needs for backward"
    exact = (f"`{name.path}`, a view" for name, tensor in aliases if tensor.layout == stale.layout)
    saved = next(exact, "a view")
    return f"{writer} writes in place to `{written}` after {saver} saved {saved} of the same memory"


def _written_name(write: Write, scope: Scope, names: Names) -> str | None:
    return names.of_write(write, write.scope or scope)


def _write_mark(write: Write, scope: Scope, names: Names) -> Mark:
    library = write.library
    node = None if library and library.module else names.written_node(write)
    label = "written in place"
    if node is None:
        name = quoted(_written_name(write, scope, names), "it")
        writer = library_phrase(library) or "this"
        label = f"{writer} writes {name} in place with `{write.operation}`"
    label += f": version {write.version} → {write.version + 1}"
    return mark(write.visit.site, "write", label, node)
