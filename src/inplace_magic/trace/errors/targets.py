"""Finds the tensor that PyTorch refused to write, among the variables of the error's traceback."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import FrameType

from torch import Tensor

from inplace_magic.model.events import BadWrite, Save, Site, Trace, Visit
from inplace_magic.model.torch_errors import BASE_MODIFIED
from inplace_magic.report import FindingKind
from inplace_magic.source import expressions
from inplace_magic.source.registry import PACKAGE_FOLDER, is_top_level
from inplace_magic.source.variables import is_a, local_variables, look_up
from inplace_magic.torch_compat.operators import tensors_in
from inplace_magic.torch_compat.torch_api import is_out_of_date, leaf_behind
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.stack import FramePosition


def describe_target(
    bad_write: BadWrite, recorder: Recorder, frame: FrameType, below: list[FrameType]
) -> None:
    """Find the tensor that was to be written, and add what is known of it to `bad_write`."""
    kind, visit = bad_write.kind, bad_write.visit
    is_late = BASE_MODIFIED in bad_write.message
    operands = _operands(visit.site.statement, frame)
    in_library = _in_library(below)
    if is_late:
        target = next(filter(is_out_of_date, [*operands, *in_library]), None)
    else:
        is_typed = visit.site.write_target is not None
        candidates = [*_written(visit.site, frame), *in_library, *([] if is_typed else operands)]
        target = next((t for t in candidates if _fits(kind, t, bad_write.message)), None)
        target = target if target is not None else next(iter(_written(visit.site, frame)), None)
    memory = None if target is None else recorder.ledger.memory(target)
    if target is None or memory is None:
        _find_unnamed_target(bad_write, recorder)
        return

    leaf = leaf_behind(target)
    bad_write.target = recorder.ledger.info(target)
    bad_write.has_gradient = memory.is_leaf or (leaf is not None and leaf.grad is not None)
    bad_write.is_leaf = leaf is not None
    bad_write.saves = [slot.event() for slot in memory.live_slots()]
    alive = {(save.visit, save.ordinal) for save in bad_write.saves}
    for save in _saves_of_statement(recorder.trace, visit):
        if save.memory == memory.serial and (save.visit, save.ordinal) not in alive:
            bad_write.saves.append(save)
    bad_write.views = list(memory.views or ())
    bad_write.origin, bad_write.made_leaf = memory.born, memory.made_leaf
    bad_write.earlier_write = memory.last_write if is_late else None


def _saves_of_statement(trace: Trace, refused: Visit) -> Iterator[Save]:
    """In `h += cell(h)` the error has dropped the right side, and with it what that had saved."""
    run = (refused.site.statement, refused.caller, refused.passes)
    for save in (save for detail in trace.details() for save in detail.saves):
        if any((at.site.statement, at.caller, at.passes) == run for at in save.visit.chain()):
            yield save


def _find_unnamed_target(bad_write: BadWrite, recorder: Recorder) -> None:
    """In `crop(image).add_(1)` the target is gone, but it was the last view to be made."""
    target = bad_write.visit.site.write_target
    views = [
        view for memory in list(recorder.ledger.memories.values()) for view in memory.views or ()
    ]
    last = max(views, key=lambda view: view.time, default=None)
    if (
        last
        and last.time == recorder.ledger.time
        and any(v.site.node is target for v in last.visit.chain())
    ):
        bad_write.target = last.results[0]
        bad_write.views = [view for view in views if view.source.memory == last.source.memory]


def split_traceback(
    recorder: Recorder, error: BaseException
) -> tuple[list[FramePosition], list[FrameType]]:
    """The user's frames, outermost first, and the installed ones below them, innermost first."""
    steps: list[FramePosition] = []
    below: list[FrameType] = []
    entry = error.__traceback__
    while entry is not None:
        frame = entry.tb_frame
        if recorder.stack.document(frame.f_code):
            if is_top_level(frame.f_code):
                steps = []
            steps.append((frame, entry.tb_lasti))
            below = []
        elif not frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            below.insert(0, frame)
        entry = entry.tb_next
    return steps, below


def tensors_at_hand(site: Site, frame: FrameType, below: list[FrameType]) -> list[Tensor]:
    """Those of the expression that raised, then of its statement, then of the library."""
    own = _tensors(list(ast.walk(site.node)), frame) if site.node else []
    return [*own, *_operands(site.statement, frame), *_in_library(below)]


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
