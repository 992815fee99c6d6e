"""Records what the mode cannot see: custom Functions, `.data =`, `.numpy()` and the like."""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from inplace_magic.events import Route, View, Write
from inplace_magic.source.variables import local_variables
from inplace_magic.trace import nodes
from inplace_magic.trace.checkpoints import Region
from inplace_magic.trace.ledger import Memory, layout_of
from inplace_magic.trace.operators import tensors_in
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.torch_api import (
    base_of,
    is_plain,
    saved_tensor_hooks,
    storage_of,
    version_of,
)


def note_function(
    recorder: Recorder, frame: FrameType, function: type, result: Any, region: Region | None
) -> None:
    recorder.settle()
    call, _ = recorder.call_at(frame)
    results = tensors_in((result,))
    if function.__name__ == "CompiledFunction":
        recorder.trace.unseen.add("compiled")
    if call.visit.detail and results:
        call.visit.detail.result = recorder.ledger.info(results[0])
        call.visit.detail.result_is_value = isinstance(result, Tensor) and call.library is None
    if region:
        call.hidden = sorted(region.needed, key=lambda slot: slot.time)
    for tensor in results:
        node = tensor.grad_fn
        if not nodes.is_custom(node):
            continue
        recorder.saves.label(recorder.saves.read(node, call), tensor)
        memory, source = recorder.ledger.memory(tensor), recorder.ledger.info(base_of(tensor))
        if tensor._is_view() and memory and source:
            made = recorder.ledger.infos([tensor])
            view = View(call.visit, call.time, function.__name__, source, made, True, call.library)
            view.by_function = True
            recorder.note_view(view, memory)


def note_function_node(recorder: Recorder, frame: FrameType, node: nodes.Node) -> None:
    recorder.settle()
    recorder.saves.read(node, recorder.call_at(frame)[0])


def reentrant_region(recorder: Recorder, arguments: Any) -> Region:
    passed = (recorder.ledger.memory(value) for value in arguments if isinstance(value, Tensor))
    return Region(recorder.ledger, [], filter(None, passed), is_reentrant=True)


def note_checkpoint(recorder: Recorder, frame: FrameType) -> None:
    """A checkpoint saves its positional arguments outside any node."""
    recorder.settle()
    call, _ = recorder.call_at(frame)
    arguments = local_variables(frame).get("args", ()) if torch.is_grad_enabled() else ()
    if saved_tensor_hooks():  # then those keep the arguments, perhaps as copies
        memories = map(recorder.ledger.memory, tensors_in(arguments))
        recorder.next_region = Region(recorder.ledger, [], filter(None, memories))
        return
    inputs = [
        recorder.saves.new_slot(tensor, memory, call, "checkpoint", "input", "checkpoint-input")
        for tensor in arguments
        if isinstance(tensor, Tensor) and (memory := recorder.ledger.readable_memory(tensor))
    ]
    recorder.next_region = Region(recorder.ledger, inputs, (slot.memory for slot in inputs))


def note_write(
    recorder: Recorder, frame: FrameType, tensor: Tensor, operation: str, route: Route
) -> None:
    recorder.settle()
    call, steps = recorder.call_at(frame)
    if prepared := recorder.writes.prepare(tensor, operation, route, call, steps):
        recorder.writes.commit(*prepared)


def begin_update(
    recorder: Recorder, frame: FrameType, name: str, parameters: Any, gradients: Any
) -> list[tuple[Tensor, Memory, Write]] | None:
    """An optimizer's update that can endanger no saved tensor need not be traced op by op."""
    recorder.settle()
    memories = map(recorder.ledger.known_memory, tensors_in((parameters, gradients)))
    if torch.is_grad_enabled() or any(memory and memory.slots for memory in memories):
        return None
    call, steps = recorder.call_at(frame)
    recorder.name_library(call, frame, steps)
    recorder.trace.operations += 1
    found = ((p, recorder.writes.prepare(p, name, "counted", call, steps)) for p in parameters)
    return [(parameter, *prepared) for parameter, prepared in found if prepared]


def end_update(recorder: Recorder, updates: list[tuple[Tensor, Memory, Write]]) -> None:
    for parameter, memory, write in updates:
        write.bumps = version_of(parameter) - write.version
        recorder.writes.commit(memory, write)


def note_data_assignment(recorder: Recorder, frame: FrameType, tensor: Tensor, value: Any) -> None:
    """Nodes that saved this very tensor will read its new memory; those with a view will not."""
    if not isinstance(value, Tensor) or (
        is_plain(tensor) and is_plain(value) and _is_same(tensor, value)
    ):
        return  # as in `model.to(device)` when it is there already
    note_write(recorder, frame, tensor, "set_data", "assignment")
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


def note_numpy_export(recorder: Recorder, frame: FrameType, tensor: Tensor) -> None:
    recorder.settle()
    memory = recorder.ledger.readable_memory(tensor) if tensor.is_cpu else None
    if memory is None:
        return
    call, steps = recorder.call_at(frame)
    memory.is_shared_with_numpy = True
    memory.exported = call.visit
    for slot in memory.live_slots():
        recorder.numpy_watch.add(slot)
    if memory.slots:
        recorder.numpy_watch.start(steps)


def note_new_leaf(
    recorder: Recorder, frame: FrameType, tensor: Tensor, flag: object = True
) -> None:
    if flag and not tensor.requires_grad and (memory := recorder.ledger.memory(tensor)):
        call, _ = recorder.call_at(frame)
        is_hook = frame.f_back is not None and "_call_impl" in frame.f_back.f_code.co_qualname
        memory.made_leaf = (call.visit, frame.f_code.co_name if is_hook else None)
