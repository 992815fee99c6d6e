"""Compares two texts line by line, in linear time if they differ in one place."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Iterable, Sequence
from itertools import takewhile

Opcode = tuple[str, int, int, int, int]


def opcodes(before: Sequence[str], after: Sequence[str]) -> list[Opcode]:
    """Act as `SequenceMatcher.get_opcodes`, which compares every pair of lines that look alike."""
    head = equal_run(before, after)
    tail = equal_run(reversed(before[head:]), reversed(after[head:]))
    end, new_end = len(before) - tail, len(after) - tail
    # Matching from the end settles a tie so that a line moves down, as it does in most rewrites.
    old, new = before[head:end][::-1], after[head:new_end][::-1]
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    found: list[Opcode] = [("equal", 0, head, 0, head)] if head else []
    for tag, start, stop, new_start, new_stop in reversed(matcher.get_opcodes()):
        found.append((tag, end - stop, end - start, new_end - new_stop, new_end - new_start))
    if tail:
        found.append(("equal", end, len(before), new_end, len(after)))
    return found


def equal_run(first: Iterable[object], second: Iterable[object]) -> int:
    """Count the items with which both begin."""
    return sum(takewhile(bool, map(operator.eq, first, second)))
