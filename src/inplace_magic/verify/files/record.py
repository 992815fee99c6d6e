"""Notes which files the real run changes. Hidden runs may change those, and no others."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from inplace_magic.verify.files.shared_log import SharedLog
from inplace_magic.verify.files.watch import Action, watching_files

COMMAND = "$ "  # what a program's command line starts with, among the paths
_DATABASE = "database "  # a database is among them twice, and once starts with this


class FileRecord:
    """This listener writes each change to a log, so that those of worker processes count too."""

    def __init__(self, log: Path) -> None:
        self._log = SharedLog(log)
        self._changes: set[tuple[str, str]] = set()

    def __call__(self, action: Action, path: str) -> None:
        self._note(action, COMMAND + path if action == "run" else path)
        if action == "connect":
            self._note(action, _DATABASE + path)

    def paths(self, action: Action | None = None) -> set[str]:
        self._changes.update((done, path) for done, path in self._log.news())
        return {path for done, path in self._changes.copy() if action in (None, done)}

    def _note(self, action: Action, entry: str) -> None:
        if (action, entry) not in self._changes:
            self._changes.add((action, entry))
            with suppress(OSError):  # the real run goes on, and the guard will be the stricter
                self._log.add(action, entry)


def without_databases(touched: Set[str]) -> set[str]:
    """Leave out the databases, since a hidden run may write anywhere in one and is not undone."""
    return {path for path in touched if _DATABASE + path not in touched}


@contextmanager
def recording_files() -> Iterator[set[str]]:
    """Collect the paths that the block writes or deletes, and the programs that it starts.

    The set is filled when the block ends.
    """
    touched: set[str] = set()
    with tempfile.TemporaryDirectory(prefix="inplace_magic-", ignore_cleanup_errors=True) as folder:
        record = FileRecord(Path(folder, "touched"))
        try:
            with watching_files(record):
                yield touched
        finally:
            touched |= record.paths()
