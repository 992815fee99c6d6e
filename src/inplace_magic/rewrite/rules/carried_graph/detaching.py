"""Statements that cut a graph off whatever holds it: tensors, tuples, lists, dicts, attributes."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from torch import nn

from inplace_magic.analysis import values
from inplace_magic.analysis.bindings import bindings_of, is_local, own_nodes
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.liveness import is_read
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

_MOST_LINES = 4


def cut_off(case: Case, nodes: list[GraphNode]) -> frozenset[int]:
    """Return the trained leaves that no loss would reach if `nodes` were detached."""
    roots, line = case.program.surroundings.roots, case.backward.visit.site.node
    others = (other.leaves for other in case.trace.backwards if other.visit.site.node is not line)
    reached = leaves_below(roots, nodes).union(*others)
    return leaves_below(nodes) & case.program.trained - reached


def in_use(
    holders: Iterable[Holder], statement: ast.stmt, *, inclusive: bool = False
) -> list[Holder]:
    """Those that can be assigned at `statement`, and may be read after it."""
    found: dict[object, Holder] = {}
    for holder in holders:
        whole, frame = holder.whole, holder.frame
        if isinstance(whole, ast.Attribute):
            found.setdefault((frame.current(whole.value), whole.attr), holder)
        elif isinstance(whole, ast.Name):
            is_variable = whole is holder.path
            is_used = is_read(whole.id, frame.body, statement, inclusive=inclusive)
            if (is_used and is_local(whole.id, frame.body)) or not (
                is_variable or is_local(whole.id, frame.body)
            ):
                found.setdefault(whole.id, holder)
    return list(found.values())


def detaching(case: Case, holders: list[Holder]) -> list[str]:
    """The lines, without indentation."""
    wholes = {ast.unparse(holder.whole): holder for holder in holders}
    several = list(wholes.values()) if len(wholes) > _MOST_LINES else []
    if several and (lines := _in_each_item(case, several) or _in_each_module(case, several)):
        return lines
    lines = []
    for text, holder in wholes.items():
        value = holder.frame.current(holder.whole)
        if isinstance(value, Instance) and value.is_a(dict):
            lines += _in_dictionary(text, value)
        elif isinstance(value, Instance) and value.is_a(list):
            lines.append(f"{text}[:] = {_of_list(holder, value)}")
        elif isinstance(holder.whole, ast.Name) and not is_local(text, holder.frame.body):
            raise Declined
        elif _is_reset(case, holder.whole):
            step = edits.indent_step(holder.frame.document)
            lines += [f"if {text} is not None:", step + _assignment(text, value)]
        else:
            lines.append(_assignment(text, value))
    return lines


def _is_reset(case: Case, holder: ast.expr) -> bool:
    """Whether some iteration may give it None, as at the end of an episode."""
    name = getattr(holder, "attr", None) or ast.unparse(holder)
    for frame in case.program.frames:
        for node in own_nodes(*frame.statements):
            match node:
                case ast.Assign([ast.Name(target) | ast.Attribute(attr=target)], value) if (
                    target == name
                ):
                    is_conditional = isinstance(value, ast.IfExp) or isinstance(
                        frame.document.parent(node), ast.If
                    )
                    is_repeated = not frame.is_top_level or frame.document.loops_around(node)
                    if is_conditional and is_repeated and Constant(None) in frame.resolve(value):
                        return True
    return False


def _of_list(holder: Holder, value: Instance) -> str:
    text = ast.unparse(holder.whole)
    sources = (binding.source for binding in bindings_of(holder.frame.body).get(text, ()))
    parts = expressions.walk(*filter(None, sources))
    if any(isinstance(part, ast.Constant) and part.value is None for part in parts):
        forms = {detached("held", member) for member in value.items.values() if _has_graph(member)}
        if len(forms) == 1:  # its places are filled one by one
            return f"[held if held is None else {forms.pop()} for held in {text}]"
    return detached(text, value)


def _in_dictionary(text: str, value: Instance) -> list[str]:
    members = value.items.values()
    is_flat = all(isinstance(m, Constant | TensorObject) and not _is_leaf(m) for m in members)
    if is_flat:  # in another iteration, other entries may hold a tensor
        pairs = f'key: part.detach() for key, part in {text}.items() if hasattr(part, "detach")'
        return [f"{text}.update({{{pairs}}})"]
    if all(map(_has_graph, members)) and len(forms := {detached("held", m) for m in members}) == 1:
        return [f"{text}.update({{key: {forms.pop()} for key, held in {text}.items()}})"]
    keys = (key for key, member in value.items.items() if _has_graph(member))
    return [_assignment(f"{text}[{key!r}]", value.items[key]) for key in keys]


def _assignment(text: str, value: Value | None) -> str:
    return f"{text} = {detached(text, value)}"


def detached(text: str, value: Value | None, part: str = "part") -> str:
    """An expression for `value`, which `text` stands for, without its graph."""
    if not isinstance(value, Instance):
        return f"{text}.detach()"
    if not value.is_a(list, tuple, dict) or not value.complete:
        raise Declined
    inner = {
        k: detached(part, v, "each") if _is_or_has_tensor(v) else part
        for k, v in value.items.items()
    }
    if len(set(inner.values())) == 1 and not value.is_a(dict):
        each = f"{next(iter(inner.values()))} for {part} in {text}"
        if value.fields:
            return f"{text}._make({each})"
        return f"[{each}]" if value.is_a(list) else f"tuple({each})"
    members = {
        key: _member(f"{text}[{key!r}]", member, part) for key, member in value.items.items()
    }
    if value.is_a(dict):
        return "{" + ", ".join(f"{key!r}: {member}" for key, member in members.items()) + "}"
    listing = ", ".join(members.values())
    if value.fields:
        return f"{text}._make([{listing}])"
    return f"[{listing}]" if value.is_a(list) else f"({listing},)"


def _member(text: str, value: Value, part: str) -> str:
    if value == Constant(None):  # for now
        return f'{text}.detach() if hasattr({text}, "detach") else {text}'
    is_state = _has_graph(value) or (isinstance(value, TensorObject) and not _is_leaf(value))
    return detached(text, value, part) if is_state else text


def _is_leaf(value: Value) -> bool:
    return isinstance(value, TensorObject) and value.info.is_plain_leaf


def _is_or_has_tensor(value: Value) -> bool:
    return any(isinstance(each, TensorObject) for each in values.reachable([value]))


def _has_graph(value: Value) -> bool:
    return any(isinstance(each, TensorObject) and each.node for each in values.reachable([value]))


def _in_each_item(case: Case, holders: list[Holder]) -> list[str] | None:
    """One loop for the same attributes on every item of a list."""
    frame, found = holders[0].frame, []
    for holder in holders:
        match holder.whole:
            case ast.Attribute(ast.Subscript(listing), name):
                found.append((ast.unparse(listing), name, frame.current(listing), holder))
    held = {name: frame.current(holder.whole) for _, name, _, holder in found}
    match list({(text, value) for text, _, value, _ in found}):
        case [(text, Instance(items=items) as whole)] if not whole.is_a(dict):
            if len(holders) == len(found) == len(items) * len(held):
                each, step = (
                    case.program.unused_name("layer", frame),
                    edits.indent_step(frame.document),
                )
                lines = (
                    step + _assignment(f"{each}.{name}", value) for name, value in held.items()
                )
                return [f"for {each} in {text}:", *lines]
    return None


def _in_each_module(case: Case, holders: list[Holder]) -> list[str] | None:
    """One loop for the same attributes on every layer of a class."""
    frame = holders[0].frame
    attributes = [h.whole for h in holders if isinstance(h.whole, ast.Attribute)]
    owners = {frame.current(each.value) for each in attributes}
    classes = {owner.class_name if isinstance(owner, Instance) else "" for owner in owners}
    root = _common_module(frame, attributes)
    if root is None or len(attributes) < len(holders) or len(classes) != 1:
        return None
    model = frame.current(root)
    assert isinstance(model, Instance)
    if {each for each in values.submodules(model) if each.class_name in classes} != owners:
        return None
    name, step = case.program.unused_name("module", frame), edits.indent_step(frame.document)
    held = {each.attr: frame.current(each) for each in attributes}
    return [
        f"for {name} in {ast.unparse(root)}.modules():",
        f'{step}if type({name}).__name__ == "{classes.pop()}":',
        *(step * 2 + _assignment(f"{name}.{attr}", value) for attr, value in held.items()),
    ]


def _common_module(frame: Frame, paths: list[ast.Attribute]) -> ast.expr | None:
    shared = [{ast.unparse(part) for part in expressions.chain(path)} for path in paths]
    options = expressions.chain(paths[0]) if paths else ()
    is_common = (p for p in options if all(ast.unparse(p) in each for each in shared))
    return next((p for p in is_common if values.is_a(frame.current(p) or OPAQUE, nn.Module)), None)
