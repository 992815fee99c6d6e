"""Tells whether a script has work left that it would do on its way out, after an error.

What a hidden run writes is undone. So such a script must not become one at its fault: it would
lose its last checkpoint, or be left with an archive that was never closed.
"""

from __future__ import annotations

import atexit
import gc
import inspect
import os
import sys
from collections.abc import Iterable
from contextlib import _GeneratorContextManager, suppress
from types import FunctionType
from typing import Any

from inplace_magic.source.live_objects import live_instances
from inplace_magic.source.registry import is_installed
from inplace_magic.torch_compat.patching import Function, Patch, wrapped

_DESCRIPTORS = range(3, 4096)  # a new file gets the lowest that is free


class UnfinishedWork:
    def __init__(self) -> None:
        self._has_exit_handler = False

    def watching(self) -> Patch:
        return wrapped(atexit, "register", self._noting)

    def exists(self, updated: Iterable[str]) -> bool:
        """`updated` are the files that the script has opened to write anywhere in them."""
        return self._has_exit_handler or _holds_open(updated) or _has_own_context_manager()

    def _noting(self, original: Function) -> Function:
        def register(*args: Any, **kwargs: Any) -> Any:
            self._has_exit_handler |= not is_installed(sys._getframe(1).f_code.co_filename)
            return original(*args, **kwargs)

        return register


def _holds_open(paths: Iterable[str]) -> bool:
    """Ask the system, since a library such as HDF5 has no Python object for its file."""
    files = [os.stat(path) for path in paths]
    for descriptor in _DESCRIPTORS if files else ():
        with suppress(OSError):
            opened = os.fstat(descriptor)
            if any(os.path.samestat(opened, file) for file in files):
                return True
    return False


def _has_own_context_manager() -> bool:
    """Tell whether one that the user wrote is alive. Python does not say if it has been entered."""
    kinds = {id(kind): kind for kind in map(type, gc.get_objects())}  # not every class has a hash
    exits = (inspect.getattr_static(kind, "__exit__", None) for kind in kinds.values())
    codes = [each.__code__ for each in exits if type(each) is FunctionType]
    generators = (each.gen for each in live_instances(_GeneratorContextManager))
    codes += (each.gi_code for each in generators if inspect.isgenerator(each))
    return not all(is_installed(code.co_filename) for code in codes)
