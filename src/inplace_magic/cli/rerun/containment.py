"""Keeps the hidden part of a child's run from doing lasting harm to the user's files.

The child only notes on disk what it changes. The supervisor puts that back once the child is gone,
so it does not matter how the child ends.
"""

from __future__ import annotations

import functools
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from inplace_magic.cli.workers import job_of
from inplace_magic.report import EditedSource
from inplace_magic.rewrite.disk import CannotApply
from inplace_magic.torch_compat.patching import Function, wrapped
from inplace_magic.verify.files.backup import Backup
from inplace_magic.verify.files.guard import Guard, WouldHarmFile
from inplace_magic.verify.files.listing import Listing
from inplace_magic.verify.files.record import FileRecord, without_databases
from inplace_magic.verify.files.watch import Action, announce_update, watch_until_exit

_UNTIL_EXIT = ExitStack()
_own: Containment


class Containment:
    """A containment listens to the files of one job: it records at first, and later guards.

    The supervisor makes it, and the child and each of its workers get a copy. They share what they
    know through files. The guard is on once the listing of the working folder has been saved, so
    it also starts in the workers that are running already.
    """

    def __init__(self, job_folder: Path, working_folder: Path, touched: Set[str]) -> None:
        """`touched` holds what the first run changed, if this is a later one."""
        self._job_folder = job_folder.resolve()
        self._working_folder = working_folder
        self._earlier = touched
        self._record = FileRecord(job_folder / "touched")
        self._listing = job_folder / "listing"
        self._backup = Backup.under(working_folder)
        self._process = 0

    @property
    def touched(self) -> Set[str]:
        return self._earlier | self._record.paths()

    @property
    def has_begun(self) -> bool:
        return self._listing.exists()

    def attach(self) -> None:
        """Make this the containment of the calling process, which is the job's child."""
        global _own
        _own, self._process = self, os.getpid()
        watch_until_exit(self)

    def __call__(self, action: Action, path: str) -> None:
        if not Path(path).is_relative_to(self._job_folder):
            (self._guard if self.has_begun else self._record)(action, path)

    def begin(self) -> None:
        if self.has_begun:
            return
        try:
            self._listing.write_bytes(pickle.dumps(Listing(self._working_folder)))
        except OSError as error:
            raise WouldHarmFile(f"run with no guard on your files ({error.strerror})") from None
        _UNTIL_EXIT.enter_context(wrapped(os, "mkdir", self._guard.making_again))
        _UNTIL_EXIT.enter_context(wrapped(BaseProcess, "start", _refusing_unchecked_workers))
        # A worker that has one open or mapped by now will write to it with no further notice.
        for path in self.updated_files():
            announce_update(path)

    def updated_files(self) -> list[str]:
        return list(filter(os.path.isfile, self._record.paths("update")))

    def refusal(self) -> str | None:
        self._backup.catch_up()
        return self._backup.refusal

    def put_back(self) -> Iterator[str]:
        """Undo what the child did under the guard, and say what could not be undone."""
        self._backup.put_back()
        if self._backup.folder.exists():
            instructions = self._backup.instructions(self._working_folder)
            yield f"Not every file could be put back after a hidden run. {instructions}"
        try:
            listing: Listing = pickle.loads(self._listing.read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):  # so no hidden run took place
            return
        yield from listing.remarks(without_databases(self.touched))

    @functools.cached_property
    def _guard(self) -> Guard:
        temporary = self._record.paths("temporary")
        return Guard(self.touched, self._backup, self._process, self._job_folder, temporary)


def begin() -> None:
    """Guard the user's files from now until this child ends. It may be in the middle of a run."""
    _own.begin()


def updated_files() -> list[str]:
    """Return the files that this child has opened so far to write anywhere in them."""
    return _own.updated_files()


def run(code: Callable[[], object]) -> None:
    """Call `code`. If it fails after a worker was kept from a file, name that as the cause."""
    try:
        code()
    except Exception:
        if refusal := _own.refusal():
            raise WouldHarmFile(refusal) from None
        raise


@contextmanager
def on_trial(sources: Iterable[EditedSource], folder: Path) -> Iterator[None]:
    """Keep copies of these files while a fix to them is untried, in case we are killed."""
    backup = Backup.under(folder)
    try:
        for source in sources:
            try:
                backup.keep(os.path.realpath(folder / source.file))
            except OSError as error:
                raise CannotApply(f"{source.file} cannot be copied: {error.strerror}") from None
        yield
    finally:
        backup.discard()


def _refusing_unchecked_workers(original: Function) -> Function:
    def start(process: Any) -> Any:
        if job_of(process):
            raise WouldHarmFile("started a process, whose faults a hidden run cannot see")
        return original(process)

    return start
