"""Writes an edited file as a unified diff that `git apply` accepts."""

from __future__ import annotations

import difflib
import re
from pathlib import PurePath

from inplace_magic.report import EditedSource


def unified_diff(source: EditedSource) -> str:
    path = PurePath(source.file).as_posix().lstrip("/")
    # Git splits at line feeds alone, and counts a byte order mark as part of the first line.
    before, after = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (source.before, source.after))
    lines = difflib.unified_diff(before, after, f"a/{path}", f"b/{path}")
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )
