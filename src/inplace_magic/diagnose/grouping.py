"""Two ways to sort items by a key. Both keep the order in which the items came."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def first_of_each(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[Item]:
    return [group[0] for group in grouped(items, key).values()]
