"""State that was a tensor at the fault may be `None` or a number in another iteration."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from inplace_magic.analysis import values
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.values import Value
from inplace_magic.model.objects import Constant, Instance
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.old_graph import Holder
from inplace_magic.rewrite.rules.carried_graph.attributes import settings_of_holder
from inplace_magic.source.document import Function
from inplace_magic.source.names import own_nodes

_NUMBER = Constant(0)


def guard_for(case: Case, text: str, holder: Holder) -> str | None:
    """Return the condition under which the holder can be detached, or None if it always can."""
    starts, resets, is_always_computed = _constants_assigned(case, holder)
    constants = resets if is_always_computed else resets | starts
    value = holder.frame.current(holder.whole)
    return _condition(case, text, holder, value, constants) if constants else None


def guard_on_entry(case: Case, holder: Holder, value: Value) -> str:
    """Return that condition for the top of a method, whose first call finds the starting value."""
    starts, resets, _ = _constants_assigned(case, holder)
    return _condition(case, ast.unparse(holder.whole), holder, value, starts | resets)


def _condition(
    case: Case, text: str, holder: Holder, value: Value | None, constants: set[Constant]
) -> str:
    if constants <= {Constant(None)}:
        return f"{text} is not None"
    if isinstance(value, Instance):
        kind = next(each for each in (list, dict, tuple) if value.is_a(each))
        return f"isinstance({text}, {kind.__name__})"
    torch, imports = case.torch(holder.frame)
    return f'hasattr({text}, "detach")' if imports else f"{torch}.is_tensor({text})"


def may_be_single_tensor(case: Case, holder: Holder) -> bool:
    """Tell whether a tuple is one tensor under other settings, as for an LSTM and a GRU."""
    for assignment, value, frame in _assignments(case, holder):
        found = frame.resolve(value) if isinstance(assignment, ast.Assign) else ()
        if any(values.is_a(each, list, tuple) for each in found) and values.COMPUTED in found:
            return True
    return False


class _Assigned(NamedTuple):
    starts: set[Constant]
    resets: set[Constant]  # which only some iterations assign
    is_always_computed: bool  # so that no starting value lasts until a backward


def _constants_assigned(case: Case, holder: Holder) -> _Assigned:
    first_values = (setting.statement.value for setting in settings_of_holder(holder))
    starts = {Constant(each.value) for each in first_values if isinstance(each, ast.Constant)}
    resets: set[Constant] = set()
    is_always_computed = False
    for assignment, value, frame in _assignments(case, holder):
        constants = set() if isinstance(assignment, ast.AugAssign) else _constants(value, frame)
        is_in_branch = _is_in_branch(assignment, frame)
        is_repeated = not frame.is_top_level or bool(frame.document.loops_around(assignment))
        is_start = isinstance(value, ast.Constant) and not is_in_branch
        (resets if is_repeated and not is_start else starts).update(constants)
        is_always_computed |= is_repeated and not (constants or is_in_branch)
    return _Assigned(starts, resets, is_always_computed)


def _assignments(case: Case, holder: Holder) -> Iterator[tuple[ast.stmt, ast.expr, Frame]]:
    """Yield the assignments to the holder. An attribute goes by its name, whoever owns it."""
    is_variable = isinstance(holder.whole, ast.Name)
    for frame in [holder.frame] if is_variable else case.program.frames:
        for node in own_nodes(*frame.statements):
            if isinstance(node, ast.Assign | ast.AugAssign):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    for value in _values_for(holder.whole, target, node.value):
                        yield node, value, frame


def _values_for(whole: ast.expr, target: ast.expr, value: ast.expr) -> Iterator[ast.expr]:
    match whole, target, value:
        case _, ast.Tuple(targets), ast.Tuple(parts) if len(targets) == len(parts):
            for each, part in zip(targets, parts, strict=True):
                yield from _values_for(whole, each, part)
        case _, ast.Tuple(targets), _:
            for each in targets:
                yield from _values_for(whole, each, value)
        case (ast.Name(a), ast.Name(b), _) | (ast.Attribute(_, a), ast.Attribute(_, b), _):
            if a == b:
                yield value


def _constants(value: ast.expr, frame: Frame) -> set[Constant]:
    """Return the constants that `value` may give. One number stands for all that are computed."""
    match value:
        case ast.IfExp(_, first, second):
            return _constants(first, frame) | _constants(second, frame)
        case ast.Call(func, [_, _, *_] as parts) if frame.refers_to(func, min, max):
            return set().union(*(_constants(part, frame) for part in parts))
        case ast.Call(func) if frame.refers_to(func, float, int):
            return {_NUMBER}
        case ast.Call(ast.Attribute(_, "item"), []):
            return {_NUMBER}
    return {each for each in frame.resolve(value) if isinstance(each, Constant)}


def _is_in_branch(statement: ast.stmt, frame: Frame) -> bool:
    for parent in frame.document.ancestors(statement):
        if isinstance(parent, ast.If):
            return True
        if isinstance(parent, ast.For | ast.While | Function):
            break
    return False
