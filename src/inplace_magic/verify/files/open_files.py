"""Keeps a trial out of the files that were open before the cell began."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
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
