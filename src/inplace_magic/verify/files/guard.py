"""Keeps a hidden run away from the files that the real run left alone.

Such a run goes on past the failure, into code that saves models and rotates checkpoints.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from inplace_magic.torch_compat.patching import Function, wrapped
from inplace_magic.verify.ending import TrialEnded
from inplace_magic.verify.files.backup import Backup, left_over
from inplace_magic.verify.files.handlers import keeping_handlers
from inplace_magic.verify.files.listing import Listing
from inplace_magic.verify.files.open_files import disconnecting
from inplace_magic.verify.files.record import COMMAND, without_databases
from inplace_magic.verify.files.record import recording_files as recording_files
from inplace_magic.verify.files.watch import Action, watching_files
from inplace_magic.verify.imports import library_is_loading
from inplace_magic.verify.outcome import CannotRun

# A data set is often mapped with "r+" and only read. Copying a large one would take minutes.
MOST_UPDATED_BYTES = 4 << 30


class WouldHarmFile(TrialEnded):
    pass


class RefusedInWorker(Exception):
    """A pool or a loader hands this to its parent. WouldHarmFile would leave that waiting."""


class Guard:
    """This listener refuses each change to an existing file that is not in `touched`.

    Before any other change it tells the backup, which can later remove the files that were created
    and put back those that were overwritten or deleted. What is appended to a file stays.
    """

    def __init__(
        self,
        touched: Set[str],
        backup: Backup,
        process: int,
        lease: Path,
        temporary: Set[str] = frozenset(),
    ) -> None:
        """`process` is the run's own, and in any other this is a worker's copy of the guard.

        A worker may outlive the run, so its copy acts only as long as the path `lease` exists.
        """
        self.heard: set[str] = set()
        self._touched = touched
        self._backup = backup
        self._process = process
        self._lease = lease
        self._temporary = set(temporary)  # whoever made these removes them, or goes on using them

    def __call__(self, action: Action, path: str) -> None:
        if os.getpid() == self._process:
            self._before(action, path)
        elif self._lease.exists():
            self._before_in_worker(action, path)

    def _before_in_worker(self, action: Action, path: str) -> None:
        try:
            self._before(action, path)
        except WouldHarmFile as refusal:
            words = f"{refusal} in a worker process"
            with suppress(OSError):
                self._backup.note_refusal(words)
            raise RefusedInWorker(f"a hidden run would have {words}") from None

    def making_again(self, original: Function) -> Function:
        """Code that insists on a new folder may make, once, each that the real run made."""
        made: set[str] = set()

        def mkdir(path: Any, *args: Any, **kwargs: Any) -> None:
            folder = os.path.realpath(os.fsdecode(path))
            if folder in made or folder not in self._touched or not os.path.isdir(folder):
                original(path, *args, **kwargs)
            made.add(folder)

        return mkdir

    def _before(self, action: Action, path: str) -> None:
        if action == "run":
            if COMMAND + path not in self._touched:
                raise WouldHarmFile(f"started `{path}`")
        elif action == "temporary":
            self._temporary.add(path)
        elif not (self._is_backed_up(path) or self._is_scratch(path)):
            try:
                self._before_first_change(action, path)
            except OSError as error:
                words = f"written to `{path}` with no way to undo that ({error.strerror})"
                raise WouldHarmFile(words) from None
            self.heard.add(path)

    def _before_first_change(self, action: Action, path: str) -> None:
        # In this order, a file that another worker has just created is known to be new.
        exists = os.path.lexists(path)
        self._backup.catch_up()
        if self._is_backed_up(path):
            return
        if not exists:
            if action != "delete":
                self._backup.note_created(path)
        elif path in self._touched:
            self._keep(action, path)
        elif self._backup.created.isdisjoint(map(str, Path(path).parents)):
            raise WouldHarmFile(f"{'deleted' if action == 'delete' else 'written to'} `{path}`")

    def _keep(self, action: Action, path: str) -> None:
        if action == "update" and os.path.getsize(path) > MOST_UPDATED_BYTES:
            raise WouldHarmFile(f"had `{path}` open for writing, which is too large to copy first")
        # Others may be using a database, so no copy can be put in its place.
        if action not in ("extend", "connect"):
            self._backup.keep(path)

    def _is_backed_up(self, path: str) -> bool:
        return path in self._backup.created or path in self._backup.copies

    def _is_scratch(self, path: str) -> bool:
        places = [Path(path), *Path(path).parents]
        return any(p.name == "__pycache__" or str(p) in self._temporary for p in places)


class _KernelGuard(Guard):
    """What a library loads on first use outlives the trial, so it is left to set itself up."""

    def __call__(self, action: Action, path: str) -> None:
        if not library_is_loading():
            super().__call__(action, path)


@contextmanager
def guarding_files(touched: Set[str]) -> Iterator[None]:
    """Guard the files for the length of a trial in this process, and then put them back."""
    backup = Backup.under(Path.cwd())
    lease = tempfile.TemporaryDirectory(prefix="inplace_magic-")
    guard = _KernelGuard(touched, backup, os.getpid(), Path(lease.name))
    try:
        with (
            lease,
            disconnecting(guard.heard),
            keeping_handlers(),
            watching_files(guard),
            wrapped(os, "mkdir", guard.making_again),
        ):
            yield
    finally:
        backup.put_back()
    if backup.refusal:
        raise CannotRun(f"a trial would have {backup.refusal}")


@contextmanager
def accounting_for_files(touched: Set[str], tell: Callable[[str], object]) -> Iterator[None]:
    """After some trials, tell the user of the files that are not as the real run left them."""
    folder = Path.cwd()
    listing = Listing(folder)
    try:
        yield
    finally:
        for words in (*listing.remarks(without_databases(touched)), *left_over(folder)):
            tell(words)
