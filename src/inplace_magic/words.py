"""Small pieces of English that every stage puts into its messages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

NAMELESS = "an unnamed parameter"  # as the JSON lists it


def quoted(name: str | None, otherwise: str = "a tensor") -> str:
    if name == NAMELESS:
        return "a tensor that has no variable"
    return f"`{name}`" if name else otherwise


def listed(items: Sequence[str], most: int = 3) -> str:
    """Return "a, b and c". A list that is two or more too long ends as in "and 4 more"."""
    if len(items) > most + 1:
        items = [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def listed_code(names: Iterable[str], most: int = 3) -> str:
    return listed([quoted(name) for name in names], most)


def counted(number: int, noun: str, plural: str | None = None) -> str:
    if number != 1:
        noun = plural or f"{noun}s"
    return f"{number:,} {noun}"


def in_bytes(number: int) -> str:
    """Return a size as "12 bytes", "32 KB" or "1.5 MB"."""
    for unit, size in (("GB", 2**30), ("MB", 2**20), ("KB", 2**10)):
        if number >= size:
            return f"{round(number / size, 1):,g} {unit}"
    return counted(number, "byte")
