"""Expressions by which one frame can reach the objects around it."""

from __future__ import annotations

import ast
from collections import Counter, deque
from collections.abc import Iterator

from torch.optim import Optimizer

from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.values import Value
from inplace_magic.model.objects import Instance, TensorObject
from inplace_magic.source.names import own_nodes

_PATH_DEPTH = 3


def stable_paths(frame: Frame) -> Iterator[tuple[str, Value]]:
    """Yield the expressions that stand for one object whenever `frame` runs, shortest first."""
    waiting = deque((name, value, 0) for value, name in _stable_variables(frame).items())
    seen: set[Value] = set()
    while waiting:
        text, value, depth = waiting.popleft()
        if value in seen or not isinstance(value, Instance | TensorObject):
            continue
        seen.add(value)
        yield text, value
        if depth < _PATH_DEPTH:
            waiting += ((text + suffix, member, depth + 1) for suffix, member in _members(value))


def _stable_variables(frame: Frame) -> dict[Value, str]:
    """Name each object that a variable always holds.

    Of two names, the one whose attributes the code reads more often wins. On another branch the
    other may be a wrapper, such as `DataParallel`, that lacks them.
    """
    owners = (n.value for n in own_nodes(*frame.statements) if isinstance(n, ast.Attribute))
    uses = Counter(owner.id for owner in owners if isinstance(owner, ast.Name))
    names: dict[Value, str] = {}
    for name in [*frame.seen, *frame.globals]:
        match list(frame.lookup(name)):
            case [value] if value not in names or uses[name] > uses[names[value]]:
                names[value] = name
    return names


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
