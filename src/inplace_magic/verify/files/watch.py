"""Hears of each change to a file just before this thread, a newer one or a worker makes it."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from typing import Any, Literal

from inplace_magic.torch_compat.patching import Function, replaced, wrapped
from inplace_magic.torch_compat.torch_api import hide_from_compiler
from inplace_magic.verify.files.native import REPLACING, announcing_native_writes

# To "extend" keeps what the file holds. A file that is open to "update" can be written anywhere
# and at any time, also through a memory map. A "temporary" is a name that `tempfile` has picked.
# To "connect" opens a database. For "run" the path is a command line.
Action = Literal["extend", "update", "overwrite", "delete", "temporary", "connect", "run"]
Listener = Callable[[Action, str], None]

_WRITING = os.O_WRONLY | os.O_RDWR


class _Watch:
    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        # Older threads have work of their own. A thread inside the listener is ignored too.
        self.ignored = set(threading.enumerate()) - {threading.current_thread()}


_watches: list[_Watch] = []
_LASTING = ExitStack()


@contextmanager
def watching_files(listener: Listener) -> Iterator[None]:
    """Tell `listener` the absolute path of each change. If it raises, the change is not made.

    Each worker process gets a copy of the listener, which therefore has to bear pickling.
    """
    _add_audit_hook()
    watch = _Watch(listener)
    with (
        announcing_native_writes(_announce_write),
        wrapped(BaseProcess, "start", _Handover(listener).with_each_start),
    ):
        _watches.append(watch)
        try:
            yield
        finally:
            _watches.remove(watch)


def watch_until_exit(listener: Listener) -> None:
    _LASTING.enter_context(watching_files(listener))


class _Handover:
    """Unpickling this starts a watch. A worker that is not forked unpickles its `Process`."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def __reduce__(self) -> tuple[Function, tuple[Listener]]:
        return watch_until_exit, (self._listener,)

    def with_each_start(self, original: Function) -> Function:
        def start(process: BaseProcess) -> Any:
            with replaced(process, f"_file_watch_{id(self)}", self):
                return original(process)

        return start


def announce_command(command: str) -> None:
    """Announce a program that is started in a way that Python does not audit with its command."""
    _audit("os.system", (command,))


def announce_update(path: str) -> None:
    """Announce a file that may have been open since before the listener cared."""
    _announce_write(path, os.O_RDWR)


@functools.cache  # an audit hook cannot be removed, so there is one, and it idles between watches
def _add_audit_hook() -> None:
    hide_from_compiler(_audit.__code__, callees_too=True)
    sys.addaudithook(_audit)


def _announce_write(path: Any, flags: int) -> None:
    _audit("open", (path, None, flags))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watches or event not in _EVENTS:
        return
    thread = threading.current_thread()
    for watch in [w for w in _watches if thread not in w.ignored]:
        try:
            watch.ignored.add(thread)
            for action, path in _EVENTS[event](*arguments):
                watch.listener(action, path)
        finally:
            watch.ignored.discard(thread)


Changes = Iterator[tuple[Action, str]]


def _opened(path: Any, mode: object, flags: int) -> Changes:
    if flags & _WRITING and isinstance(path, str | bytes | os.PathLike):
        real = os.path.realpath(os.fsdecode(path))
        if os.path.isfile(real) or not os.path.exists(real):  # not a device or a pipe
            yield _action_of(flags), real


def _action_of(flags: int) -> Action:
    if flags & REPLACING == REPLACING:
        return "overwrite"
    return "extend" if flags & os.O_APPEND and not flags & os.O_TRUNC else "update"


def _connected(database: Any) -> Changes:
    if database not in (":memory:", ""):
        yield from (("connect", path) for _, path in _opened(database, "r+", os.O_RDWR))


def _removed(path: Any, folder: int | None) -> Changes:
    yield "delete", _entry(path, folder)


def _removed_tree(path: Any, folder: int | None) -> Changes:
    return (("delete", entry) for entry in _tree(_entry(path, folder)))


def _renamed(old: Any, new: Any, old_folder: int, new_folder: int) -> Changes:
    source, target = _entry(old, old_folder), _entry(new, new_folder)
    for entry in _tree(source):
        yield "delete", entry
        yield "overwrite", target + entry.removeprefix(source)


def _made(path: Any, folder: int) -> Changes:
    if not os.path.lexists(entry := _entry(path, folder)):
        yield "extend", entry


def _linked(old: Any, new: Any, old_folder: int, new_folder: int) -> Changes:
    """Count the old file as changed too, since a write through the new name would reach it."""
    yield "extend", _entry(old, old_folder)
    yield from _made(new, new_folder)


def _started(command: Any) -> Changes:
    words = command if isinstance(command, list | tuple) else [command]
    yield "run", " ".join(map(os.fsdecode, words))


def _entry(path: Any, folder: int | None = None) -> str:
    """Return the absolute path of the name itself, even if it is a link.

    `folder` is a descriptor that a relative path starts from.
    """
    start = f"/dev/fd/{folder}" if folder is not None and folder >= 0 else ""
    parent, name = os.path.split(os.path.join(start, os.fsdecode(path)).rstrip(os.sep))
    return os.path.join(os.path.realpath(parent), name)


def _tree(top: str) -> Iterator[str]:
    yield top
    for folder, folders, files in () if os.path.islink(top) else os.walk(top):
        yield from (os.path.join(folder, name) for name in (*folders, *files))


_EVENTS: dict[str, Callable[..., Iterable[tuple[Action, str]]]] = {
    "open": _opened,
    "os.truncate": lambda path, _: _opened(path, "w", REPLACING),
    "_winapi.CopyFile2": lambda _, path, __: _opened(path, "w", REPLACING),  # `shutil.copy2`
    "os.remove": _removed,
    "os.rmdir": _removed,
    "shutil.rmtree": _removed_tree,
    "os.rename": _renamed,
    "os.mkdir": lambda path, _, folder: _made(path, folder),
    "os.symlink": lambda _, path, folder: _made(path, folder),
    "os.link": _linked,
    "sqlite3.connect": _connected,
    "tempfile.mkstemp": lambda path: [("temporary", _entry(path))],
    "tempfile.mkdtemp": lambda path: [("temporary", _entry(path))],
    "os.system": _started,
    "os.exec": lambda _, command, __: _started(command),
    "subprocess.Popen": lambda _, command, *__: _started(command),
}
