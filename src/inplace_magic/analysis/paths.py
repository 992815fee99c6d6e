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
    """Expressions that stand for the same object whenever `frame` runs, shortest first."""
    names = dict.fromkeys([*frame.seen, *frame.globals])
    stable = ((name, list(frame.lookup(name))) for name in names)
    waiting = deque((name, found[0], 0) for name, found in stable if len(found) == 1)
    seen: set[Value] = set()
    while waiting:
        text, value, depth = waiting.popleft()
        if value in seen or not isinstance(value, Instance | TensorObject):
            continue
        seen.add(value)
        yield text, value
        if isinstance(value, Instance) and depth < _PATH_DEPTH and not value.is_a(Optimizer):
            public = (n for n in value.attributes if n.isidentifier() and not n.startswith("_"))
            waiting += ((f"{text}.{n}", value.attributes[n], depth + 1) for n in public)
            keyed = ((k, v) for k, v in value.items.items() if isinstance(k, int | str))
            waiting += ((f"{text}[{key!r}]", member, depth + 1) for key, member in keyed)
