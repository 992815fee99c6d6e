"""Hears of each change to a file just before this thread, or a newer one, makes it."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

from inplace_magic.torch_compat.patching import Function, wrapped
from inplace_magic.torch_compat.torch_api import file_writers, hide_from_compiler

# To "extend" keeps what the file holds. A "temporary" is a name that `tempfile` has picked.
# For "run" the path is a command line.
Action = Literal["extend", "overwrite", "delete", "temporary", "run"]
Listener = Callable[[Action, str], None]

_WRITING = os.O_WRONLY | os.O_RDWR
_SAFETENSORS = ("safetensors.torch", "safetensors.numpy")


class _Watch:
    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        # Older threads have work of their own. A thread inside the listener is ignored too.
        self.ignored = set(threading.enumerate()) - {threading.current_thread()}


_watches: list[_Watch] = []


@contextmanager
def watching_files(listener: Listener) -> Iterator[None]:
    """Tell `listener` the absolute path of each change. If it raises, the change is not made."""
    _add_audit_hook()
    watch = _Watch(listener)
    with ExitStack() as undo:
        for owner, name, path_of in _native_writers():
            undo.enter_context(wrapped(owner, name, functools.partial(_announcing, path_of)))
        _watches.append(watch)
        undo.callback(_watches.remove, watch)
        yield


def announce_command(command: str) -> None:
    """Announce a program that is started in a way that Python does not audit with its command."""
    _audit("os.system", (command,))


@functools.cache  # an audit hook cannot be removed, so there is one, and it idles between watches
def _add_audit_hook() -> None:
    hide_from_compiler(_audit.__code__, callees_too=True)
    sys.addaudithook(_audit)


def _native_writers() -> Iterator[tuple[Any, str, Function]]:
    """Yield the functions that write a file without `open`, each with a reader of its path."""
    yield from ((owner, name, _second_argument) for owner, name in file_writers())
    for name in _SAFETENSORS:
        with suppress(ImportError):  # now, or the watched code could import it unwrapped
            yield importlib.import_module(name), "serialize_file", _second_argument
    yield getattr(sys.modules.get("tokenizers"), "Tokenizer", None), "save", _second_argument
    yield sys.modules.get("cv2"), "imwrite", functools.partial(_second_argument, None)
    yield (
        sys.modules.get("h5py._hl.files"),
        "make_fid",
        lambda path, mode, *_, **__: mode != "r" and path,
    )


def _second_argument(*args: Any, **kwargs: Any) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("filename", kwargs.get("path"))


def _announcing(path_of: Function, original: Function) -> Function:
    def write(*args: Any, **kwargs: Any) -> Any:
        _audit("open", (path_of(*args, **kwargs), "w", os.O_WRONLY | os.O_TRUNC))
        return original(*args, **kwargs)

    return write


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
            yield "overwrite" if flags & os.O_TRUNC else "extend", real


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
    "os.truncate": lambda path, _: _opened(path, "w", os.O_WRONLY | os.O_TRUNC),
    "os.remove": _removed,
    "os.rmdir": _removed,
    "shutil.rmtree": _removed_tree,
    "os.rename": _renamed,
    "os.mkdir": lambda path, _, folder: _made(path, folder),
    "os.symlink": lambda _, path, folder: _made(path, folder),
    "os.link": _linked,
    "sqlite3.connect": lambda path: () if path == ":memory:" else _opened(path, "a", os.O_RDWR),
    "tempfile.mkstemp": lambda path: [("temporary", _entry(path))],
    "tempfile.mkdtemp": lambda path: [("temporary", _entry(path))],
    "os.system": _started,
    "subprocess.Popen": lambda _, command, *__: _started(command),
}
