"""A list in a file, which several processes add to and which outlives each of them."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass
class SharedLog:
    path: Path
    _position: int = 0

    def add(self, *entry: str) -> None:
        # One write of a whole line cannot be split by another process's.
        with self.path.open("ab") as file:
            file.write(json.dumps(entry).encode() + b"\n")

    def news(self) -> list[list[str]]:
        """Return the entries that any process has added since the last call."""
        content, start = b"", self._position
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(start, os.SEEK_SET)
            content = file.read()
        end = content.rfind(b"\n") + 1
        self._position = start + end
        entries = []
        for line in content[:end].splitlines():
            with suppress(ValueError):  # a full disk has cut it short, so nothing came of it
                entries.append(json.loads(line))
        return entries
