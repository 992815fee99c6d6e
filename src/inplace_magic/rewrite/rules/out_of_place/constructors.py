"""Finds the calls that built some in-place layers, and edits `inplace=True` out of them."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.frames import Frame
from inplace_magic.model.objects import Installed, Instance, UserFunction
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.edits import Edit
from inplace_magic.source import expressions
from inplace_magic.source.names import names_read, names_surely_bound


class _Constructor(NamedTuple):
    """A constructor is a call that is given a value for `inplace`, and may build a layer."""

    call: ast.Call
    frame: Frame
    layers: set[Instance] | None  # those that it built, if its statement shows where they went


def in_place_layers(case: Case) -> list[Instance]:
    modules = (each for each in _instances(case) if each.is_a(nn.Module))
    return [module for module in modules if torch_facts.is_in_place_layer(module)]


def without_inplace(case: Case, needed: set[Instance], allowed: Collection[Instance]) -> list[Edit]:
    """Return edits that build the `needed` layers without `inplace`, and only `allowed` others.

    The list is empty if there are no such edits.
    """
    constructors = list(_constructors(case))
    chosen = [each for each in constructors if needed.intersection(each.layers or ())]
    changed = _built_by(chosen)
    if kinds := {layer.bases[0] for layer in needed - changed}:
        suspects = _suspects(constructors, kinds)
        if not suspects:
            return []
        changed |= _may_be_built_by(case, suspects, kinds) - _built_by(constructors)
        chosen += suspects
    found = list(filter(None, map(_switched_off, chosen)))
    return found if len(found) == len(chosen) and changed.issubset(allowed) else []


def _built_by(constructors: list[_Constructor]) -> set[Instance]:
    return {layer for each in constructors for layer in each.layers or ()}


def _suspects(constructors: list[_Constructor], kinds: set[type]) -> list[_Constructor]:
    """Return the calls that may have built layers of these kinds, if it is safe to edit them."""
    unplaced = [each for each in constructors if each.layers is None]
    suspects = [each for each in unplaced if _names(each, kinds) or _may_pick(each, kinds)]
    # With several sources, some of these calls may belong to another model.
    is_one_source = len({each.frame.document for each in suspects}) == 1
    return suspects if is_one_source and not any(map(_is_optional, suspects)) else []


def _may_be_built_by(case: Case, suspects: list[_Constructor], kinds: set[type]) -> set[Instance]:
    if any(_may_pick(each, kinds) for each in suspects):
        kinds = {nn.Module}
    return {layer for layer in in_place_layers(case) if layer.is_a(*kinds)}


def attribute_without_inplace(layer: ast.expr, frame: Frame) -> list[Edit]:
    """Return such edits for a layer like `self.relu`, going by the text of its class alone."""
    calls = (node for node in ast.walk(class_around(layer, frame)) if isinstance(node, ast.Call))
    found = []
    for call in filter(_flag, calls):
        holder, path = _destination(call, frame)
        if holder and not path and ast.unparse(holder) == ast.unparse(layer):
            found.append(_switched_off(_Constructor(call, frame, None)))
    return list(filter(None, found)) if all(found) else []


def class_around(node: ast.expr, frame: Frame) -> ast.AST:
    classes = (each for each in frame.document.ancestors(node) if isinstance(each, ast.ClassDef))
    return next(classes, frame.body)


def _instances(case: Case) -> Iterator[Instance]:
    return (value for value in case.surroundings.everything if isinstance(value, Instance))


def _constructors(case: Case) -> Iterator[_Constructor]:
    for statement, frame in _current_statements(case):
        for call in ast.walk(statement):
            if not (isinstance(call, ast.Call) and _flag(call)):
                continue
            if isinstance(statement, ast.ClassDef):
                yield from _in_class(case, statement, call, frame)
                continue
            holder, path = _destination(call, frame)
            is_global = holder and frame.document.scope_of(call) is frame.body
            found = [frame.current(holder)] if holder and is_global else []
            yield _Constructor(call, frame, _layers_at(found, path))


def _current_statements(case: Case) -> Iterator[tuple[ast.stmt, Frame]]:
    """Yield the top-level statements of all sources, except those that a later cell replaced."""
    functions = [each for each in case.surroundings.everything if isinstance(each, UserFunction)]
    documents = [*case.diagnosis.documents(), *(function.document for function in functions)]
    live = {function.node for function in functions}
    later_code: set[str] = set()
    later_names: set[str] = set()
    for frame in case.program.top_levels(documents):
        statements = frame.statements
        for statement in statements:
            is_redefined = not later_names.isdisjoint(names_surely_bound(statement))
            is_replaced = frame.document.is_cell and (
                is_redefined or ast.unparse(statement) in later_code
            )
            if not (is_replaced and live.isdisjoint(ast.walk(statement))):
                yield statement, frame
        if frame.document.is_cell:
            later_code.update(map(ast.unparse, statements))
            later_names.update(*map(names_surely_bound, statements))


def _in_class(
    case: Case, definition: ast.ClassDef, call: ast.Call, frame: Frame
) -> Iterator[_Constructor]:
    """Yield the constructor, unless its class is unused, and so has no object to judge it by."""
    owners = [each for each in _instances(case) if _has_method_of(each, definition)]
    bases = (base for each in frame.statements for base in getattr(each, "bases", ()))
    match _destination(call, frame):
        case ast.Attribute(ast.Name("self"), name), path if owners:
            members = [owner.attributes.get(name) for owner in owners]
            if layers := _layers_at(members, path):
                yield _Constructor(call, frame, layers)
        case _ if owners or definition.name in names_read(*bases):
            yield _Constructor(call, frame, None)


def _has_method_of(instance: Instance, definition: ast.ClassDef) -> bool:
    members = instance.user_class.attributes.values() if instance.user_class else ()
    return any(isinstance(each, UserFunction) and each.node in definition.body for each in members)


def _flag(call: ast.Call) -> ast.expr | None:
    """Return the argument for `inplace`, unless it is plainly False."""
    if named := expressions.keyword(call, "inplace"):
        return None if getattr(named.value, "value", None) is False else named.value
    last = call.args[-1] if call.args and _calls_torch_layer(call) else None
    return last if getattr(last, "value", None) is True else None


def _calls_torch_layer(call: ast.Call) -> bool:
    layer = getattr(nn, expressions.called_name(call) or "", None)
    return "inplace" in getattr(layer, "__constants__", ())


def _destination(call: ast.Call, frame: Frame) -> tuple[ast.expr | None, list[int]]:
    """Return `self.head` and `[1]` for the second call in `self.head = Sequential(a(), b())`."""
    document, path = frame.document, list[int]()
    while isinstance(outer := document.parent(call), ast.Call) and call in outer.args:
        before = outer.args[: outer.args.index(call)]
        is_counted = not any(isinstance(each, ast.Starred) for each in before)
        if not (is_counted and frame.refers_to(outer.func, nn.Sequential)):
            break
        path.insert(0, len(before))
        call = outer
    return expressions.assigned_name(document.statement_of(call), call), path


def _layers_at(found: Sequence[values.Value | None], path: list[int]) -> set[Instance] | None:
    """Return the in-place layers at `path` in the `found` modules, or None if there are none."""
    for index in path:
        found = [each.items.get(index) for each in found if isinstance(each, Instance)]
    modules = (each for each in found if isinstance(each, Instance))
    return set(filter(torch_facts.is_in_place_layer, modules)) or None


def _names(constructor: _Constructor, kinds: set[type]) -> bool:
    """Tell whether it names one of the classes, as in `partial(nn.ReLU)` or `dict(type="ReLU")`."""
    call, frame, _ = constructor
    names = {kind.__name__ for kind in kinds}
    return any(
        part.value in names if isinstance(part, ast.Constant) else frame.refers_to(part, *kinds)
        for part in (call.func, *expressions.arguments_of(call))
    )


def _may_pick(constructor: _Constructor, kinds: set[type]) -> bool:
    """Tell whether a setting may pick one of the classes, as in `LAYERS[name](inplace=True)`."""
    function, frame = constructor.call.func, constructor.frame
    if isinstance(function, ast.Attribute) or frame.refers_to(function, *kinds):
        return False
    possible = frame.resolve(function)
    return any(not isinstance(each, Installed) or each.value in kinds for each in possible)


def _is_optional(constructor: _Constructor) -> bool:
    """Tell whether only other settings may build this layer, so that no object shows its use.

    A layer in an `nn.Sequential` or a list does not count, as the one before it gives its input.
    """
    around = list(constructor.frame.document.ancestors(constructor.call))
    is_listed = isinstance(around[0], ast.Call | ast.List | ast.Tuple)
    return not is_listed and any(isinstance(node, ast.If | ast.IfExp) for node in around)


def _switched_off(constructor: _Constructor) -> Edit | None:
    """Drop the argument of PyTorch's own layer. Other code may take True to be the default."""
    call, frame, _ = constructor
    flag, named = _flag(call), expressions.keyword(call, "inplace")
    if not isinstance(flag, ast.Constant):
        return None
    if named and _calls_torch_layer(call):
        return edits.remove_argument(frame.document, call, named)
    return edits.replace(frame.document, flag, "False")
