"""Writes the runner's own words to standard error, whatever the script does to its streams."""

from __future__ import annotations

import functools
import io
import os
import sys
from contextlib import suppress
from typing import NoReturn, TextIO

PROGRAM = "python -m inplace_magic"


@functools.cache
def own_stream() -> TextIO:
    """Return our own copy of standard error.

    Call it once before the script starts, which may replace, close or redirect `sys.stderr`.
    """
    encoding = getattr(sys.__stderr__, "encoding", None)
    # It is unbuffered, because a signal handler may write while a buffer is locked.
    # `open` picks the class: a Windows console takes UTF-8 only through one of its own.
    raw = open(os.dup(2), "wb", buffering=0)  # noqa: SIM115
    return io.TextIOWrapper(raw, encoding, errors="backslashreplace", write_through=True)


def flush_script_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def write(text: str) -> None:
    """Send `text` in one write, so that several ranks do not interleave."""
    flush_script_output()
    with suppress(OSError):  # a closed pipe must not cost the files that are written next
        own_stream().write(text)


def say(words: str) -> None:
    write(f"inplace_magic: {words}\n")


def refuse(reason: str) -> NoReturn:
    write(f"{PROGRAM}: {reason}\n")
    raise SystemExit(2)
