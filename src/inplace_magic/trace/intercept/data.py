"""Changes to a tensor that dispatch nothing: `.data =`, `apply_`, `map_` and `swap_tensors`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from inplace_magic.model.events import Route
from inplace_magic.torch_compat.patching import Patch, wrapped, wrapped_on_instances
from inplace_magic.torch_compat.torch_api import is_plain, storage_of
from inplace_magic.trace.ledger import layout_of
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import noting
from inplace_magic.trace.witness import Witness


def patches() -> Iterator[Patch]:
    yield wrapped_on_instances(Tensor, "data", noting(_note_assignment, _announce_assignment))
    for name in ("apply_", "map_", "map2_"):
        note = functools.partial(_note_write, name, "uncounted")
        yield wrapped_on_instances(Tensor, name, noting(note, _announce_write))
    # It refuses a tensor that has a weak reference, as the result of a pending call does.
    settle = noting(lambda recorder, *_: recorder.settle(), _announce_swap)
    yield wrapped(torch.utils, "swap_tensors", settle)


def _announce_swap(witness: Witness, *tensors: Tensor) -> None:
    for tensor in tensors:
        witness.before_rebinding(tensor)


def _announce_write(witness: Witness, tensor: Tensor, *_: Any) -> None:
    witness.before_write(tensor, is_sure=True)


def _announce_assignment(witness: Witness, tensor: Tensor, _: Any) -> None:
    witness.before_rebinding(tensor)


def _note_write(
    operation: str, route: Route, recorder: Recorder, frame: FrameType, tensor: Tensor, *_: Any
) -> None:
    recorder.settle()
    call, steps = recorder.call_at(frame)
    if prepared := recorder.writes.prepare(tensor, operation, route, call, steps):
        recorder.writes.commit(*prepared)


def _note_assignment(recorder: Recorder, frame: FrameType, tensor: Tensor, value: Any) -> None:
    """Nodes that saved this very tensor will read its new memory; those with a view will not."""
    if not isinstance(value, Tensor) or (
        is_plain(tensor) and is_plain(value) and _is_same(tensor, value)
    ):
        return  # as in `model.to(device)` when it is there already
    _note_write("set_data", "assignment", recorder, frame, tensor)
    old, new = recorder.ledger.known_memory(tensor), recorder.ledger.readable_memory(value)
    if old and new:
        new.is_leaf |= old.is_leaf
        for slot in old.live_slots():
            if slot.identity == tensor._cdata:
                slot.move(new, value)


def _is_same(first: Tensor, second: Tensor) -> bool:
    if is_lazy(first) or storage_of(first) is not storage_of(second):
        return False
    return layout_of(first) == layout_of(second)
