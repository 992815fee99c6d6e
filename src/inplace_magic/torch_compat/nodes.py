"""Reads what a graph node saved, without version checks or recomputation."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from inplace_magic.torch_compat.operators import Arguments, Keywords, Operator, tensors_in
from inplace_magic.torch_compat.torch_api import (
    C,
    autograd_dispatch,
    saved_tensor_hooks,
    storage_of,
)
from inplace_magic.torch_compat.versions import note_new_node, raw_slots

Node = Any
_RAW = "_raw_saved_"
_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")
_PROBED: dict[tuple[object, ...], list[tuple[str, int | None]]] = {}


@functools.lru_cache(maxsize=2048)
def slot_names(kind: type) -> tuple[tuple[str, str], ...]:
    """Return the attribute and the short name of each slot that a class of node has."""
    return tuple((name, name.removeprefix(_RAW)) for name in dir(kind) if name.startswith(_RAW))


def saved_values(node: Node) -> list[tuple[str, Any, Any]]:
    """Return each filled slot's name, content (a tensor, or what a hook packed) and raw form."""
    found = []
    for attribute, name in slot_names(node.__class__):
        try:
            slots = raw_slots(node, attribute)
        except RuntimeError:  # a list of slots that a backward pass has freed
            continue
        for slot in slots if type(slots) is tuple else (slots,):
            if slot is not None and (value := slot.data) is not None:
                found.append((name, value, slot))
    return found


def stale_values(node: Node) -> Iterator[tuple[str, Tensor, int, int]]:
    """Yield the name, the tensor and the versions then and now of each slot that would raise."""
    for name, value, raw in saved_values(node):
        if raw.unpack_hook is not None or value.is_inference() or value._version == 0:
            continue
        try:
            getattr(node, "saved_tensors" if is_custom(node) else f"_saved_{name}")
        except RuntimeError as error:
            versions = _VERSIONS.search(str(error))
            # A list of slots raises for its first stale one.
            if versions and int(versions[1]) == value._version:
                while C._functorch.is_functorch_wrapped_tensor(value):
                    value = C._functorch.get_unwrapped(value)
                yield name, value, int(versions[2]), int(versions[1])


def backward_of(node: Node) -> Any:
    """Return the `backward` that the author of a custom Function wrote."""
    return inspect.unwrap(type(node)._forward_cls.backward)


def reads_attribute(node: Node, path: str) -> bool:
    """Tell whether a node's backward mentions the attribute of `ctx` that `path` starts with."""
    code = getattr(backward_of(node), "__code__", None)
    return code is not None and re.split(r"\W", path)[0] in code.co_names


def is_custom(node: Node) -> bool:
    return isinstance(node, BackwardCFunction)


def is_training(node: Node) -> bool:
    """Tell whether a batch norm was training, in which case it saves statistics it never reads."""
    return bool(getattr(node, "_saved_training", False))


def hidden_slots(
    operator: Operator, args: Arguments, kwargs: Keywords
) -> list[tuple[str, int | None]]:
    """Return the slots that a write through a view saves, each with the index of its operand.

    The index is None for a private copy. PyTorch hides the real node inside `CopySlices`, so
    this builds the same node once on stand-in tensors and reads that.
    """
    operands = tensors_in((*args, *kwargs.values()))
    signature = (
        operator,
        *((t.requires_grad, t.dtype, t.dim()) for t in operands),
        *(value if isinstance(value, bool | str) else type(value) for value in args),
    )
    if signature not in _PROBED:
        _PROBED[signature] = _probe(operator, args, kwargs)
    return _PROBED[signature]


class _SkipKernel(TorchDispatchMode):
    """This mode lets autograd record an operator unrun, so shapes and the RNG do not matter."""

    def __init__(self, skipped: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._skipped = skipped

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        return args[0] if func is self._skipped else func(*args, **(kwargs or {}))


def _probe(operator: Operator, args: Arguments, kwargs: Keywords) -> list[tuple[str, int | None]]:
    stand_ins: list[Tensor] = []

    def stand_in(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [stand_in(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        tensor = torch.zeros([1] * value.dim(), dtype=value.dtype, device="cpu")
        stand_ins.append(tensor.requires_grad_().clone() if value.requires_grad else tensor)
        return stand_ins[-1]

    # Hooks of our own keep the stand-ins away from the user's, such as a checkpoint's.
    hooks = (
        saved_tensors_hooks(Tensor.detach, Tensor.detach) if saved_tensor_hooks() else nullcontext()
    )
    with _disable_current_modes(), autograd_dispatch(), torch.enable_grad(), hooks:
        fake_args = [stand_in(value) for value in args]
        fake_kwargs = {name: stand_in(value) for name, value in kwargs.items()}
        earlier = stand_ins[0].grad_fn
        with _SkipKernel(operator.func):
            operator.call(*fake_args, **fake_kwargs)
        node: Node = stand_ins[0].grad_fn
        note_new_node(node)
        operator.saves_nothing = node is not earlier and not slot_names(node.__class__)
        storages = [storage_of(tensor) for tensor in stand_ins]
        operands = {id(storage): index for index, storage in enumerate(storages)}
        saved = saved_values(node)
        return [(name, operands.get(id(storage_of(value)))) for name, value, _ in saved]
