"""Keeps trials from spoiling imports, which happen once in a kernel and cannot be undone.

A module that a trial had loaded would stay, without the folders, settings and streams that it had
set up. One that was cut short could not always be imported again.
"""

from __future__ import annotations

import importlib
import itertools
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from inplace_magic.source.registry import PACKAGE_FOLDER, is_installed
from inplace_magic.verify.ending import TrialEnded

_IMPORTLIB = "<frozen importlib._bootstrap>"
_HARMLESS = sys.stdlib_module_names | {"torch"}


class Imports:
    """On `sys.meta_path`, this ends a trial before the user's code loads a further module."""

    def __init__(self) -> None:
        self._is_trial = False
        self._tried: set[str] = set()  # by the real run, which may have done without some

    @contextmanager
    def watching(self, *, is_trial: bool) -> Iterator[None]:
        self._is_trial = is_trial
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, *_: object) -> None:
        if not self._is_trial:
            self._tried.add(name)
        elif name not in self._tried and name.split(".")[0] not in _HARMLESS and _user_imports():
            raise TrialEnded(f"imported `{name}`")


def library_is_loading() -> bool:
    """Tell whether an import is under way that has not led to any of the user's code."""
    return _IMPORTLIB in itertools.takewhile(is_installed, _running_files())


def _user_imports() -> bool:
    """Tell whether the import under way was asked for by the user's code, and not by a library."""
    machinery = (PACKAGE_FOLDER, _IMPORTLIB, importlib.__file__)
    return not is_installed(next(f for f in _running_files() if not f.startswith(machinery)))


def _running_files() -> Iterator[str]:
    return (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
