"""Writes code that cuts a graph off whatever holds it: a tensor, tuple, list, dict or attribute."""

from __future__ import annotations

import ast
import functools
from collections.abc import Collection, Iterable

from inplace_magic.analysis import values
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.values import Value
from inplace_magic.model.objects import (
    Constant,
    GraphNode,
    Instance,
    TensorObject,
    leaves_below,
)
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import Holder
from inplace_magic.rewrite.rules.carried_graph.attributes import lines_for_all
from inplace_magic.rewrite.rules.carried_graph.guards import guard_for, may_be_single_tensor
from inplace_magic.source import expressions
from inplace_magic.source.names import bindings_of, is_local


def nodes_in(*held: Value) -> set[GraphNode]:
    """Return the graph nodes of all the tensors inside these values."""
    tensors = (value for value in values.reachable(held) if isinstance(value, TensorObject))
    return {tensor.node for tensor in tensors if tensor.node}


def cut_off(case: Case, nodes: Collection[GraphNode]) -> frozenset[int]:
    """Return the trained leaves that no loss would reach if `nodes` were detached."""
    call = case.backward.visit.site.node
    others = (other.leaves for other in case.trace.backwards if other.visit.site.node is not call)
    still_reached = leaves_below(case.surroundings.roots, stop_at=nodes).union(*others)
    return (leaves_below(nodes) & case.program.trained) - still_reached


def require_gradient_left(case: Case, nodes: Collection[GraphNode]) -> None:
    """Decline if the failing backward would reach no leaf once `nodes` are detached."""
    if not leaves_below(case.surroundings.roots, stop_at=nodes):
        raise Declined(
            "the backward on this line would have no gradient left to compute",
            at=case.backward.visit.site,
        )


def last_name(path: ast.expr) -> str:
    """Return `state` for both `state` and `self.state`."""
    return path.attr if isinstance(path, ast.Attribute) else ast.unparse(path)


def detaching_lines(case: Case, holders: list[Holder]) -> list[str]:
    """Return the lines that detach all `holders`, without indentation."""
    return lines_for_all(case, holders, functools.partial(_lines_for_holder, case))


def detached(text: str, value: Value | None, loop_name: str = "part") -> str:
    """Return an expression for `value` without its graph. The code calls that value `text`."""
    if not isinstance(value, Instance):
        return f"{text}.detach()"
    if not value.is_a(list, tuple, dict):
        raise Declined(
            f"the results are inside a `{value.class_name}`, which has no known `detach`"
        )
    if not value.complete:
        raise Declined(f"the results are inside a `{value.class_name}` that was not seen in full")
    forms = {
        detached(loop_name, member, "each") if _has_tensor(member) else loop_name
        for member in value.items.values()
    }
    if len(forms) == 1 and not value.is_a(dict):
        return _as_comprehension(text, value, f"{forms.pop()} for {loop_name} in {text}")
    return _member_by_member(text, value, loop_name)


def _as_comprehension(text: str, value: Instance, comprehension: str) -> str:
    if value.fields:
        return f"{text}._make({comprehension})"
    return f"[{comprehension}]" if value.is_a(list) else f"tuple({comprehension})"


def _member_by_member(text: str, value: Instance, loop_name: str) -> str:
    members = {
        key: _detached_member(f"{text}[{key!r}]", member, loop_name)
        for key, member in value.items.items()
    }
    if value.is_a(dict):
        return "{" + ", ".join(f"{key!r}: {member}" for key, member in members.items()) + "}"
    listing = ", ".join(members.values())
    if value.fields:
        return f"{text}._make([{listing}])"
    return f"[{listing}]" if value.is_a(list) else f"({listing},)"


def _detached_member(text: str, value: Value, loop_name: str) -> str:
    if value == Constant(None):  # A later iteration may put a tensor there.
        return f'{text}.detach() if hasattr({text}, "detach") else {text}'
    is_state = nodes_in(value) or (isinstance(value, TensorObject) and not _is_leaf(value))
    return detached(text, value, loop_name) if is_state else text


def _lines_for_holder(case: Case, text: str, holder: Holder) -> list[str]:
    value = holder.frame.current(holder.whole)
    lines = _unguarded_lines(case, text, value, holder)
    if guard := guard_for(case, text, holder):
        return [
            f"if {guard}:",
            *(edits.indent_step(holder.frame.document) + each for each in lines),
        ]
    return lines


def _unguarded_lines(case: Case, text: str, value: Value | None, holder: Holder) -> list[str]:
    if isinstance(value, Instance) and value.is_a(dict):
        return _lines_for_dictionary(text, value)
    if isinstance(value, Instance) and value.is_a(list):
        return [f"{text}[:] = {_detached_list(text, value, holder.frame)}"]
    if isinstance(holder.whole, ast.Name) and not is_local(text, holder.frame.body):
        raise Declined(f"`{text}` is defined outside the function that would have to assign it")
    if values.is_a(value, tuple) and may_be_single_tensor(case, holder):
        return [f"{_assignment(text, value)} if isinstance({text}, tuple) else {text}.detach()"]
    return [_assignment(text, value)]


def _lines_for_dictionary(text: str, value: Instance) -> list[str]:
    members = value.items.values()
    if all(isinstance(each, Constant | TensorObject) and not _is_leaf(each) for each in members):
        # In another iteration, other entries may hold a tensor.
        pairs = f'key: part.detach() for key, part in {text}.items() if hasattr(part, "detach")'
        return [f"{text}.update({{{pairs}}})"]
    if all(map(nodes_in, members)) and (form := _common_form(members)):
        return [f"{text}.update({{key: {form} for key, held in {text}.items()}})"]
    return [
        _assignment(f"{text}[{key!r}]", member)
        for key, member in value.items.items()
        if nodes_in(member)
    ]


def _detached_list(text: str, value: Instance, frame: Frame) -> str:
    sources = (binding.source for binding in bindings_of(frame.body).get(text, ()))
    parts = expressions.walk(*filter(None, sources))
    # A list that starts with `None` in it has its places filled one by one.
    has_gaps = any(isinstance(part, ast.Constant) and part.value is None for part in parts)
    if has_gaps and (form := _common_form(filter(nodes_in, value.items.values()))):
        return f"[held if held is None else {form} for held in {text}]"
    return detached(text, value)


def _common_form(members: Iterable[Value]) -> str | None:
    """Return the expression that detaches any of `members`, called `held`, if there is one."""
    forms = {detached("held", member) for member in members}
    return forms.pop() if len(forms) == 1 else None


def _assignment(text: str, value: Value | None) -> str:
    return f"{text} = {detached(text, value)}"


def _is_leaf(value: Value) -> bool:
    return isinstance(value, TensorObject) and value.info.is_plain_leaf


def _has_tensor(value: Value) -> bool:
    return any(isinstance(each, TensorObject) for each in values.reachable([value]))
