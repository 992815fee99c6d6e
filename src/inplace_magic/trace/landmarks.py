"""Marks some frames of a deep stack, so that each operator reads only the frames below a mark.

While a function runs, all its callers stand still. But its frame can be neither held, which would
keep its variables alive, nor known again by its address, which the next call may get. So the frame
holds the mark, in `f_trace`, which Python leaves unused unless a trace function is set.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from types import FrameType
from typing import Any

FramePosition = tuple[FrameType, int]  # a frame, and the instruction it is at

SPACING = 8
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(slots=True)
class Landmark:
    """A landmark remembers the callers of the frame that holds it, as one stack has seen them."""

    stack: object
    callers: list[FramePosition]
    level: object  # that the stack made for the innermost of them

    is_idle = True  # as a trace function it reads no variables: see `local_variables`

    def __call__(self, *event: object) -> None:
        """Ignore an event. A debugger that wants this frame's events replaces the landmark."""


def can_be_marked(frame: FrameType) -> bool:
    """Tell whether the place is free, and the frame will always have the same callers."""
    return frame.f_trace is None and not frame.f_code.co_flags & _RESUMABLE


def landmark_on(frame: FrameType, stack: object) -> Landmark | None:
    mark: Any = frame.f_trace
    return mark if type(mark) is Landmark and mark.stack is stack else None
