"""Walks the user's live objects, within a budget and without running any of the user's code.

Attributes are read from `__dict__`, and items through the built-in container's own methods. So no
property, `__getattr__` or `__iter__` of the user's is ever called.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import compress, islice
from types import FunctionType, MappingProxyType
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from inplace_magic.source.registry import is_installed

COLLECTIONS = (list, tuple, deque, set, frozenset)
MODULE_TABLES = ("_parameters", "_buffers", "_modules")

Entry = TypeVar("Entry")


class Walk(Generic[Entry]):
    """A walk goes through objects breadth first, so that each is reached by its shortest path.

    Iterating yields the waiting entries, including those that are added on the way. The caller
    decides which objects to enter, reads them with the functions of this module, and pays for what
    it looks at. A program may hold millions of objects, so a walk may end before it has seen all.
    """

    def __init__(self, budget: int, starts: Iterable[Entry] = ()) -> None:
        self.budget = budget  # what is left of it
        self._waiting = deque(starts)
        self._met: set[tuple[int, Hashable]] = set()

    def __iter__(self) -> Iterator[Entry]:
        while self._waiting:
            yield self._waiting.popleft()

    def add(self, *entries: Entry) -> None:
        self._waiting += entries

    def meets_first(self, value: object, role: Hashable = None) -> bool:
        """Note `value`, and tell whether the walk had not yet met it in this role."""
        key = (id(value), role)
        is_new = key not in self._met
        self._met.add(key)
        return is_new

    def pay(self, objects: int = 1) -> bool:
        """Take so many objects from the budget, or return False if it does not cover them."""
        if objects > self.budget:
            return False
        self.budget -= objects
        return True


def is_a(value: object, kind: type | tuple[type, ...]) -> bool:
    """Act as `isinstance`, but never read `__class__`, which lazy proxies compute."""
    return issubclass(type(value), kind)


def is_user_class(kind: type) -> bool:
    filename = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if filename is None:
        return kind.__module__.partition(".")[0] not in sys.stdlib_module_names
    return not is_installed(filename)


def own_attributes(owner: object) -> Mapping[str, Any]:
    try:
        attributes = object.__getattribute__(owner, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if is_a(attributes, (dict, MappingProxyType)) else {}


def items_of(container: Any, limit: int) -> list[tuple[Any, Any]]:
    """Return the first items of a dict or a built-in collection, each with its key or index."""
    if is_a(container, dict):
        return list(islice(dict.items(container), limit))
    kind: Any
    for kind in COLLECTIONS:
        if is_a(container, kind):
            return list(enumerate(islice(kind.__iter__(container), limit)))
    return []


def tables_of(module: nn.Module) -> dict[str, dict[str, Any]]:
    """Return a module's parameters, buffers and submodules, by the name of their table."""
    attributes = own_attributes(module)
    # A scripted module keeps its tables in objects that only look like dicts.
    return {name: dict(attributes.get(name, {}).items()) for name in MODULE_TABLES}


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the variables that a function shares with the functions around it."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not yet assigned
            variables[name] = cell.cell_contents
    return variables


def live_instances(kind: type) -> list[Any]:
    """Return every instance of `kind` that the garbage collector knows."""
    everything = gc.get_objects()
    # This does what `is_a` does, without a Python call for each of a million objects.
    fits = map(functools.partial(type.__subclasscheck__, kind), map(type, everything))
    found = list(compress(everything, fits))
    # Torch 2.6 empties a tensor that only C++ held, unless it is told that Python holds it too.
    native: Any = kind
    if kind is Tensor and hasattr(native, "_fix_weakref"):
        found = list(filter(native._use_count, found))  # some are empty already
        for tensor in found:
            native._fix_weakref(tensor)
    return found
