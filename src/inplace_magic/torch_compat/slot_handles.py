"""Reaches a node's saved tensors later on, without keeping the node alive."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.torch_api import C

_KEY = "inplace_magic.handles"
_register_hooks = C._autograd.SavedTensor.register_hooks  # as it is before any patch
_lists: dict[type, frozenset[str]] = {}  # for each class of node, its slots that hold a list


class Handles:
    """Holds the raw forms of what one node saved. The node owns it, and all others refer weakly.

    A raw form is a bare pointer into its node. It is valid for as long as the node lives, unless
    it is one of a list, which a backward pass empties. Those are left out. A custom Function's node
    is a Python object, so it can be referred to weakly and asked again.
    """

    __slots__ = ("__weakref__", "_context", "_first", "_raws")

    def __init__(self, node: nodes.Node, saved: list[tuple[str, Any, Any]], first: int) -> None:
        """`saved` is as `nodes.saved_values` gives it, and is numbered from `first`."""
        lists = _lists.get(type(node))
        if lists is None:
            lists = _lists[type(node)] = _list_slots(node)
        self._first = first
        self._raws = [None if name in lists else raw for name, _, raw in saved]
        self._context = weakref.ref(node) if lists and nodes.is_custom(node) else None
        node.metadata[_KEY] = self

    def raw(self, ordinal: int) -> Any:
        index = ordinal - self._first
        if self._context is None:
            return self._raws[index]
        context = self._context()
        saved = nodes.saved_values(context) if context else []
        return saved[index][2] if len(saved) == len(self._raws) else None


def replace_saved(
    handles: weakref.ref[Handles],
    ordinal: int,
    packed: Callable[[Tensor], Any],
    unpack: Callable[[Any], Tensor],
) -> bool:
    """Make a node hold `packed(tensor)` in place of a saved tensor, and tell whether it does.

    Nothing changes if the node or the tensor is gone, or if `packed` returns None.
    """
    was_collecting = gc.isenabled()
    gc.disable()  # a collection could free the node under the pointer
    try:
        alive = handles()
        raw = alive.raw(ordinal) if alive else None
        if raw is None or raw.unpack_hook is not None or raw.data is None:
            return False
        stand_in = packed(raw.data)
        if stand_in is not None:
            _register_hooks(raw, lambda _: stand_in, unpack)
        return stand_in is not None
    finally:
        if was_collecting:
            gc.enable()


def _list_slots(node: nodes.Node) -> frozenset[str]:
    slots = nodes.slot_names(node.__class__)
    return frozenset(name for attribute, name in slots if type(getattr(node, attribute)) is tuple)
