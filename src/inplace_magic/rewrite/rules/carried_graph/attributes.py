"""Finds the lines of a class that set an attribute, and writes one line for many layers."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

from inplace_magic.analysis import values
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.values import Value
from inplace_magic.model.objects import OPAQUE, GraphNode, Instance, TensorObject, UserFunction
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.old_graph import Holder
from inplace_magic.source import expressions
from inplace_magic.source.names import bindings_of, is_load, names_read, parameters_of, paths_stored

_MOST_LINES = 4  # More holders than this are handled in a loop, where that can be done.

# Gives the lines for one holder, from the text by which the code is to reach it.
Writer = Callable[[str, Holder], list[str]]


@dataclass(frozen=True)
class Setting:
    """A setting is an assignment such as `self.state = None`, in a method of the user's class."""

    method: UserFunction
    statement: ast.Assign

    @property
    def method_name(self) -> str:
        return getattr(self.method.node, "name", "")

    @property
    def this(self) -> str:
        return parameters_of(self.method.node)[0]

    @property
    def needs_only_its_object(self) -> bool:
        """Tell whether the value reads no argument and no variable of the method but `self`."""
        own = {*parameters_of(self.method.node)[1:], *bindings_of(self.method.node)}
        return own.isdisjoint(names_read(self.statement.value))

    @property
    def is_in_reset_method(self) -> bool:
        """Tell whether its method takes no argument, and only gives attributes fresh values."""
        definition = self.method.node
        if self.method_name == "__init__" or not isinstance(definition, ast.FunctionDef):
            return False
        statements = definition.body[1:] if ast.get_docstring(definition) else definition.body
        read = (ast.unparse(node) for node in ast.walk(definition) if is_load(node))
        return (
            len(parameters_of(definition)) == 1
            and all(isinstance(each, ast.Assign) for each in statements)
            and paths_stored(definition).isdisjoint(read)
        )


def methods_of(owner: Value | None) -> Iterator[UserFunction]:
    if isinstance(owner, Instance) and owner.user_class:
        for member in owner.user_class.attributes.values():
            if isinstance(member, UserFunction) and parameters_of(member.node):
                yield member


def settings_of(owner: Value | None, attribute: str) -> list[Setting]:
    """Return the assignments to this attribute in the methods of `owner`."""
    return [
        Setting(method, node)
        for method in methods_of(owner)
        for node in ast.walk(method.node)
        if isinstance(node, ast.Assign)
        and f"{parameters_of(method.node)[0]}.{attribute}" in map(ast.unparse, node.targets)
    ]


def attributes_holding(case: Case, node: GraphNode) -> list[tuple[Instance, str]]:
    """Return the objects of the user's classes that hold the tensor of `node`, with its name."""
    return [
        (owner, name)
        for owner in case.surroundings.everything
        if isinstance(owner, Instance) and owner.user_class
        for name, member in owner.attributes.items()
        if isinstance(member, TensorObject) and member.node is node
    ]


def settings_of_holder(holder: Holder) -> list[Setting]:
    whole = holder.whole
    if not isinstance(whole, ast.Attribute):
        return []
    owners = {holder.frame.current(whole.value)} - {None} or holder.frame.resolve(whole.value)
    return [setting for owner in owners for setting in settings_of(owner, whole.attr)]


def lines_for_all(case: Case, holders: list[Holder], write: Writer) -> list[str]:
    """Return the lines that `write` gives for each holder, in one loop if there are many."""
    distinct = {ast.unparse(holder.whole): holder for holder in holders}
    many = list(distinct.values())
    is_loop_worth_it = len(many) > _MOST_LINES
    if is_loop_worth_it and (
        loop := _loop_over_items(case, many) or _loop_over_modules(case, many)
    ):
        name, header = loop
        step = edits.indent_step(many[0].frame.document)
        alike = {f"{name}.{getattr(each.whole, 'attr', '')}": each for each in many}
        indented = [step * depth + line for depth, line in enumerate(header)]
        return indented + [step * len(header) + line for line in _lines(alike, write)]
    return _lines(distinct, write)


def _lines(holders: dict[str, Holder], write: Writer) -> list[str]:
    """One call of a `reset` method may serve several holders."""
    groups = dict.fromkeys(tuple(write(text, holder)) for text, holder in holders.items())
    return [line for group in groups for line in group]


def _loop_over_items(case: Case, holders: list[Holder]) -> tuple[str, list[str]] | None:
    """Return a loop's variable and header, if the holders are attributes of each item of a list."""
    frame = holders[0].frame
    listings: dict[str, Value | None] = {}
    attributes: set[str] = set()
    for holder in holders:
        match holder.whole:
            case ast.Attribute(ast.Subscript(listing), attribute):
                listings[ast.unparse(listing)] = frame.current(listing)
                attributes.add(attribute)
            case _:
                return None
    (text, layers), *others = listings.items()
    if others or not isinstance(layers, Instance) or layers.is_a(dict):
        return None
    if len(holders) != len(layers.items) * len(attributes):
        return None
    name = case.program.unused_name("layer", frame)
    return name, [f"for {name} in {text}:"]


def _loop_over_modules(case: Case, holders: list[Holder]) -> tuple[str, list[str]] | None:
    """Return a loop's variable and header, if the holders are on each layer of one class."""
    frame = holders[0].frame
    paths = [holder.whole for holder in holders if isinstance(holder.whole, ast.Attribute)]
    model = _common_module(frame, paths) if len(paths) == len(holders) else None
    if model is None:
        return None
    class_name = _class_of_all({frame.current(path.value) for path in paths}, frame.current(model))
    if class_name is None:
        return None
    name = case.program.unused_name("module", frame)
    return name, [
        f"for {name} in {ast.unparse(model)}.modules():",
        f'if type({name}).__name__ == "{class_name}":',
    ]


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
