"""Finds weights that `autocast` went on using in their old cast after they were written to."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.model.events import BadWrite
from inplace_magic.model.timeline import Write
from inplace_magic.model.torch_errors import STALE_CAST
from inplace_magic.source.expressions import called_name
from inplace_magic.torch_compat.nodes import Node
from inplace_magic.torch_compat.torch_api import is_inside_autocast
from inplace_magic.trace.details import Details
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import Ledger

_TYPED_CASTS = ("to", "type", "type_as", "half", "bfloat16", "float", "double", "cpu", "cuda")


def stale_casts(
    graph: Graph, written: dict[int, tuple[int, Write]], ledger: Ledger, details: Details
) -> Iterator[BadWrite]:
    """Yield each write to a leaf whose cast in `graph` was made before it and used after it.

    `written` is `WriteLog.under_autocast`. It is emptied once `autocast` has dropped its casts.
    """
    if not written:
        return
    for cast, serial in _casts_of_leaves(graph, ledger):
        if serial not in written:
            continue
        next_node, write = written[serial]
        maker = details.maker_of(cast)
        last_use = max((user._sequence_nr() for user in graph.parents.get(cast, ())), default=0)
        is_typed = maker is not None and called_name(maker.site.node) in _TYPED_CASTS
        if cast._sequence_nr() < next_node <= last_use and not is_typed:
            bad_write = BadWrite.by(write, STALE_CAST)
            bad_write.origin = maker
            yield bad_write
    if not is_inside_autocast():
        written.clear()


def _casts_of_leaves(graph: Graph, ledger: Ledger) -> Iterator[tuple[Node, int]]:
    """Yield each node that casts a leaf, with the serial number of the leaf's memory."""
    for node in graph.running:
        if type(node).__name__ == "ToCopyBackward0":
            leaf = getattr(node.next_functions[0][0], "variable", None)
            if leaf is not None and (memory := ledger.known_memory(leaf)):
                yield node, memory.serial
