"""Knows the code that `torch.compile` runs in place of one of the user's functions."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

import torch


def is_compiling() -> bool:
    """Tell whether this thread is inside the compiler, in any of its stages."""
    return torch._guards.TracingContext.try_get() is not None


def original_of(code: CodeType) -> CodeType | None:
    """Return the code that the compiler rewrote into `code`, if it did."""
    return _originals().get(id(code))


def _originals() -> dict[int, CodeType]:
    """Return the compiler's own table, by the id of the rewritten code, without importing it."""
    table = getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", None)
    return table.values if table else {}


def without_compiled(positions: list[tuple[FrameType, int]]) -> list[tuple[FrameType, int]]:
    """End the user's frames at the call of a compiled function, if its graph is running.

    The compiler runs a graph from the first line of the function that it rewrote, which is the
    decorator, or the line of a graph break. Neither has anything to do with what the graph does.
    """
    return up_to_compiled(positions) if positions and _runs_graph(positions[-1][0]) else positions


def up_to_compiled(positions: list[tuple[FrameType, int]]) -> list[tuple[FrameType, int]]:
    """Drop the innermost frames that the compiler has rewritten."""
    end = len(positions)
    while end > 1 and original_of(positions[end - 1][0].f_code):
        end -= 1
    return positions[:end]


def compiled_function(frames: list[FrameType]) -> str | None:
    """Name the compiled function whose graph runs in `frames`, which are listed innermost first."""
    originals = _originals()
    rewritten = [frame for frame in frames if id(frame.f_code) in originals] if originals else []
    if not rewritten or not _runs_graph(rewritten[0]):
        return None
    return originals[id(rewritten[-1].f_code)].co_qualname.rpartition("<locals>.")[2]


def _runs_graph(frame: FrameType) -> bool:
    return frame.f_lineno == frame.f_code.co_firstlineno
