"""Names the blind spot when the user's code is handed to another thread or process."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import Pool, ThreadPool
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from inplace_magic.source.registry import SOURCES
from inplace_magic.torch_compat.patching import Patch, wrapped
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import noting

_noting = functools.partial(noting, reads_slots=False)


def patches() -> Iterator[Patch]:
    yield wrapped(threading.Thread, "start", _noting(_note_thread))
    yield wrapped(BaseProcess, "start", _noting(_note_process))
    for executor in (ThreadPoolExecutor, ProcessPoolExecutor):
        yield wrapped(executor, "submit", _noting(_note_task))
    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        yield wrapped(Pool, name, _noting(_note_task))
    yield wrapped(ProcessPoolExecutor, "map", _noting(_note_task))  # it submits a wrapper


def _note_thread(recorder: Recorder, frame: FrameType, thread: Any) -> None:
    # A `Timer` keeps its task in `function`, and a subclass may override `run`.
    task = vars(thread).get("_target") or vars(thread).get("function") or thread.run
    if _is_users(task, frame):
        _note(recorder, "thread")


def _note_process(recorder: Recorder, frame: FrameType, process: Any) -> None:
    attributes = vars(process)
    # `torch.multiprocessing.spawn` passes the user's function first among the arguments.
    tasks = (attributes.get("_target"), process.run, *attributes.get("_args", ())[:1])
    if any(map(_is_users, tasks)):
        _note(recorder, "process")


def _note_task(recorder: Recorder, frame: FrameType, pool: Any, task: Any = None, *_: Any) -> None:
    if _is_users(task, frame):
        uses_threads = isinstance(pool, ThreadPoolExecutor | ThreadPool)
        _note(recorder, "thread" if uses_threads else "process")


def _is_users(task: Any, caller: FrameType | None = None) -> bool:
    """Tell whether a task is the user's code. A built-in has none, and counts as its caller's."""
    function = getattr(task, "func", task)  # as in a `functools.partial`
    code = getattr(function, "__code__", caller and caller.f_code)
    return code is not None and SOURCES.document(code.co_filename) is not None


def _note(recorder: Recorder, reason: str) -> None:
    recorder.note_unseen(reason)
    recorder.announce(lambda listener: listener.before_unseen(reason))
