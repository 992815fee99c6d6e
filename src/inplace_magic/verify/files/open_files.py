"""Deals with files that stay open: from before a hidden run into it, or from it onwards."""

from __future__ import annotations

import gc
import io
import os
from collections.abc import Iterable, Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from inplace_magic.torch_compat.patching import replaced
from inplace_magic.verify.ending import TrialEnded

_LAYERS: dict[type, str] = {
    io.TextIOWrapper: "buffer",
    io.BufferedWriter: "raw",
    io.BufferedRandom: "raw",
}


@contextmanager
def sparing(files: Iterable[tuple[str, Any]]) -> Iterator[None]:
    """Drop what the block writes to these files, and end it before it closes one.

    Each file comes with the variable that leads to it.
    """
    with ExitStack() as stack:
        for variable, file in files:
            raw = file
            while type(raw) in _LAYERS:
                raw = getattr(raw, _LAYERS[type(raw)])
            if type(raw) is io.FileIO and not raw.closed and raw.writable() and raw.seekable():
                stack.enter_context(_sparing(variable, file, raw))
        yield


@contextmanager
def _sparing(variable: str, file: Any, raw: io.FileIO) -> Iterator[None]:
    def refuse(*_: object) -> None:
        raise TrialEnded(f"closed or cut short `{variable}`")

    file.flush()
    position = raw.tell()
    try:
        # The layers above look these up by name, so they reach writers that were bound earlier.
        with (
            replaced(raw, "write", lambda content: memoryview(content).nbytes),
            replaced(raw, "truncate", refuse),
            replaced(file, "close", refuse),
        ):
            try:
                yield
            finally:
                if not file.closed:
                    file.flush()
    finally:
        if not file.closed:
            getattr(file, "buffer", file).seek(position)


@contextmanager
def disconnecting(paths: Set[str]) -> Iterator[None]:
    """Afterwards, lead to nowhere each of these files that the block has left open.

    Whoever holds one, such as a library's logger, would later write over the real content.
    """
    earlier = set(_open_to_write())
    try:
        yield
    finally:
        left = [file for file in _open_to_write() if file not in earlier]
        for file in [file for file in left if _path_of(file) in paths]:
            nowhere = os.open(os.devnull, os.O_RDWR)
            os.dup2(nowhere, file.fileno(), inheritable=False)
            os.close(nowhere)


def _open_to_write() -> Iterator[io.FileIO]:
    for file in [each for each in gc.get_objects() if type(each) is io.FileIO]:
        with suppress(ValueError):  # it is closed or detached
            if file.writable():
                yield file


def _path_of(file: Any) -> str | None:
    name = getattr(file, "name", None)
    is_path = isinstance(name, str | bytes | os.PathLike)
    return os.path.realpath(os.fsdecode(name)) if name and is_path else None
