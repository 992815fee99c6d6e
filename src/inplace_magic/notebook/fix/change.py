"""Sorts the edits to another cell or a file by how they can reach the live objects."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import nn

from inplace_magic.notebook.cells import ShellCells
from inplace_magic.notebook.fix.consequences import DEFINITIONS
from inplace_magic.notebook.fix.history import statements
from inplace_magic.notebook.fix.offer import Offer
from inplace_magic.notebook.leftovers import as_code
from inplace_magic.report import EditedSource
from inplace_magic.source.document import Document, Function
from inplace_magic.source.expressions import called_name, is_true, keyword, receiver
from inplace_magic.source.live_objects import is_a
from inplace_magic.source.variables import Survey, look_up

_MOST_LINES = 3  # More layers than this are switched in a loop.


class Change:
    """A change is one source of a rewrite, compared with the texts that may be live.

    An edit to a function reaches its objects as new code. One that drops `inplace=True`, or
    detaches an attribute, can be made on them directly. Any other edit to code that has run needs
    that code to run again.
    """

    def __init__(self, source: EditedSource, offer: Offer, cells: ShellCells) -> None:
        make = cells.as_cell if source.is_cell else Document
        taken = (each.after for each in offer.taken if each.file == source.file)
        self.source = source
        self.after: Document = make(source.file, source.after)
        self.versions: list[Document] = [
            make(source.file, text) for text in dict.fromkeys([source.before, *taken])
        ]
        self._called_again = offer.functions_run(source.file) | {"forward"}

    @cached_property
    def switched_off(self) -> set[str]:
        """Return the kinds of layer, such as "ReLU", that it no longer builds in place."""
        return _in_place_kinds(self.versions[0]) - _in_place_kinds(self.after)

    @cached_property
    def functions(self) -> list[Function]:
        known = [set(map(ast.dump, version.functions)) for version in self.versions]
        return [f for f in self.after.functions if not all(ast.dump(f) in each for each in known)]

    @cached_property
    def definitions(self) -> list[ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef]:
        """Return the edited classes and functions of the top level."""
        known = [set(map(ast.dump, version.tree.body)) for version in self.versions]
        found = (each for each in self.after.tree.body if isinstance(each, DEFINITIONS))
        return [node for node in found if not all(ast.dump(node) in each for each in known)]

    def mentions(self, name: str) -> bool:
        """Tell whether a line that it adds or removes has this word in it."""
        before, after = (set(each.lines) for each in (self.versions[0], self.after))
        return any(name in re.findall(r"\w+", line) for line in before ^ after)

    def spent_functions(self) -> set[tuple[str, str]]:
        """Return the edited functions whose work was done before the checked cell, by name."""
        known = {self._outline(each) for each in self.versions[0].functions}
        edited = (each for each in self.functions if self._outline(each) not in known)
        names = {getattr(function, "name", "<lambda>") for function in edited}
        return {(self.source.file, name) for name in names - self._called_again}

    def is_spent(self, statement: ast.stmt) -> bool:
        """Tell whether a top-level statement is edited where new code in a function is no help."""
        outline = self._outline(statement, keeps_bodies=False)
        return not all(outline in known for known in self._top_levels)

    @cached_property
    def _top_levels(self) -> list[set[str]]:
        return [
            {self._outline(each, keeps_bodies=False) for each in statements(version)}
            for version in self.versions
        ]

    def _outline(self, node: ast.AST, *, keeps_bodies: bool = True) -> str:
        """Return the syntax without the `inplace` flags and the detaching of attributes."""
        copy = ast.parse(ast.unparse(node))
        for part in ast.walk(copy):
            if isinstance(part, ast.FunctionDef) and not keeps_bodies:
                part.body = []
            elif isinstance(part, ast.Assign) and isinstance(part.targets[0], ast.Attribute):
                part.value = _undetached(part.value)
            elif isinstance(part, ast.Call) and called_name(part) in self.switched_off:
                part.args = [each for each in part.args if not _is_flag(each)]
                part.keywords = [each for each in part.keywords if each.arg != "inplace"]
        return ast.dump(copy)


def switching_lines(kinds: Collection[str], variables: Mapping[str, Any]) -> list[str]:
    """Return code that switches `inplace` off on the layers of these kinds in the variables."""
    paths: dict[nn.Module, str] = {}
    for path, _, module in Survey(variables).found:
        if is_a(module, nn.Module) and "[…]" not in path:
            paths.setdefault(module, as_code(path))
    layers = [each for each in paths if type(each).__name__ in kinds and vars(each).get("inplace")]
    if len(layers) <= _MOST_LINES and all(_leads_to(paths[n], n, variables) for n in layers):
        return [f"{paths[layer]}.inplace = False" for layer in layers]
    return list(_switching_loops(set(layers), paths, sorted(kinds)))


def _switching_loops(
    layers: set[nn.Module], paths: dict[nn.Module, str], kinds: list[str]
) -> Iterator[str]:
    for model in sorted(paths, key=lambda module: -len(list(module.modules()))):
        if not layers.isdisjoint(model.modules()):
            layers.difference_update(model.modules())
            yield (
                f"for _layer in {paths[model]}.modules():\n"
                f"    if type(_layer).__name__ in {kinds}:\n"
                "        _layer.inplace = False"
            )


def _leads_to(path: str, layer: nn.Module, variables: Mapping[str, Any]) -> bool:
    try:
        return look_up(ast.parse(path, mode="eval").body, variables, {}) is layer
    except SyntaxError:  # a layer may have any text for a name
        return False


def _in_place_kinds(document: Document) -> set[str]:
    calls = (node for node in ast.walk(document.tree) if isinstance(node, ast.Call))
    in_place = (
        call
        for call in calls
        if is_true(keyword(call, "inplace"))
        or any(getattr(last, "value", None) is True for last in call.args[-1:])
    )
    names = filter(None, map(called_name, in_place))
    return {n for n in names if "inplace" in getattr(getattr(nn, n, None), "__constants__", ())}


def _undetached(value: ast.expr) -> ast.expr:
    return receiver(value) or value if called_name(value) == "detach" else value


def _is_flag(argument: ast.expr) -> bool:
    return isinstance(argument, ast.Constant) and isinstance(argument.value, bool)
