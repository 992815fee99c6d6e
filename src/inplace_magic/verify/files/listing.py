"""Compares the files under a folder before and after hidden runs.

The guard cannot hear of every writer, such as a C library or another program. What one of those
changed cannot be put back, but it can be named.
"""

from __future__ import annotations

import itertools
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from pathlib import Path

from inplace_magic.source.files import short_name
from inplace_magic.words import listed, listed_code

MOST_ENTRIES = 20_000
MOST_IN_A_FOLDER = 5_000  # a data set must not use up the allowance
MOST_SECONDS = 2.0  # a network drive is slow
_MOST_NAMED = 10
_NOT_COMPARED = (".ipynb", "__pycache__")

Stamps = dict[str, tuple[int, int]]


class Listing:
    """A listing holds the size and time of each file under a folder, the nearest ones first."""

    def __init__(self, folder: Path) -> None:
        self._top = folder
        self._stamps: Stamps = {}
        self._folders: list[str] = []
        self._left_out: list[str] = []
        self._take(folder)

    def remarks(self, expected: Set[str]) -> Iterator[str]:
        """Name the files that differ now, apart from those in `expected`."""
        before, now = self._stamps, self._stamps_now()
        differing = {path for path, _ in before.items() ^ now.items()} - expected
        paths = sorted(itertools.filterfalse(_is_our_output, differing))
        groups = {
            "changed": [p for p in paths if p in before and p in now],
            "deleted": [p for p in paths if p not in now],
            "made": [p for p in paths if p not in before],
        }
        if facts := [f"{verb} {self._named(group)}" for verb, group in groups.items() if group]:
            loss = ", so what was there may be lost" if before.keys() & paths else ""
            yield (
                f"A hidden run, or another program meanwhile, {listed(facts)}. "
                f"That was noticed only afterwards{loss}."
            )
        if self._left_out:
            yield (
                f"The files in {self._named(self._left_out, 3)} are too many to check "
                "whether a hidden run changed one."
            )

    def _take(self, top: Path) -> None:
        waiting, room = deque([str(top)]), MOST_ENTRIES
        deadline = time.monotonic() + MOST_SECONDS
        while waiting and room > 0 and time.monotonic() < deadline:
            folder = waiting.popleft()
            entries = list(itertools.islice(_entries(folder), MOST_IN_A_FOLDER + 1))
            if len(entries) > MOST_IN_A_FOLDER:
                self._left_out.append(folder)
                continue
            room -= len(entries)
            self._folders.append(folder)
            self._stamps |= _stamps(entries)
            waiting += sorted(e.path for e in entries if e.is_dir(follow_symlinks=False))
        self._left_out += waiting

    def _stamps_now(self) -> Stamps:
        return _stamps(entry for folder in self._folders for entry in _entries(folder))

    def _named(self, paths: list[str], most: int = _MOST_NAMED) -> str:
        return listed_code((short_name(path, self._top) for path in paths), most)


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    """Yield what a folder holds, without what editors, Jupyter and Python write by themselves."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(".") and not entry.name.endswith(_NOT_COMPARED):
                yield entry


def _is_our_output(path: str) -> bool:
    with suppress(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(output)) for output in (1, 2))
    return False


def _stamps(entries: Iterable[os.DirEntry[str]]) -> Stamps:
    stamps = {}
    for entry in entries:
        with suppress(OSError):
            status = entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                stamps[entry.path] = (0, 0)  # its time moves with each file that comes and goes
            else:
                stamps[entry.path] = (status.st_size, status.st_mtime_ns)
    return stamps
