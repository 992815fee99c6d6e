"""Source files on disk: their encoding, and the folder that a patch to them starts from."""

from __future__ import annotations

import os
import tokenize
from collections.abc import Iterable
from pathlib import Path


def encoding_of(content: bytes) -> str:
    """The encoding that Python reads it in. Decoding with it keeps a byte order mark."""
    encoding, _ = tokenize.detect_encoding(iter(content.splitlines(keepends=True)).__next__)
    return encoding.removesuffix("-sig")


def patch_root(paths: Iterable[Path], here: Path) -> Path:
    """The root of the repository that holds these files, else their common folder with `here`."""
    folders = [path.resolve().parent for path in paths]
    shared = Path(os.path.commonpath(folders))
    repositories = (folder for folder in (shared, *shared.parents) if (folder / ".git").exists())
    return next(repositories, Path(os.path.commonpath([shared, here.resolve()])))
