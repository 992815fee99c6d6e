"""Tells whether memory can be read or written, without the crash that trying it may bring.

A tensor can outlive its memory: a map that was closed, or whose file was cut short.
"""

from __future__ import annotations

import ctypes
import os
from typing import Any

from inplace_magic.torch_compat.torch_api import is_foreign


def can_read(storage: Any) -> bool:
    try:
        start, size = storage.data_ptr(), storage.nbytes()
    except RuntimeError:
        return False
    if not (start and size):
        return not size
    return not _is_mapped(storage) or is_accessible(start, start + size)


def can_write(storage: Any) -> bool:
    if not (_is_mapped(storage) and storage.nbytes()):
        return True
    return is_accessible(storage.data_ptr(), storage.data_ptr() + 1, for_writing=True)


def is_accessible(start: int, end: int, *, for_writing: bool = False) -> bool:
    """Try the outer bytes by sending them through a pipe. A bad address then gives an OSError."""
    reading, writing = os.pipe()
    try:
        for address in (start, end - 1):
            byte = ctypes.c_char.from_address(address)
            os.write(writing, byte)
            if for_writing:
                with open(reading, "rb", buffering=0, closefd=False) as pipe:
                    pipe.readinto(byte)
    except OSError:
        return False
    finally:
        os.close(reading)
        os.close(writing)
    return True


def _is_mapped(storage: Any) -> bool:
    return is_foreign(storage) and storage.device.type == "cpu"
