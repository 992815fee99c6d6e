"""Writes code that cuts a graph off whatever holds it: a tensor, tuple, list, dict or attribute."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable

from torch import nn

from inplace_magic.analysis import values
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.values import Value
from inplace_magic.model.objects import (
    OPAQUE,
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
from inplace_magic.source import expressions
from inplace_magic.source.document import Document
from inplace_magic.source.names import bindings_of, is_local, own_nodes

_MOST_LINES = 4  # More holders than this are detached in a loop, where that can be done.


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


def last_name(path: ast.expr) -> str:
    """Return `state` for both `state` and `self.state`."""
    return path.attr if isinstance(path, ast.Attribute) else ast.unparse(path)


def detaching_lines(case: Case, holders: list[Holder]) -> list[str]:
    """Return the lines that detach all `holders`, without indentation."""
    distinct = list({ast.unparse(holder.whole): holder for holder in holders}.values())
    if len(distinct) > _MOST_LINES and (
        loop := _loop_over_items(case, distinct) or _loop_over_modules(case, distinct)
    ):
        return loop
    return [line for holder in distinct for line in _lines_for_holder(case, holder)]


def detaching_unless_none(text: str, value: Value | None, document: Document) -> list[str]:
    return [f"if {text} is not None:", edits.indent_step(document) + _assignment(text, value)]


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


def _lines_for_holder(case: Case, holder: Holder) -> list[str]:
    text, value = ast.unparse(holder.whole), holder.frame.current(holder.whole)
    if isinstance(value, Instance) and value.is_a(dict):
        return _lines_for_dictionary(text, value)
    if isinstance(value, Instance) and value.is_a(list):
        return [f"{text}[:] = {_detached_list(text, value, holder.frame)}"]
    if isinstance(holder.whole, ast.Name) and not is_local(text, holder.frame.body):
        raise Declined(f"`{text}` is defined outside the function that would have to assign it")
    if _may_be_reset(case, last_name(holder.whole)):
        return detaching_unless_none(text, value, holder.frame.document)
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


def _may_be_reset(case: Case, name: str) -> bool:
    """Say whether some iteration may set `name` to None, as at the end of an episode."""
    for frame in case.program.frames:
        for node in own_nodes(*frame.statements):
            match node:
                case ast.Assign([ast.Name(target) | ast.Attribute(attr=target)]) if target == name:
                    if _sometimes_assigns_none(node, frame):
                        return True
    return False


def _sometimes_assigns_none(assignment: ast.Assign, frame: Frame) -> bool:
    parent = frame.document.parent(assignment)
    is_conditional = isinstance(assignment.value, ast.IfExp) or isinstance(parent, ast.If)
    is_repeated = not frame.is_top_level or bool(frame.document.loops_around(assignment))
    return is_conditional and is_repeated and Constant(None) in frame.resolve(assignment.value)


def _is_leaf(value: Value) -> bool:
    return isinstance(value, TensorObject) and value.info.is_plain_leaf


def _has_tensor(value: Value) -> bool:
    return any(isinstance(each, TensorObject) for each in values.reachable([value]))


def _loop_over_items(case: Case, holders: list[Holder]) -> list[str] | None:
    """Return one loop, if the holders are the same attributes on every item of a list."""
    frame = holders[0].frame
    listings: dict[str, Value | None] = {}
    attributes: dict[str, Value | None] = {}
    for holder in holders:
        match holder.whole:
            case ast.Attribute(ast.Subscript(listing), attribute):
                listings[ast.unparse(listing)] = frame.current(listing)
                attributes[attribute] = frame.current(holder.whole)
            case _:
                return None
    (text, layers), *others = listings.items()
    if others or not isinstance(layers, Instance) or layers.is_a(dict):
        return None
    if len(holders) != len(layers.items) * len(attributes):
        return None
    name, indent = case.program.unused_name("layer", frame), edits.indent_step(frame.document)
    return [f"for {name} in {text}:", *_attribute_lines(name, attributes, indent)]


def _loop_over_modules(case: Case, holders: list[Holder]) -> list[str] | None:
    """Return one loop, if the holders are attributes on every layer of one class in a model."""
    frame = holders[0].frame
    paths = [holder.whole for holder in holders if isinstance(holder.whole, ast.Attribute)]
    model = _common_module(frame, paths) if len(paths) == len(holders) else None
    if model is None:
        return None
    class_name = _class_of_all({frame.current(path.value) for path in paths}, frame.current(model))
    if class_name is None:
        return None
    name, indent = case.program.unused_name("module", frame), edits.indent_step(frame.document)
    attributes = {path.attr: frame.current(path) for path in paths}
    return [
        f"for {name} in {ast.unparse(model)}.modules():",
        f'{indent}if type({name}).__name__ == "{class_name}":',
        *_attribute_lines(name, attributes, indent * 2),
    ]


def _attribute_lines(owner: str, attributes: dict[str, Value | None], indent: str) -> list[str]:
    return [indent + _assignment(f"{owner}.{name}", value) for name, value in attributes.items()]


def _common_module(frame: Frame, paths: list[ast.Attribute]) -> ast.expr | None:
    """Return the longest path to a module that all of `paths` start with."""
    prefixes = (set(map(ast.unparse, expressions.chain(path))) for path in paths)
    shared = set.intersection(*prefixes)
    for prefix in expressions.chain(paths[0]):
        if ast.unparse(prefix) in shared and values.is_a(
            frame.current(prefix) or OPAQUE, nn.Module
        ):
            return prefix
    return None


def _class_of_all(layers: set[Value | None], model: Value | None) -> str | None:
    """Return the name of a class, if `layers` are exactly the layers of that class in `model`."""
    some = next(iter(layers))
    if not (isinstance(some, Instance) and isinstance(model, Instance)):
        return None
    alike = {each for each in values.submodules(model) if each.class_name == some.class_name}
    return some.class_name if alike == layers else None
