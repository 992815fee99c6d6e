"""The one wrapper of the function through which `backward` and `grad` start PyTorch's engine."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from inplace_magic.model.timeline import Backward, Visit
from inplace_magic.torch_compat.patching import Function, wrapped
from inplace_magic.torch_compat.torch_api import C, hide_from_compiler
from inplace_magic.trace.graph import Graph


class BackwardCall:
    """One call of the engine, with names for its arguments."""

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType | None
    ) -> None:
        self._args = args
        self._kwargs = kwargs
        self._is_keeping = False
        self.frame = frame
        self.thread = this_thread()
        self.is_nested: bool = C._current_graph_task_id() != -1  # as in a reentrant checkpoint
        self.outputs: Sequence[Any] = args[0] if args else ()
        self.inputs: Sequence[Any] = args[4] if len(args) > 4 else ()

    @property
    def retains(self) -> bool:
        return bool(self._args[2])

    @property
    def accumulates(self) -> bool:
        """`backward` adds to `.grad`, while `autograd.grad` returns the gradients."""
        return bool(self._kwargs["accumulate_grad"])

    def keep_graph(self) -> None:
        """Have the engine retain the graph. `retains` still says what the caller asked for."""
        self._is_keeping = True

    def start(self, engine: Function) -> Any:
        args = (*self._args[:2], True, *self._args[3:]) if self._is_keeping else self._args
        return engine(*args, **self._kwargs)

    def graph(self) -> Graph:
        return Graph(self.outputs, self.inputs, self.accumulates)

    def event(self, visit: Visit, time: int) -> Backward:
        is_restricted, creates_graph = bool(self.inputs), bool(self._args[3])
        return Backward(visit, time, self.retains, is_restricted, self.accumulates, creates_graph)


Run = Callable[[], Any]  # runs the backward pass, and returns what the engine returns
Around = Callable[[BackwardCall, Run], Any]

_lock = threading.RLock()
_arounds: list[Around] = []  # oldest first
_patch = ExitStack()


def this_thread() -> tuple[int, int]:
    """Identify the running thread. A forked process has another, though its `ident` is the same."""
    return os.getpid(), threading.get_ident()


@contextmanager
def wrapping_backward(around: Around) -> Iterator[None]:
    """Pass every thread's backward calls through `around`, outside all that were added earlier."""
    hide_from_compiler(around.__code__, callees_too=False)
    try:
        with _lock:
            _arounds.append(around)
            if len(_arounds) == 1:
                _patch.enter_context(wrapped(torch.autograd, "_engine_run_backward", _wrap_engine))
        yield
    finally:
        with _lock:
            if around in _arounds:
                _arounds.remove(around)
            if not _arounds:
                _patch.close()


def nested_in(arounds: Iterable[Around], call: BackwardCall, run: Run) -> Run:
    """Wrap `run` in each of `arounds`, so that the last is outermost."""
    for around in arounds:
        run = functools.partial(around, call, run)
    return run


def _wrap_engine(original: Function) -> Function:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        call = BackwardCall(args, kwargs, sys._getframe().f_back)
        return nested_in(tuple(_arounds), call, functools.partial(call.start, original))()

    for helper in (BackwardCall.__init__, nested_in):
        hide_from_compiler(helper.__code__, callees_too=True)
    hide_from_compiler(BackwardCall.start.__code__, callees_too=False)
    return run_backward


def _renew_lock() -> None:
    """Another thread may have held the lock when the process forked."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
