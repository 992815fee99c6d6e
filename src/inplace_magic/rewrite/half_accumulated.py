"""Lines that clear the gradients of a failed run, where the cell would add to them."""

from __future__ import annotations

import ast
from collections.abc import Collection

from torch import nn
from torch.optim import Optimizer

from inplace_magic.analysis import values
from inplace_magic.analysis.bindings import bindings_of
from inplace_magic.analysis.gradients import not_cleared_first
from inplace_magic.analysis.paths import stable_paths
from inplace_magic.diagnose.summary import Diagnosis
from inplace_magic.model.objects import TensorObject
from inplace_magic.rewrite.situations import cases


def may_count_twice(diagnosis: Diagnosis) -> bool:
    """False if the checked code is seen to clear the gradients of this run before it uses any."""
    accumulated = frozenset(diagnosis.names.trace.accumulated)
    case, _ = next(cases(diagnosis), (None, None)) if accumulated else (None, None)
    if case is None or not case.program.entries:
        return bool(accumulated)
    return bool(not_cleared_first(case.program, accumulated))


def clearing_lines(diagnosis: Diagnosis, remade: Collection[str]) -> list[str]:
    """`remade` are the variables that will have new objects by then."""
    case, _ = next(cases(diagnosis), (None, None))
    frame = next(iter(case.program.entries), None) if case else None
    if case is None or frame is None or not frame.is_top_level:
        return []
    left = set(not_cleared_first(case.program, frozenset(case.trace.accumulated)))
    made = (
        name
        for name, bound in bindings_of(frame.body).items()
        if any(isinstance(each.source, ast.Call) and not each.is_element for each in bound)
    )
    for value in (frame.seen.get(name) for name in {*remade, *made}):
        if isinstance(value, TensorObject):
            left.discard(value.info.memory if value.info.is_plain_leaf else 0)
        elif value and values.is_a(value, nn.Module):
            left -= values.parameters(value)
    lines = []
    paths = list(stable_paths(frame))
    for kind in (Optimizer, nn.Module):
        for text, value in paths:
            if values.is_a(value, kind) and left & values.parameters(value):
                lines.append(f"{text}.zero_grad()")
                left -= values.parameters(value)
    for text, value in paths:
        if (
            isinstance(value, TensorObject)
            and value.info.is_plain_leaf
            and value.info.memory in left
        ):
            lines.append(f"{text}.grad = None")
            left.remove(value.info.memory)
    return lines
