"""The tensor behind an in-place error in code that was not checked, read from its traceback."""

from __future__ import annotations

import ast
import itertools
import traceback
from collections.abc import Iterator
from types import FrameType

from torch import Tensor

from inplace_magic.source import expressions
from inplace_magic.source.registry import SOURCES
from inplace_magic.source.variables import Survey, is_a, local_variables
from inplace_magic.torch_errors import MODIFIED, refused_kind
from inplace_magic.trace import nodes
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.torch_api import message_of, storage_of, unobserved


def name_of_culprit(error: BaseException) -> str | None:
    """None where the user has no name for it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in frames if SOURCES.document(frame.f_code.co_filename)]
    if own and refused_kind(message_of(error)):
        return _written_at(error, own[-1])
    if not own or MODIFIED not in message_of(error):
        return None
    with unobserved():
        stale = [storage_of(tensor) for tensor in _stale_tensors(frames[-1], message_of(error))]
        for variables in (own[-1].f_globals, *map(local_variables, reversed(own))):
            for path, _, value in Survey(variables).found:
                if is_a(value, Tensor) and any(
                    s is not None and s is storage_of(value) for s in stale
                ):
                    return path
    return None


def _written_at(error: BaseException, frame: FrameType) -> str | None:
    document = SOURCES.document_of(frame.f_code)
    entry = error.__traceback__
    while entry is not None and entry.tb_frame is not frame:
        entry = entry.tb_next
    if entry is None or document is None:
        return None
    position = next(itertools.islice(frame.f_code.co_positions(), entry.tb_lasti // 2, None))
    parts = expressions.chain(expressions.write_target(document.node_at(*position)))
    return next((document.brief(p) for p in parts if not isinstance(p, ast.Subscript)), None)


def _stale_tensors(engine_frame: FrameType, message: str) -> Iterator[Tensor]:
    """Those of which PyTorch says just what it said in the error."""
    roots = local_variables(engine_frame).get("t_outputs", ())
    for node in Graph(roots, (), accumulates=True).nodes:
        for name, value, slot in nodes.saved_values(node):
            if slot.unpack_hook is None:
                try:
                    getattr(node, "saved_tensors" if nodes.is_custom(node) else f"_saved_{name}")
                except RuntimeError as refusal:
                    if str(refusal).partition(" Hint")[0] in message:
                        yield value
