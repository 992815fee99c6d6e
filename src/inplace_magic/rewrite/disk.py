"""Writes a fix into the user's files, whole or not at all, and takes it out again."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from inplace_magic.report import EditedSource
from inplace_magic.source.files import encoding_of
from inplace_magic.source.registry import is_installed

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


class CannotApply(Exception):
    """A fix cannot be written to the files, or taken out again. The argument says why."""


@dataclass(frozen=True)
class EditedFile:
    name: str
    path: Path
    before: bytes
    after: bytes
    modified: int  # nanoseconds, before the edit


def as_bytes(source: EditedSource, folder: Path) -> EditedFile:
    """Encode both texts as the file is. They already hold its line ends and byte order mark."""
    path = (folder / source.file).resolve()
    if is_installed(str(path)):
        raise CannotApply(f"{source.file} belongs to an installed package")
    try:
        content, modified = path.read_bytes(), path.stat().st_mtime_ns
        encoding = encoding_of(content)
        before, after = source.before.encode(encoding), source.after.encode(encoding)
    except OSError as error:
        raise CannotApply(f"{source.file} cannot be read: {error.strerror}") from None
    except (SyntaxError, UnicodeError):
        raise CannotApply(f"the fix does not fit the encoding of {source.file}") from None
    return EditedFile(source.file, path, before, after, modified)


def apply(sources: Iterable[EditedSource], folder: Path, run_began: int) -> list[EditedFile]:
    """Write all the files or none. `run_began` is when the latest run started, in nanoseconds."""
    files = [as_bytes(source, folder) for source in sources]
    done: list[EditedFile] = []
    try:
        for file in files:
            # A file is read when it first runs an operation, which can be after it was imported.
            if run_began < file.modified < time.time_ns():
                raise CannotApply(f"{file.name} was changed while the script ran")
            _replace(file, file.before, file.after)
            done.append(file)
    except CannotApply:
        back_out(done)
        raise
    return files


def back_out(files: Iterable[EditedFile]) -> None:
    """Restore the files. One that someone has edited since raises, after the others are done."""
    reasons = []
    for file in files:
        try:
            _replace(file, file.after, file.before)
            os.utime(file.path, ns=(time.time_ns(), file.modified))
        except CannotApply as obstacle:
            reasons.append(str(obstacle))
    if reasons:
        raise CannotApply("; ".join(reasons))


def _replace(file: EditedFile, expected: bytes, content: bytes) -> None:
    """Give the file its new content in one move, provided that it still holds `expected`."""
    path, draft = file.path, None
    try:
        status = path.stat()
        # Root may write to any file, so the mode is asked as well.
        if not (os.access(path, os.W_OK) and status.st_mode & _WRITABLE):
            raise CannotApply(f"{file.name} is read-only")
        descriptor, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
        with open(descriptor, "wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(descriptor)
        with suppress(AttributeError, PermissionError):  # not on Windows, nor to any owner
            os.chown(draft, status.st_uid, status.st_gid)
        shutil.copymode(path, draft)
        if path.read_bytes() != expected:
            raise CannotApply(f"{file.name} was changed while the script ran")
        os.replace(draft, path)
    except OSError as error:
        raise CannotApply(f"{file.name} cannot be written: {error.strerror}") from None
    finally:
        if draft:
            Path(draft).unlink(missing_ok=True)
