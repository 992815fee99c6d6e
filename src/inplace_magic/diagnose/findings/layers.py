"""Finds the line that made a layer work in place, which may be far from the line that calls it."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType

from inplace_magic.diagnose.places import mark_in
from inplace_magic.model.events import Trace
from inplace_magic.model.timeline import Library, ModuleInfo
from inplace_magic.report import Mark
from inplace_magic.source import expressions
from inplace_magic.source.document import Document
from inplace_magic.source.registry import SOURCES

_LABEL = "makes the layer overwrite its input"


def in_place_layer_marks(library: Library | None, trace: Trace) -> list[Mark]:
    """Mark the `inplace=True` behind a write, if a single one in the user's code fits the layer.

    A layer is mostly built before the check begins, so its line is found by reading. The nearest
    source that could have built it decides: a cell that was edited and run again has older twins.
    """
    layer = library.module if library and library.is_torch else None
    if layer is None or not layer.in_place:
        return []
    for document in _documents(trace):
        if switches := _switches(layer, document):
            switch, *others = switches
            found = mark_in(document, switch, switch.lineno, "cause", _LABEL)
            return [] if others else [replace(found, context=())]
    return []


def _documents(trace: Trace) -> Iterator[Document]:
    yield from dict.fromkeys(site.document for site in reversed(trace.sites))
    yield from SOURCES.history()
    modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
    files = (vars(module).get("__file__") for module in modules)
    yield from filter(None, map(SOURCES.document, filter(None, files)))


def _switches(layer: ModuleInfo, document: Document) -> list[ast.expr]:
    """Return the calls that could have built `layer`. Those that show its place win."""
    kind, own_name = layer.kind.rpartition(".")[2], (layer.path or "").rpartition(".")[2]
    calls = [
        node
        for node in ast.walk(document.tree)
        if isinstance(node, ast.Call) and expressions.called_name(node) == kind and _is_on(node)
    ]
    placed: list[ast.expr] = [call for call in calls if _place_of(call, document) == own_name]
    return placed or [call for call in calls if _place_of(call, document) is None]


def _is_on(call: ast.Call) -> bool:
    """Tell whether a constructor is given an `inplace` that may be true."""
    if flag := expressions.keyword(call, "inplace"):
        return not isinstance(flag.value, ast.Constant) or bool(flag.value.value)
    return bool(call.args) and getattr(call.args[-1], "value", None) is True


def _place_of(call: ast.Call, document: Document) -> str | None:
    """Return the last part of the path that the layer gets, as far as the code shows it."""
    match document.parent(call):
        case ast.Assign(targets=[ast.Attribute(attr=name)]):
            return name
        case ast.Call(args=layers) as outer if call in layers:
            earlier = layers[: layers.index(call)]
            is_counted = not any(isinstance(each, ast.Starred) for each in earlier)
            if is_counted and expressions.called_name(outer) == "Sequential":
                return str(len(earlier))
    return None
