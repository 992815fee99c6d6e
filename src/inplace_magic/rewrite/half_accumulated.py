"""A failed run leaves gradients behind, and running the cell again may add to them."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Set

from torch import nn
from torch.optim import Optimizer

from inplace_magic.analysis import values
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.gradients import not_cleared_first
from inplace_magic.analysis.paths import stable_paths
from inplace_magic.diagnose.summary import Diagnosis
from inplace_magic.model.objects import TensorObject
from inplace_magic.rewrite.case import single_cases
from inplace_magic.source.names import bindings_of


def may_count_twice(diagnosis: Diagnosis) -> bool:
    """Tell whether running the code again may use the gradients that this run has left."""
    accumulated = frozenset(diagnosis.names.trace.accumulated)
    if not accumulated:
        return False
    case = next(single_cases(diagnosis), None)
    if case is None or not case.program.entries:
        return True
    frame = case.program.entries[0]
    made_anew = _leaves_made_anew(frame, ()) if frame.is_top_level else set()
    # `net = net.train()` looks the same, so the run must have been seen to make them.
    made_anew &= {memory for detail in case.trace.details() for memory in detail.born}
    return bool(not_cleared_first(case.program, accumulated) - made_anew)


def clearing_lines(diagnosis: Diagnosis, remade: Collection[str]) -> list[str]:
    """Return lines that clear those gradients. The variables in `remade` will be new by then."""
    case = next(single_cases(diagnosis), None)
    frame = next(iter(case.program.entries), None) if case else None
    if case is None or frame is None or not frame.is_top_level:
        return []
    left = set(not_cleared_first(case.program, frozenset(case.trace.accumulated)))
    left -= _leaves_made_anew(frame, remade)
    lines = []
    for line, cleared in _ways_to_clear(frame):
        if left & cleared:
            lines.append(line)
            left -= cleared
    return lines


def _leaves_made_anew(frame: Frame, remade: Collection[str]) -> set[int]:
    names = set(remade)
    for name, bindings in bindings_of(frame.body).items():
        if any(isinstance(each.source, ast.Call) and not each.is_element for each in bindings):
            names.add(name)
    leaves: set[int] = set()
    for value in map(frame.seen.get, names):
        if isinstance(value, TensorObject) and value.info.is_plain_leaf:
            leaves.add(value.info.memory)
        elif value and values.is_a(value, nn.Module):
            leaves |= values.parameters(value)
    return leaves


def _ways_to_clear(frame: Frame) -> Iterator[tuple[str, Set[int]]]:
    """Yield each line that clears gradients, with their leaves. The most usual come first."""
    paths = list(stable_paths(frame))
    for owner in (Optimizer, nn.Module):
        for path, value in paths:
            if values.is_a(value, owner):
                yield f"{path}.zero_grad()", values.parameters(value)
    for path, value in paths:
        if isinstance(value, TensorObject) and value.info.is_plain_leaf:
            yield f"{path}.grad = None", {value.info.memory}
