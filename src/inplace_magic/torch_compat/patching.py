"""Replaces an attribute for a while, and takes the replacement back from whoever picked it up."""

from __future__ import annotations

import functools
import gc
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from inplace_magic.source.live_objects import own_attributes
from inplace_magic.torch_compat.torch_api import hide_from_compiler

Function = Callable[..., Any]
Patch = AbstractContextManager[object]
_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name, _ABSENT)
    try:
        setattr(owner, name, value)
        yield
    finally:
        if vars(owner).get(name) is value:  # else the user has replaced it in turn
            if own is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, own)


def wrapped(owner: Any, name: str, make: Callable[[Function], Function], kind: Any = None) -> Patch:
    """Put `make(original)` in the place of a function, if there is one. `kind` decorates it."""
    original = getattr(owner, name, None)
    if original is None:
        return nullcontext()
    wrapper = functools.wraps(original)(make(original))
    hide_from_compiler(wrapper.__code__, callees_too=False)  # type: ignore[attr-defined]
    return _lent(owner, name, kind(wrapper) if kind else wrapper)


def wrapped_on_instances(owner: type, name: str, make: Callable[[Function], Function]) -> Patch:
    """Wrap a method, or the setter of an attribute, while `owner.name` stays the real one.

    PyTorch reads `Tensor.name` to tell `__torch_function__` what was called, and so do the
    libraries that build tables for it.
    """
    if isinstance(left := vars(owner).get(name), _Method):  # a mock has put it back after a check
        delattr(owner, name)
        if getattr(owner, name, None) is not left._real:
            setattr(owner, name, left._real)
    real = _stored(owner, name)
    is_settable = hasattr(real, "__set__")
    wrapper = make(real.__set__ if is_settable else real)
    functools.update_wrapper(wrapper, real)  # a bound method is pickled by its name
    for code in (wrapper.__code__, _Method.__get__.__code__, _Attribute.__get__.__code__):
        hide_from_compiler(code, callees_too=False)
    return _lent(owner, name, (_Attribute if is_settable else _Method)(real, wrapper))


class _Method:
    """This descriptor gives instances the wrapper, and gives the class the real method."""

    def __init__(self, real: Any, wrapper: Function) -> None:
        self._real = real
        self._wrapper = wrapper

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._real if instance is None else types.MethodType(self._wrapper, instance)

    def __eq__(self, other: object) -> bool:
        """Equal the real method, or the compiler would take this for a subclass's override."""
        return other is self or other is self._real

    def __hash__(self) -> int:
        return hash(self._real)


class _Attribute(_Method):
    """This descriptor wraps the setting of an attribute, and leaves reading it alone."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._real.__get__(instance, owner)

    def __set__(self, instance: object, value: object) -> None:
        self._wrapper(instance, value)

    def __delete__(self, instance: object) -> None:
        self._real.__delete__(instance)


def _stored(owner: Any, name: str) -> Any:
    """Return an attribute as it lies in a dictionary, before any binding."""
    places = map(vars, getattr(owner, "__mro__", [owner]))
    return next(place[name] for place in places if name in place)


@contextmanager
def _lent(owner: Any, name: str, stand_in: object) -> Iterator[None]:
    """Replace an attribute, and afterwards take the stand-in back from whoever still holds it."""
    real, holders = _stored(owner, name), sys.getrefcount(stand_in)
    try:
        with replaced(owner, name, stand_in):
            yield
    finally:
        if sys.getrefcount(stand_in) > holders:  # a library was imported meanwhile, say
            _recall(stand_in, real)


def _recall(stand_in: object, real: object) -> None:
    for holder in gc.get_referrers(stand_in):
        if type(holder) is types.CellType:
            holder.cell_contents = real
        elif type(holder) is list:
            for index, item in enumerate(holder):  # a comprehension would make a cell of our own
                if item is stand_in:
                    holder[index] = real
        elif type(holder) is set:
            holder.remove(stand_in)
            holder.add(real)
        elif type(holder) is dict:
            _recall_from_table(holder, stand_in, real)
        elif type(attributes := own_attributes(holder)) is dict:
            _recall_from_table(attributes, stand_in, real)


def _recall_from_table(table: dict[Any, Any], stand_in: object, real: object) -> None:
    # A class caches what its dictionary holds, so it has to be told of a change.
    owners = gc.get_referrers(table) if "__module__" in table else []
    kind = next((owner for owner in owners if issubclass(type(owner), type)), None)
    for key, value in list(table.items()):
        if value is stand_in and kind:
            type.__setattr__(kind, key, real)
        elif value is stand_in:
            table[key] = real
        if key is stand_in:
            table[real] = table.pop(key)
