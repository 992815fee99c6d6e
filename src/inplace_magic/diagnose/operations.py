"""Calls each operation what the user called it: `*`, `torch.tanh`, `opt.step()` or a layer."""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from itertools import accumulate

from inplace_magic.diagnose.names import Names, layer_phrase, operation_name
from inplace_magic.diagnose.places import LONGEST_NAME
from inplace_magic.model.timeline import Detail, Library, Save, Site, Write
from inplace_magic.source import expressions


def saving_operation(save: Save) -> str:
    """Return a phrase for what saved a tensor, with its code in backticks."""
    return (
        layer_phrase(save.library) or f"`{spelling(save.visit.site) or operation_name(save.node)}`"
    )


def writing_operation(write: Write) -> str:
    """Return a phrase for what wrote a tensor, with its code in backticks."""
    return layer_phrase(write.library) or f"`{spelling(write.visit.site) or write.operation}`"


def is_output(save: Save, names: Names) -> bool:
    """Tell whether a save kept what the user's expression returned, or what a layer did."""
    if names.is_result(save):
        return True
    layer = save.library.module if save.library else None
    is_torch_layer = layer is not None and layer.kind.startswith("nn.")
    return is_torch_layer and save.slot == "result" and _is_only_saver(save, names)


def is_input(save: Save, names: Names) -> bool:
    return save.slot in ("self", "input", "mat1") and _is_only_saver(save, names)


def _is_only_saver(save: Save, names: Names) -> bool:
    """Tell whether the layer or call that saved a tensor is a single operation, as `nn.Tanh` is."""
    example = names.example(save)
    detail = example.visit.detail if example else None
    if example is None or detail is None:
        return False
    return _nodes_by_layer(detail)[_layers_around(example.library)[-1]] == {save.node}


@functools.lru_cache(maxsize=1)  # The saves of one line are asked about together.
def _nodes_by_layer(detail: Detail) -> dict[str | None, set[str]]:
    found: defaultdict[str | None, set[str]] = defaultdict(set)
    for save in detail.saves:
        for layer in _layers_around(save.library):
            found[layer].add(save.node)
    return found


def _layers_around(library: Library | None) -> list[str | None]:
    """Return the layers that some code ran as part of, innermost last."""
    path = library.module.path if library and library.module else None
    return list(accumulate(path.split("."), "{}.{}".format)) if path else [layer_phrase(library)]


def spelling(site: Site) -> str | None:
    """Return the operator or the function of the user's expression, without its operands."""
    match site.node:
        case ast.BinOp(op=operator):
            return _symbol(operator)
        case ast.AugAssign(op=operator):
            return f"{_symbol(operator)}="
        case ast.Subscript(ctx=ast.Store()):
            return "[…] ="
        case ast.Subscript():
            return "[…]"
        case ast.Call() as call:
            return _callee(call, site)
    return None


def _symbol(operator: ast.operator) -> str:
    return ast.unparse(ast.BinOp(ast.Name(""), operator, ast.Name(""))).strip()


def _callee(call: ast.Call, site: Site) -> str:
    """Return the called function. A method of a longer expression is cut down to its name."""
    callee = site.document.brief(call.func)
    is_long = "(" in callee or len(callee) > LONGEST_NAME
    if is_long and (name := expressions.called_name(call)):
        return f".{name}()"
    return callee if expressions.arguments_of(call) else f"{callee}()"
