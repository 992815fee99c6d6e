"""Keeps account of the backward lines that have a share in one leaf's `.grad`."""

from __future__ import annotations

import ctypes
import functools
import operator
import weakref
from collections import deque
from dataclasses import dataclass
from types import CodeType
from typing import Any

from inplace_magic.model.flow import Leaf, Line, Outcome
from inplace_magic.trace.ledger import Memory

# `sys._getframe` must not be called from C: while a function's variables die, Python 3.12 and 3.13
# would hand out the placeholder that stands for its caller in C, and crash.
_this_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_running_frame = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)(
    ("PyThreadState_GetFrame", ctypes.pythonapi)
)
# Each item is the code and the instruction that is running when the item is taken.
_HERE = map(operator.attrgetter("f_code", "f_lasti"), map(_running_frame, iter(_this_thread, None)))


@dataclass(slots=True, eq=False)
class Source:
    """A source is a backward line, with the time at which a step last used a gradient from it."""

    outcomes: dict[Leaf, Outcome]
    served_at: int = 0


@dataclass(slots=True, eq=False)
class Share:
    """A share is what one source has added to a `.grad` since that was last used or cleared."""

    outcome: Outcome
    since: int
    is_left_over: bool = False


class Account:
    """An account lists the shares in one leaf's `.grad` that no step has used yet.

    It holds neither the leaf nor the gradient, only a weak reference to the gradient's storage.
    """

    def __init__(self, leaf: Leaf, memory: Memory) -> None:
        self.leaf = leaf
        self.memory = memory  # of the leaf
        self.shares: dict[Source, Share] = {}
        self.version = 0  # of the leaf, at the latest backward pass
        self.added_at = 0
        self.read_at = 0  # 0 unless the gradient was read after the latest backward pass
        self.size = 0
        self.storage: weakref.ref[Any] | None = None  # None while a pass is filling it
        self.dropped_at: deque[tuple[CodeType, int]] = deque(maxlen=1)
        # `p.grad = None` runs no operator, but the storage dies on that line. The callback is
        # made of C functions: one in Python could swallow a KeyboardInterrupt.
        self._note_drop = functools.partial(next, map(self.dropped_at.append, _HERE))

    @property
    def was_seen_written(self) -> bool:
        """Tell whether the tracer has seen a write to the leaf since the latest backward pass."""
        return bool(self.memory.writers_since(self.added_at))

    def watch(self, storage: Any, size: int) -> None:
        self.storage, self.size = weakref.ref(storage, self._note_drop), size
        self.dropped_at.clear()

    def meet_loss(self, source: Source) -> None:
        """Mark the shares of other lines whose own step has come and gone without this leaf."""
        for other, share in self.shares.items():
            if other is not source and other.served_at > share.since:
                share.is_left_over = True

    def read(self, line: Line, time: int) -> None:
        self.read_at = self.read_at or time
        for share in self.shares.values():
            share.outcome.read_by = share.outcome.read_by or line

    def use(self, line: Line | None, time: int) -> None:
        for source, share in self.shares.items():
            source.served_at = time
            share.outcome.is_left_over |= share.is_left_over
            if line not in share.outcome.used_by:
                share.outcome.used_by.append(line)
        self.shares.clear()

    def clear(self, line: Line | None) -> None:
        for share in self.shares.values():
            if line not in share.outcome.cleared_by:
                share.outcome.cleared_by.append(line)
        self.shares.clear()
