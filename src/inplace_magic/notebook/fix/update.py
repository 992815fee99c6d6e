"""`%autograd_fix --update` hands a new definition to the objects that were made from the old."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Set
from contextlib import ExitStack, suppress
from types import CodeType, FunctionType
from typing import Any

from IPython.core.error import UsageError

from inplace_magic.notebook.cells import ShellCells
from inplace_magic.notebook.fix.consequences import DEFINITIONS
from inplace_magic.notebook.leftovers import methods_of
from inplace_magic.source.document import Document
from inplace_magic.source.live_objects import closure_of, is_a, live_instances, own_attributes
from inplace_magic.source.registry import SOURCES
from inplace_magic.source.variables import Survey
from inplace_magic.verify.live_code import compile_document, live_functions, swap, with_new_code
from inplace_magic.words import listed_code


def update(name: str, cells: ShellCells, faulty: Collection[str], undo: ExitStack) -> None:
    """Update a class or a function of the notebook, or a file. `undo` takes that back.

    `faulty` names the cells whose code ran into the last fault.
    """
    if name.endswith(".py"):
        _update_file(name, undo)
    elif name in cells.shell.user_ns:
        _update_definition(name, cells, faulty, undo)
    else:
        raise UsageError(f"--update takes a class, a function or a .py file. There is no `{name}`.")


def _update_file(name: str, undo: ExitStack) -> None:
    path = str(SOURCES.path_of(name))
    file = SOURCES.document(path)
    if file is None:
        raise UsageError(f"{name} cannot be read, or belongs to an installed package.")
    functions = [(each, found) for each, found in live_functions(file) if found.name == file.name]
    outdated = {function for function, found in functions if not found.text}
    swaps = with_new_code(functions, compile_document(file, path))
    undo.callback(swap, swap(swaps))
    names = dict.fromkeys(each.__qualname__ for each, _ in swaps if each in outdated)
    if names:
        print(f"Changed {listed_code(names)} in the live objects, which keep their weights.")
    else:
        print(f"No live function differs from its text in {name}, so nothing was changed.")


def _update_definition(
    name: str, cells: ShellCells, faulty: Collection[str], undo: ExitStack
) -> None:
    variables = cells.shell.user_ns
    new = variables[name]
    code = next(_own_code(new, name), None)
    document = SOURCES.document_of(code) if code else None
    if code is None or document is None:
        print(f"`{name}` has no function of yours in it, so nothing was changed.")
        return
    replaced = {*faulty, *_cells_replaced(name, document, cells)}
    functions = {
        function: found
        for function, found in live_functions(document)
        if found.is_cell and found.name in replaced and _belongs_to(function, name)
    }
    swaps = with_new_code(functions.items(), compile_document(document, code.co_filename))
    undo.callback(swap, swap(swaps))
    if is_a(new, type):
        _update_instances(name, new, functions.keys(), variables, undo)


def _update_instances(
    name: str, new: type, edited: Set[FunctionType], variables: dict[str, Any], undo: ExitStack
) -> None:
    """Let `new` succeed the earlier classes of its name that have one of the `edited` methods."""
    namesakes = (each for each in live_instances(type) if each.__qualname__ == name)
    old = [each for each in namesakes if each is not new and edited & set(methods_of(each))]
    found = Survey(variables).found
    holders = dict.fromkeys(root for _, root, each in found if is_a(each, tuple(old)))
    for kind in old:
        _succeed(kind, new, undo)
    if holders:
        print(f"The new `{name}` is now in {listed_code(holders)}, with the weights kept.")


def _own_code(value: Any, name: str, depth: int = 3) -> Iterator[CodeType]:
    """Yield the code that was written under `name`, also from behind its decorators."""
    if is_a(value, FunctionType) and value.__code__.co_qualname.partition(".")[0] == name:
        yield value.__code__
    inner = list(methods_of(value)) if is_a(value, type) else []
    inner += closure_of(value).values() if is_a(value, FunctionType) else ()
    for each in (*inner, own_attributes(value).get("__wrapped__")) if depth else ():
        yield from _own_code(each, name, depth - 1)


def _belongs_to(function: FunctionType, name: str) -> bool:
    return function.__code__.co_qualname.partition(".")[0] == name


def _cells_replaced(name: str, newest: Document, cells: ShellCells) -> list[str]:
    """Name the cells with this definition or the one before it. Older ones are other models."""

    def definition(cell: Document) -> str | None:
        found = (each for each in reversed(cell.tree.body) if isinstance(each, DEFINITIONS))
        return next((ast.dump(each) for each in found if each.name == name), None)

    texts = {cell.name: text for cell in cells.history() if (text := definition(cell))}
    latest = list(dict.fromkeys([definition(newest), *texts.values()]))[:2]
    return [cell for cell, text in texts.items() if text in latest]


def _succeed(old: type, new: type, undo: ExitStack) -> None:
    """Move the objects and the subclasses of a class over to its successor."""
    with suppress(TypeError):  # with `__slots__` they cannot move, but their code is new
        subclasses: list[type] = type.__subclasses__(old)
        for subclass in subclasses:
            bases = subclass.__bases__
            subclass.__bases__ = tuple(new if base is old else base for base in bases)
            undo.callback(setattr, subclass, "__bases__", bases)
        for instance in live_instances(old):
            object.__setattr__(instance, "__class__", new)
            undo.callback(object.__setattr__, instance, "__class__", old)
        # A bound method that someone holds must find the new class through `super()`.
        for method in methods_of(old):
            for cell in method.__closure__ or ():
                if cell.cell_contents is old:
                    cell.cell_contents = new
                    undo.callback(setattr, cell, "cell_contents", old)
