"""Expressions by which one frame can reach the objects around it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from torch.optim import Optimizer

from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.values import Value
from inplace_magic.model.objects import Instance, TensorObject

_PATH_DEPTH = 3


def stable_paths(frame: Frame) -> Iterator[tuple[str, Value]]:
    """Yield the expressions that stand for one object whenever `frame` runs, shortest first."""
    variables = {name: frame.lookup(name) for name in [*frame.seen, *frame.globals]}
    stable = ((name, found) for name, found in variables.items() if len(found) == 1)
    waiting = deque((name, value, 0) for name, (value,) in stable)
    seen: set[Value] = set()
    while waiting:
        text, value, depth = waiting.popleft()
        if value in seen or not isinstance(value, Instance | TensorObject):
            continue
        seen.add(value)
        yield text, value
        if depth < _PATH_DEPTH:
            waiting += ((text + suffix, member, depth + 1) for suffix, member in _members(value))


def _members(owner: Value) -> Iterator[tuple[str, Value]]:
    """Yield the public members, each with the text that reaches it, such as `.a` or `[0]`."""
    if not isinstance(owner, Instance) or owner.is_a(Optimizer):
        return
    for name, member in owner.attributes.items():
        if name.isidentifier() and not name.startswith("_"):
            yield f".{name}", member
    for key, member in owner.items.items():
        if isinstance(key, int | str):
            yield f"[{key!r}]", member
