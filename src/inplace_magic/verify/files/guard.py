"""Keeps a trial away from the files that the real run left alone.

A trial runs on past the failure, into code that saves models and rotates checkpoints.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from inplace_magic.torch_compat.patching import Function, wrapped
from inplace_magic.verify.ending import TrialEnded
from inplace_magic.verify.files.watch import Action, watching_files

COMMAND = "$ "  # what a program's command line starts with, among the paths


class WouldHarmFile(TrialEnded):
    pass


@contextmanager
def recording_files() -> Iterator[set[str]]:
    """Collect the paths that the block writes or deletes, and the programs that it starts."""
    touched: set[str] = set()

    def note(action: Action, path: str) -> None:
        touched.add(COMMAND + path if action == "run" else path)

    with watching_files(note):
        yield touched


@contextmanager
def guarding_files(touched: Set[str]) -> Iterator[None]:
    """Raise WouldHarmFile in place of a change to an existing file that is not in `touched`.

    At the end, files that the block created are removed, and those of `touched` that it
    overwrote or deleted are put back. What it appended to those stays.
    """
    with tempfile.TemporaryDirectory(prefix="inplace_magic-") as folder:
        guard = _Guard(touched, folder)
        try:
            with watching_files(guard.before), wrapped(os, "mkdir", guard.making_again):
                yield
        finally:
            guard.put_back()


class _Guard:
    def __init__(self, touched: Set[str], folder: str) -> None:
        self._touched = touched
        self._folder = folder
        self._created: set[str] = set()
        self._temporary: set[str] = set()  # whoever made these removes them, or goes on using them
        self._copies: dict[str, str | None] = {}  # None for a folder

    def before(self, action: Action, path: str) -> None:
        if action == "run":
            if COMMAND + path not in self._touched:
                raise WouldHarmFile(f"started `{path}`")
        elif action == "temporary":
            self._temporary.add(path)
        elif not (path in self._created or path in self._copies or self._is_scratch(path)):
            self._before_first_change(action, path)

    def _before_first_change(self, action: Action, path: str) -> None:
        if not os.path.lexists(path):
            if action != "delete":
                self._created.add(path)
        elif path in self._touched:
            if action != "extend":
                self._keep(path)
        elif self._created.isdisjoint(map(str, Path(path).parents)):
            raise WouldHarmFile(f"{'deleted' if action == 'delete' else 'written to'} `{path}`")

    def making_again(self, original: Function) -> Function:
        """Code that insists on a new folder may make, once, each that the real run made."""
        made: set[str] = set()

        def mkdir(path: Any, *args: Any, **kwargs: Any) -> None:
            folder = os.path.realpath(os.fsdecode(path))
            if folder in made or folder not in self._touched or not os.path.isdir(folder):
                original(path, *args, **kwargs)
            made.add(folder)

        return mkdir

    def put_back(self) -> None:
        for path in sorted(self._created, reverse=True):
            # A folder stays if something that we did not see is in it.
            with suppress(OSError):
                os.rmdir(path) if _is_folder(path) else os.remove(path)
        for path, copy in sorted(self._copies.items()):
            os.makedirs(os.path.dirname(path) if copy else path, exist_ok=True)
            if copy:
                if os.path.islink(path) or (os.path.islink(copy) and os.path.exists(path)):
                    os.remove(path)
                shutil.copy2(copy, path, follow_symlinks=False)

    def _is_scratch(self, path: str) -> bool:
        places = [Path(path), *Path(path).parents]
        return any(p.name == "__pycache__" or str(p) in self._temporary for p in places)

    def _keep(self, path: str) -> None:
        copy = None if _is_folder(path) else os.path.join(self._folder, str(len(self._copies)))
        try:
            if copy:
                shutil.copy2(path, copy, follow_symlinks=False)
        except OSError as error:
            raise WouldHarmFile(f"replaced `{path}`, which could not be copied") from error
        self._copies[path] = copy


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
