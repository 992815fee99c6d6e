"""Logs, for each live storage, the latest write from each place in the user's code.

That is enough to tell who wrote since a version was saved, and it does not grow with the number of
steps. The log outlives a check, so that cells can be joined. It keeps no tensor's memory alive.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from types import CodeType, FrameType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inplace_magic.model.timeline import Library
from inplace_magic.source.registry import is_installed, is_top_level
from inplace_magic.source.variables import local_variables
from inplace_magic.torch_compat.torch_api import storage_of
from inplace_magic.trace.ledger import counter_of, is_counter_of
from inplace_magic.trace.scopes import Scopes, frames_below

Path = list[tuple[CodeType, int]]  # the user's frames and their instructions, innermost first


class Entry(NamedTuple):
    """An entry is the latest write that one place made to one storage."""

    time: int
    operation: str
    version: int  # before the write
    counter: Tensor
    path: Path
    library: Library | None
    variable: str | None  # that held the tensor, in a frame that may be gone when it is needed


class _Memory(weakref.ref[Any]):
    """A memory refers weakly to a storage, and holds the entries for it."""

    __slots__ = ("counter", "entries", "version")
    counter: Tensor | None  # that the latest write moved
    version: int  # to which it did
    entries: dict[tuple[int, int, str], Entry]


class Log:
    """The log holds the entries of every storage that is alive and has been written to.

    Each entry keeps the version counter that its write moved. Tensors that share a storage may
    have different counters, as `x` and `x.data` do, and only a tensor's own makes it stale.
    """

    def __init__(self) -> None:
        self._memories: dict[int, _Memory] = {}
        self._forget = self._memories.pop
        self._clock = itertools.count(1)

    def add(
        self,
        operation: str,
        targets: Sequence[Tensor],
        frame: FrameType | None,
        root: int,
        scopes: Scopes,
    ) -> None:
        """Log a write that has just been counted. The path ends at the frame whose id is `root`."""
        # This runs for every write, so its two parts are not functions of their own.
        path: Path = []
        above, writer = frame, None
        while above is not None:
            code = above.f_code
            if not is_installed(code.co_filename):
                writer = writer or above
                path.append((code, above.f_lasti))
                if id(above) == root or is_top_level(code):
                    break
            above = above.f_back
        if writer is None:
            return

        key = (id(writer.f_code), writer.f_lasti, operation)
        for tensor in targets:
            memory = self._memory(tensor)
            if memory is None or memory.counter is None:
                continue
            library = variable = None
            if writer is not frame:
                is_forward = torch.is_grad_enabled()
                if not is_forward and (earlier := memory.entries.get(key)):
                    library = earlier.library  # an optimizer's, as in the step before
                elif is_forward or tensor.requires_grad:
                    library = scopes.library(list(frames_below(frame, writer)))
                    variable = _variable(tensor, writer) if is_forward else None
            version = memory.version - 1
            memory.entries[key] = Entry(
                next(self._clock), operation, version, memory.counter, path, library, variable
            )

    def writes_to(self, tensor: Tensor) -> list[Entry]:
        """Return the writes that moved the tensor's version counter, earliest first."""
        memory = self._memories.get(id(storage_of(tensor)))
        entries = list(memory.entries.values()) if memory is not None else []
        counted = (entry for entry in entries if is_counter_of(entry.counter, tensor))
        return sorted(counted, key=lambda entry: entry.time)

    def _memory(self, tensor: Tensor) -> _Memory | None:
        """Return the memory of a tensor that has just been written, with its counter up to date."""
        storage = storage_of(tensor)
        if storage is None:
            return None
        key = id(storage)
        memory = self._memories.get(key)
        if memory is None:
            # The callback is written in C, since one in Python could swallow a KeyboardInterrupt.
            memory = _Memory(storage, MethodType(self._forget, key))
            memory.counter, memory.entries = None, {}
            self._memories[key] = memory
        counter, version = memory.counter, tensor._version
        # Unless the counter at hand has moved with this very write, the tensor has another.
        if counter is None or not counter._version == version == memory.version + 1:
            try:
                memory.counter = counter_of(tensor)
            except RuntimeError:  # nested, quantized, or a wrapper around other tensors
                memory.counter = None
        memory.version = version
        return memory


def _variable(tensor: Tensor, frame: FrameType) -> str | None:
    """Return the local variable that holds the tensor. A global can still be looked up later."""
    if not is_top_level(frame.f_code):
        for name, value in local_variables(frame).items():
            if value is tensor:
                return name
    return None


LOG = Log()
