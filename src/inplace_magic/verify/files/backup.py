"""Keeps on disk all that is needed to put files back, so that it outlasts a killed process."""

from __future__ import annotations

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from inplace_magic.source.files import short_name
from inplace_magic.verify.files.shared_log import SharedLog
from inplace_magic.words import listed, listed_code

_PREFIX = ".inplace_magic-"


class Backup:
    """A backup is a folder with copies of files, and a log of what a hidden run is about to do.

    Each entry is written before the change that it is for. Any process may add one, and any may
    put the files back. The folder is made with the first entry.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.created: set[str] = set()
        self.copies: dict[str, str] = {}  # the name of each path's copy, which is "" for a folder
        self.refusal: str | None = None  # what a worker process was kept from doing
        self._log = SharedLog(folder / "log")

    @classmethod
    def under(cls, working_folder: Path) -> Backup:
        return cls(_home(working_folder) / f"{_PREFIX}{secrets.token_hex(4)}")

    def note_created(self, path: str) -> None:
        self._add("created", path)
        self.created.add(path)

    def note_refusal(self, words: str) -> None:
        self._add("refused", words)

    def keep(self, path: str) -> None:
        name = "" if _is_folder(path) else f"{secrets.token_hex(4)}-{Path(path).name[-50:]}"
        if name:
            self._make_folder()
            shutil.copy2(path, self.folder / name, follow_symlinks=False)
        self._add("kept", path, name)

    def catch_up(self) -> None:
        """Read what has been added. Of two entries for a path, only the first saw it unchanged."""
        for kind, subject, *name in self._log.news():
            if kind == "refused":
                self.refusal = self.refusal or subject
            elif kind == "created" and subject not in self.copies:
                self.created.add(subject)
            elif kind == "kept" and subject not in self.created:
                self.copies.setdefault(subject, *name)

    def put_back(self) -> None:
        """Put back all that can be. If anything is left, the folder stays for `left_over`."""
        self.catch_up()
        for path in sorted(self.created, reverse=True):
            # A folder stays if something that we did not see is in it.
            with suppress(OSError):
                os.rmdir(path) if _is_folder(path) else os.remove(path)
        restored = [self._restore(path, name) for path, name in sorted(self.copies.items())]
        if all(restored):
            self.discard()

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def instructions(self, working_folder: Path) -> str:
        """Tell the user how to do by hand what `put_back` has left undone."""
        self.catch_up()
        own = short_name(self.folder, working_folder)
        steps = [
            f"copy `{os.path.join(own, name)}` to `{short_name(path, working_folder)}`"
            for path, name in self.copies.items()
            if name and _stamp(path) != _stamp(self.folder / name)
        ]
        made = [short_name(path, working_folder) for path in self.created if os.path.lexists(path)]
        steps.append(f"delete the folder `{own}`")
        words = f"To tidy up, {listed(steps, len(steps))}."
        return f"{words} The hidden run also made {listed_code(sorted(made))}." if made else words

    def _restore(self, path: str, name: str) -> bool:
        copy = self.folder / name
        try:
            os.makedirs(os.path.dirname(path) if name else path, exist_ok=True)
            if name:
                if os.path.islink(path) or (copy.is_symlink() and os.path.exists(path)):
                    os.remove(path)
                # This writes into the file, so that its other names and its memory maps follow.
                shutil.copyfile(copy, path, follow_symlinks=False)
                with suppress(PermissionError):  # only its owner may set a file's times
                    shutil.copystat(copy, path, follow_symlinks=False)
        except OSError:
            return False
        return True

    def _add(self, *entry: str) -> None:
        self._make_folder()
        self._log.add(*entry)

    def _make_folder(self) -> None:
        with suppress(FileExistsError):
            self.folder.mkdir(mode=0o700)
            (self.folder / ".gitignore").write_text("*\n")


def left_over(working_folder: Path) -> Iterator[str]:
    """Say what is left to restore from each backup that has not been put back."""
    for folder in sorted(_home(working_folder).glob(f"{_PREFIX}*/")):
        with suppress(OSError):  # it is another user's
            yield (
                "Files that `--fix` or `--verify` changed here have not been put back. Unless it "
                "is still running, it was killed or could not write to them. "
                + Backup(folder).instructions(working_folder)
            )


def _home(working_folder: Path) -> Path:
    """Prefer the user's folder: a cluster clears the temporary one when it kills a job."""
    return working_folder if os.access(working_folder, os.W_OK) else Path(tempfile.gettempdir())


def _stamp(path: str | Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.lstat(path)
        return status.st_size, status.st_mtime_ns
    return None


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
