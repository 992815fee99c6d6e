"""Replaces an attribute for a while."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from inplace_magic.trace.torch_api import hide_from_compiler

Function = Callable[..., Any]
_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name, _ABSENT)
    try:
        setattr(owner, name, value)
        yield
    finally:
        if vars(owner).get(name) is value:  # else the user has replaced it in turn
            delattr(owner, name) if own is _ABSENT else setattr(owner, name, own)


def wrapped(
    owner: Any, name: str, make: Callable[[Function], Function], kind: Any = None
) -> AbstractContextManager[None]:
    """Puts `make(original)` in the place of a function, if there is one. `kind` decorates it."""
    original = getattr(owner, name, None)
    if original is None:
        return nullcontext()
    wrapper = functools.wraps(original)(make(original))
    hide_from_compiler(wrapper.__code__, callees_too=False)  # type: ignore[attr-defined]
    return replaced(owner, name, kind(wrapper) if kind else wrapper)
