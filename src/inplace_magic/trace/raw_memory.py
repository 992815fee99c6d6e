"""Tells whether a storage can be read, without the crash that trying it may bring."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from inplace_magic.trace.torch_api import is_foreign


def can_read(storage: Any) -> bool:
    """A tensor can outlive its memory: a map that was closed, or whose file was cut short."""
    try:
        start, size = storage.data_ptr(), storage.nbytes()
    except RuntimeError:
        return False
    if not (start and size):
        return not size
    if not is_foreign(storage) or storage.device.type != "cpu":
        return True
    # The system answers a bad address with an error, where reading it ourselves would be fatal.
    reading, writing = os.pipe()
    try:
        for address in (start, start + size - 1):
            os.write(writing, ctypes.c_char.from_address(address))
    except OSError:
        return False
    finally:
        os.close(reading)
        os.close(writing)
    return True
