"""Finds the tensor behind an in-place error in code that was not checked, from its traceback."""

from __future__ import annotations

import ast
import itertools
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from torch import Tensor

from inplace_magic.model.torch_errors import refused_kind
from inplace_magic.source import expressions
from inplace_magic.source.live_objects import is_a
from inplace_magic.source.registry import SOURCES
from inplace_magic.source.variables import Survey, local_variables
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.torch_api import message_of, storage_of, unobserved
from inplace_magic.trace.graph import Graph


@dataclass(frozen=True)
class WrittenTensor:
    name: str | None  # the user's
    shape: tuple[int, ...] | None = None
    node: str | None = None  # that saved it
    is_result: bool = False


def find_written_tensor(error: BaseException) -> WrittenTensor:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in frames if SOURCES.document(frame.f_code.co_filename)]
    if not own:
        return WrittenTensor(None)
    if refused_kind(message_of(error)):
        return WrittenTensor(_written_at(error, own[-1]))
    with unobserved():
        for node, slot, tensor in _stale_slots(frames[-1], message_of(error)):
            name = _name_of(tensor, own)
            return WrittenTensor(name, tuple(tensor.shape), node, slot.startswith("result"))
    return WrittenTensor(None)


def _name_of(tensor: Tensor, frames: list[FrameType]) -> str | None:
    """Find a variable in the tensor's storage, among the globals and then from the inside out."""
    storage = storage_of(tensor)
    if storage is None:
        return None
    for variables in (frames[-1].f_globals, *map(local_variables, reversed(frames))):
        for path, _, value in Survey(variables).found:
            if is_a(value, Tensor) and storage_of(value) is storage:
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
    target = expressions.write_target(document.node_at(*position), SOURCES.torch_names(document))
    parts = expressions.chain(target)
    return next((document.brief(p) for p in parts if not isinstance(p, ast.Subscript)), None)


def _stale_slots(engine_frame: FrameType, message: str) -> Iterator[tuple[str, str, Tensor]]:
    """Yield the saved tensors for which PyTorch raises this very `message`."""
    roots = local_variables(engine_frame).get("t_outputs", ())
    for node in Graph(roots, (), accumulates=True).nodes:
        for name, value, slot in nodes.saved_values(node):
            if slot.unpack_hook is None:
                try:
                    getattr(node, "saved_tensors" if nodes.is_custom(node) else f"_saved_{name}")
                except RuntimeError as error:
                    if str(error).partition(" Hint")[0] in message:
                        yield type(node).__name__, name, value
