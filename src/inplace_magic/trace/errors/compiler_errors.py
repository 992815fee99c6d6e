"""`torch.compile` meets a modified saved tensor while it compiles, before any operator has run.

Its traceback still holds the captured graph, where each operation has its source lines and a
stand-in for its result. The stand-ins share memory and save each other as the real tensors would.
"""

from __future__ import annotations

import re
import traceback
from typing import Any

import torch
from torch import Tensor

from inplace_magic.model.events import BadWrite
from inplace_magic.model.timeline import Library, Site, Visit
from inplace_magic.model.torch_errors import MODIFIED, MODIFIED_IN_COMPILED
from inplace_magic.model.wrappers import compiled
from inplace_magic.source.expressions import is_in_place_name
from inplace_magic.source.live_objects import is_a
from inplace_magic.source.registry import SOURCES
from inplace_magic.source.variables import local_variables
from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.torch_api import base_of, message_of, storage_of
from inplace_magic.trace.graph import Graph

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_AUGMENTED = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "setitem")


def read_compiler_error(error: BaseException) -> BadWrite | None:
    captured = _captured_graph(error) if MODIFIED in message_of(error) else None
    if captured is None:
        return None
    operations = list(captured.graph.nodes)
    results = [base_of(result) for result in map(_result, operations) if result is not None]
    for node in Graph(results, (), accumulates=True).unknown:
        for name, saved, _ in nodes.saved_values(node):
            if _is_stale(node, name):
                return _bad_write(operations, node, name, saved)
    return None


def compiled_library(error: BaseException) -> Library | None:
    """Name the function that was being compiled, if the compiler met a refused write there."""
    stack = getattr(error, "real_stack", None)
    if not stack:
        return None
    return compiled(re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", stack[0].name))


def wrapped_by_compiler(error: BaseException) -> Exception | None:
    """Return what a backend of `torch.compile` raised, if `error` only passes that on."""
    inner = getattr(error, "inner_exception", None)
    return inner if isinstance(inner, Exception) else None


def _captured_graph(error: BaseException) -> Any:
    inner = wrapped_by_compiler(error)
    frames = traceback.walk_tb(inner.__traceback__) if inner else ()
    values = (value for frame, _ in frames for value in list(local_variables(frame).values()))
    return next((value for value in values if is_a(value, torch.fx.GraphModule)), None)


def _bad_write(
    operations: list[Any], node: nodes.Node, name: str, saved: Tensor
) -> BadWrite | None:
    def lies_there(operation: Any) -> bool:
        result = _result(operation)
        return result is not None and storage_of(result) is storage_of(saved)

    def has_node(operation: Any) -> bool:
        result = _result(operation)
        return result is not None and base_of(result).grad_fn is node

    saver = next(filter(lies_there if name.startswith("result") else has_node, operations), None)
    later = operations[operations.index(saver) + 1 :] if saver else []
    writer = next((write for write in filter(_writes, later) if lies_there(write.args[0])), None)
    if writer is None or not (visit := _visit(writer)):
        return None
    return BadWrite(MODIFIED_IN_COMPILED, visit, origin=_visit(saver))


def _result(operation: Any) -> Tensor | None:
    value = getattr(operation, "meta", {}).get("example_value")
    return value if isinstance(value, Tensor) else None


def _is_stale(node: nodes.Node, name: str) -> bool:
    try:
        getattr(node, f"_saved_{name}", None)
    except RuntimeError as error:
        return MODIFIED in str(error)
    return False


def _writes(operation: Any) -> bool:
    name = getattr(operation.target, "__name__", str(operation.target))
    is_flagged = operation.kwargs.get("inplace") is True
    return bool(operation.args) and (name in _AUGMENTED or is_in_place_name(name) or is_flagged)


def _visit(operation: Any) -> Visit | None:
    """Make a visit at the innermost of the user's own lines."""
    for file, line in reversed(_FRAME.findall(operation.stack_trace or "")):
        document = SOURCES.document(file)
        if document and (statement := document.statement_on(int(line))):
            number = document.typed_line(statement.lineno)
            site = Site(document, number, statement, statement, (), "", None, 0, 0)
            return Visit(site, None, 0, ())
    return None
