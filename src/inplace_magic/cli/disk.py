"""Writes a fix into the user's files, whole or not at all, and takes it out again."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from inplace_magic.report import EditedSource
from inplace_magic.source.files import encoding_of
from inplace_magic.source.registry import is_installed


class Refused(Exception):
    """Its argument names the file and the cause."""


@dataclass(frozen=True)
class FileEdit:
    name: str
    path: Path
    before: bytes
    after: bytes
    modified: int  # nanoseconds, before the edit


def as_bytes(change: EditedSource, folder: Path) -> FileEdit:
    """In the file's own encoding. The texts already hold its line ends and byte order mark."""
    path = (folder / change.file).resolve()
    if is_installed(str(path)):
        raise Refused(f"{change.file} belongs to an installed package")
    try:
        content, modified = path.read_bytes(), path.stat().st_mtime_ns
        encoding = encoding_of(content)
        before, after = change.before.encode(encoding), change.after.encode(encoding)
    except OSError as error:
        raise Refused(f"{change.file} cannot be read: {error.strerror}") from None
    except (SyntaxError, UnicodeError):
        raise Refused(f"the fix does not fit the encoding of {change.file}") from None
    return FileEdit(change.file, path, before, after, modified)


def apply(changes: Iterable[EditedSource], folder: Path, run_began: int) -> list[FileEdit]:
    edits = [as_bytes(change, folder) for change in changes]
    done: list[FileEdit] = []
    try:
        for edit in edits:
            # A file is read when it first runs an operation, which can be after it was imported.
            if run_began < edit.modified < time.time_ns():
                raise Refused(f"{edit.name} was changed while the script ran")
            _replace(edit, edit.before, edit.after)
            done.append(edit)
    except Refused:
        back_out(done)
        raise
    return edits


def back_out(edits: Iterable[FileEdit]) -> None:
    """Raises Refused, after doing the others, for a file that someone has edited since."""
    refusals = []
    for edit in edits:
        try:
            _replace(edit, edit.after, edit.before)
            os.utime(edit.path, ns=(time.time_ns(), edit.modified))
        except Refused as bad_write:
            refusals.append(str(bad_write))
    if refusals:
        raise Refused("; ".join(refusals))


def _replace(edit: FileEdit, expected: bytes, content: bytes) -> None:
    path, draft = edit.path, None
    try:
        status = path.stat()
        if not os.access(path, os.W_OK):
            raise Refused(f"{edit.name} is read-only")
        descriptor, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        with suppress(AttributeError, PermissionError):  # not on Windows, nor to any owner
            os.chown(draft, status.st_uid, status.st_gid)
        shutil.copymode(path, draft)
        if path.read_bytes() != expected:
            raise Refused(f"{edit.name} was changed while the script ran")
        os.replace(draft, path)
    except OSError as error:
        raise Refused(f"{edit.name} cannot be written: {error.strerror}") from None
    finally:
        if draft:
            Path(draft).unlink(missing_ok=True)
