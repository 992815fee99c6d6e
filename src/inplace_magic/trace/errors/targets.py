"""Finds the tensor that PyTorch refused to write, among the variables of the error's traceback."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import FrameType

from torch import Tensor

from inplace_magic.model.events import BadWrite, Trace
from inplace_magic.model.timeline import Save, Site, Visit
from inplace_magic.model.torch_errors import BASE_MODIFIED
from inplace_magic.report import FindingKind
from inplace_magic.source import expressions
from inplace_magic.source.live_objects import is_a
from inplace_magic.source.registry import PACKAGE_FOLDER, is_top_level
from inplace_magic.source.variables import local_variables, look_up
from inplace_magic.torch_compat.compiled import up_to_compiled, without_compiled
from inplace_magic.torch_compat.operators import tensors_in
from inplace_magic.torch_compat.torch_api import C, is_out_of_date, leaf_behind
from inplace_magic.trace.ledger import Ledger, Memory
from inplace_magic.trace.stack import FramePosition, Stack


def describe_target(
    bad_write: BadWrite, frame: FrameType, below: list[FrameType], ledger: Ledger, trace: Trace
) -> None:
    """Find the tensor that was to be written, and add what is known of it to `bad_write`."""
    target = _find_target(bad_write, frame, below)
    memory = None if target is None else ledger.memory(target)
    if target is None or memory is None:
        _find_unnamed_target(bad_write, ledger)
        return

    leaf = leaf_behind(target)
    bad_write.target = ledger.info(target)
    bad_write.has_gradient = memory.is_leaf or (leaf is not None and leaf.grad is not None)
    bad_write.is_leaf = leaf is not None
    bad_write.saves = _saves_of(memory, trace, bad_write.visit)
    bad_write.views = list(memory.views or ())
    bad_write.origin, bad_write.made_leaf = memory.born, memory.made_leaf
    bad_write.earlier_write = memory.last_write if BASE_MODIFIED in bad_write.message else None


def _find_target(bad_write: BadWrite, frame: FrameType, below: list[FrameType]) -> Tensor | None:
    site, message = bad_write.visit.site, bad_write.message
    operands, in_library = _operands(site.statement, frame), _in_library(below)
    if BASE_MODIFIED in message:  # the write came earlier, and this line only uses the view
        return next(filter(is_out_of_date, [*operands, *in_library]), None)
    written = _written(site, frame)
    candidates = [*written, *in_library]
    if site.write_target is None:
        candidates += operands
    fitting = (tensor for tensor in candidates if _fits(bad_write.kind, tensor, message))
    return next(fitting, written[0] if written else None)


def _saves_of(memory: Memory, trace: Trace, refused: Visit) -> list[Save]:
    """Return the memory's live saves, and those that died with the statement that raised."""
    saves = [slot.event() for slot in memory.live_slots()]
    alive = {(save.visit, save.ordinal) for save in saves}
    for save in _saves_of_statement(trace, refused):
        if save.memory == memory.serial and (save.visit, save.ordinal) not in alive:
            saves.append(save)
    return saves


def _saves_of_statement(trace: Trace, refused: Visit) -> Iterator[Save]:
    """In `h += cell(h)` the error has dropped the right side, and with it what that had saved."""
    run = (refused.site.statement, refused.caller, refused.passes)
    for save in (save for detail in trace.details() for save in detail.saves):
        if any((at.site.statement, at.caller, at.passes) == run for at in save.visit.chain()):
            yield save


def _find_unnamed_target(bad_write: BadWrite, ledger: Ledger) -> None:
    """In `crop(image).add_(1)` the target is gone, but it was the last view to be made."""
    target = bad_write.visit.site.write_target
    views = [view for memory in list(ledger.memories.values()) for view in memory.views or ()]
    last = max(views, key=lambda view: view.time, default=None)
    if last is None or last.time != ledger.time:
        return
    if any(visit.site.node is target for visit in last.visit.chain()):
        bad_write.target = last.results[0]
        bad_write.views = [view for view in views if view.source.memory == last.source.memory]


def split_traceback(
    stack: Stack, error: BaseException
) -> tuple[list[FramePosition], list[FrameType]]:
    """Return the user's frames, outermost first, and the installed ones below, innermost first."""
    positions: list[FramePosition] = []
    below: list[FrameType] = []
    entry = error.__traceback__
    while entry is not None:
        frame = entry.tb_frame
        if stack.document(frame.f_code):
            if is_top_level(frame.f_code):
                positions = []
            positions.append((frame, entry.tb_lasti))
            below = []
        elif not frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            below.insert(0, frame)
        entry = entry.tb_next
    is_from_compiler = hasattr(error, "real_stack")
    own = up_to_compiled(positions) if is_from_compiler else without_compiled(positions)
    return own, [*below, *(frame for frame, _ in reversed(positions[len(own) :]))]


def tensors_at_hand(site: Site, frame: FrameType, below: list[FrameType]) -> list[Tensor]:
    """List the tensors of the expression that raised, then of its statement, then of a library."""
    own = _tensors(list(ast.walk(site.node)), frame) if site.node else []
    return [*own, *_operands(site.statement, frame), *_in_library(below)]


def lacks_a_batch(site: Site, frame: FrameType) -> bool:
    """Tell whether `vmap` has batched a tensor of the statement, but not the one that it writes."""
    given = set().union(*map(_batch_levels, _operands(site.statement, frame)))
    return any(given - _batch_levels(target) for target in _written(site, frame))


def _batch_levels(tensor: Tensor) -> set[int]:
    levels = set()
    while C._functorch.is_functorch_wrapped_tensor(tensor):
        if C._functorch.is_batchedtensor(tensor):
            levels.add(C._functorch.maybe_get_level(tensor))
        tensor = C._functorch.get_unwrapped(tensor)
    return levels


def _in_library(below: list[FrameType]) -> list[Tensor]:
    return [t for frame in below for t in tensors_in(list(local_variables(frame).values()))]


def _tensors(nodes: list[ast.AST], frame: FrameType) -> list[Tensor]:
    local = local_variables(frame)
    values = (look_up(node, local, frame.f_globals) for node in nodes if isinstance(node, ast.expr))
    return [value for value in values if is_a(value, Tensor)]


def _written(site: Site, frame: FrameType) -> list[Tensor]:
    return _tensors(list(expressions.chain(site.write_target)), frame)[:1]


def _operands(statement: ast.stmt | None, frame: FrameType) -> list[Tensor]:
    return _tensors(list(ast.walk(statement)), frame) if statement else []


def _fits(kind: FindingKind, tensor: Tensor, message: str) -> bool:
    match kind:
        case "leaf-write":
            return leaf_behind(tensor) is not None
        case "inference-write":
            return tensor.is_inference()
        case "view-write":
            return tensor._is_view()
        case "overlap-write" if "more than one element" in message:
            return any(
                n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
    return True
