"""Source files on disk: their encoding, and the folder that a diff of them starts from."""

from __future__ import annotations

import os
import tokenize
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import TypeVar

AnyPath = TypeVar("AnyPath", bound=PurePath)


def encoding_of(content: bytes) -> str:
    """Return the encoding that Python reads a file in. Decoding with it keeps a byte order mark."""
    encoding, _ = tokenize.detect_encoding(iter(content.splitlines(keepends=True)).__next__)
    return encoding.removesuffix("-sig")


def short_name(path: str | Path, folder: Path) -> str:
    """Return the path from `folder` if it lies there, and else the whole path."""
    return str(Path(path).relative_to(folder) if Path(path).is_relative_to(folder) else path)


def patch_root(paths: Iterable[Path], here: Path) -> Path:
    """Return the root of the files' repository, or else the folder that they share with `here`."""
    folders = [path.resolve().parent for path in paths]
    shared = Path(os.path.commonpath(folders))
    repositories = (folder for folder in (shared, *shared.parents) if (folder / ".git").exists())
    return next(repositories, shared_folder(shared, here.resolve()))


def shared_folder(folder: AnyPath, here: AnyPath) -> AnyPath:
    """Return the innermost folder that holds both, or `folder` if `here` is on another drive."""
    return next((each for each in (folder, *folder.parents) if here.is_relative_to(each)), folder)
