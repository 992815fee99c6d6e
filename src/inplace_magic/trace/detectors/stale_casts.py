"""Finds weights that `autocast` went on using in their old cast after they were written to."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.model.events import BadWrite
from inplace_magic.model.torch_errors import STALE_CAST
from inplace_magic.source.expressions import called_name
from inplace_magic.torch_compat.torch_api import is_inside_autocast
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.recorder import Recorder

_TYPED_CASTS = ("to", "type", "type_as", "half", "bfloat16", "float", "double", "cpu", "cuda")


def stale_casts(recorder: Recorder, graph: Graph) -> Iterator[BadWrite]:
    """Each cast in `graph` that was made before a write to its leaf, and was used after it."""
    written = recorder.writes.under_autocast
    if not written:
        return
    for cast in (node for node in graph.running if type(node).__name__ == "ToCopyBackward0"):
        leaf = getattr(cast.next_functions[0][0], "variable", None)
        memory = None if leaf is None else recorder.ledger.known_memory(leaf)
        if memory is None or memory.serial not in written:
            continue
        (number, write), maker = written[memory.serial], recorder.maker_of(cast)
        last_use = max((user._sequence_nr() for user in graph.parents.get(cast, ())), default=0)
        is_typed = maker is not None and called_name(maker.site.node) in _TYPED_CASTS
        if cast._sequence_nr() < number <= last_use and not is_typed:
            bad_write = BadWrite.by(write, STALE_CAST)
            bad_write.origin = maker
            yield bad_write
    if not is_inside_autocast():
        written.clear()
