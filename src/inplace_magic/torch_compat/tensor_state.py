"""Reads and puts back all of a tensor but its values: where it lies, its history, its version."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inplace_magic.source.live_objects import is_a
from inplace_magic.torch_compat.torch_api import (
    C,
    Key,
    autograd_dispatch,
    base_of,
    is_leaf,
    set_data,
    set_version,
    storage_of,
    version_of,
)

HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_BY_COLUMN = (torch.sparse_csc, torch.sparse_bsc)


class TensorState(NamedTuple):
    """A state holds what `write` needs to put a tensor back, apart from its values."""

    version: int
    place: tuple[Any, ...]
    aliases: list[Tensor]  # they share its memory, and copy none
    sizes: list[int]  # of their storages
    node: Any  # of its base
    link: Tensor | None  # a way back to `node`
    requires_grad: bool
    gradient: Tensor | None
    hooks: list[dict[int, Any]]


def read(tensor: Tensor) -> TensorState:
    node, link = _node(tensor), None
    if node is not None and tensor._base is None and not tensor.is_nested:
        with _recording():
            link = _Link.apply(tensor)  # type: ignore[no-untyped-call]
    parts = [] if _is_wrapper(tensor) else _sparse_parts(tensor) or [tensor]
    return TensorState(
        version_of(tensor),
        _place(tensor),
        [part.data for part in parts],
        list(map(_size, parts)),
        node,
        link,
        tensor.requires_grad,
        gradient_of(tensor),
        hooks_of(tensor),
    )


def holds(tensor: Tensor, state: TensorState) -> bool:
    return (
        (version_of(tensor), tensor.requires_grad) == (state.version, state.requires_grad)
        and _node(tensor) is state.node
        and gradient_of(tensor) is state.gradient
        and _place(tensor) == state.place
        and hooks_of(tensor) == state.hooks
    )


def write(tensor: Tensor, state: TensorState) -> Iterator[None]:
    """Put the state back, and yield wherever the other tensors have to catch up.

    A view, for example, has to wait for its base.
    """
    _restore_place(tensor, state)
    is_rerouted = _node(tensor) is not state.node or tensor.requires_grad != state.requires_grad
    yield
    if is_rerouted and tensor._base is None:
        _reroute(tensor, state)
    yield
    if state.version >= 0:  # before a view is renewed, which notes the version
        set_version(tensor, state.version)
    if is_rerouted and tensor._base is not None:
        _renew_view(tensor, tensor._base, state)
    yield
    if gradient_of(tensor) is not state.gradient:
        tensor.grad = state.gradient
    _restore_hooks(tensor, state)


def _restore_place(tensor: Tensor, state: TensorState) -> None:
    if state.aliases and (tensor.is_quantized or _place(tensor) != state.place):
        is_compressed = tensor.layout in (*_BY_ROW, *_BY_COLUMN)  # these ignore `.data =`
        assign = C._swap_tensor_impl if is_compressed else set_data
        assign(tensor, _assembled(tensor, state))


def _restore_hooks(tensor: Tensor, state: TensorState) -> None:
    for name, hooks in zip(HOOK_TABLES, state.hooks, strict=True):
        if (table := getattr(tensor, name)) is not None:
            table.clear()
            table.update(hooks)


def has_lost_memory(state: TensorState) -> bool:
    """Tell whether a storage has shrunk since `read`, which nothing announces."""
    return any(_size(alias) < size for alias, size in zip(state.aliases, state.sizes, strict=True))


def gradient_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.retains_grad or is_leaf(tensor) else None


def hooks_of(tensor: Tensor) -> list[dict[int, Any]]:
    return [dict(getattr(tensor, name) or ()) for name in HOOK_TABLES]


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Return the tensors in whose storage the values of `tensor` lie."""
    if parts := _sparse_parts(tensor):
        return parts
    if not _is_wrapper(tensor):
        return [tensor]
    inner = [value for value in vars(tensor).values() if is_a(value, Tensor)]
    return [part for value in inner for part in dense_parts(value)] or [tensor]


def _sparse_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout is torch.strided or _is_wrapper(tensor):
        return []
    if tensor.layout in _BY_ROW:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in _BY_COLUMN:
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor._indices(), tensor._values()] if tensor.is_sparse else []


def _assembled(tensor: Tensor, state: TensorState) -> Tensor:
    if len(state.aliases) == 1:
        return state.aliases[0]
    parts: Any = [alias.data for alias in state.aliases]  # an operator may resize these
    shape, is_coalesced = state.place[:2]
    make: Any = (
        partial(torch.sparse_coo_tensor, is_coalesced=is_coalesced)
        if tensor.is_sparse
        else partial(torch.sparse_compressed_tensor, layout=tensor.layout)
    )
    assembled: Tensor = make(*parts, shape, check_invariants=False)
    return assembled


def _size(tensor: Tensor) -> int:
    storage = storage_of(tensor)
    return 0 if storage is None else int(storage.nbytes())


def _is_wrapper(tensor: Tensor) -> bool:
    """Tell whether any operator on it would run its class's own code."""
    return bool(C._dispatch_keys(tensor).has(Key.Python))


def _place(tensor: Tensor) -> tuple[Any, ...]:
    if parts := _sparse_parts(tensor):
        return tensor.shape, tensor.is_sparse and tensor.is_coalesced(), *map(_place, parts)
    if tensor.is_nested or tensor.layout is not torch.strided or _is_wrapper(tensor):
        return ()
    return storage_of(tensor), tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.dtype


def _node(tensor: Tensor) -> Any:
    return base_of(tensor).grad_fn


@contextmanager
def _recording() -> Iterator[None]:
    with torch.inference_mode(False), autograd_dispatch(), torch.enable_grad():
        yield


def _reroute(tensor: Tensor, state: TensorState) -> None:
    with _recording():
        if tensor.grad_fn is not None:
            tensor.detach_()
        tensor.requires_grad = state.requires_grad and state.node is None
        if state.node is not None:
            _Relink.apply(tensor, state.link)  # type: ignore[no-untyped-call]


def _renew_view(view: Tensor, base: Tensor, state: TensorState) -> None:
    """Swap a view for a new one of its base, since PyTorch lets no view be detached in place."""
    if (view.requires_grad and not is_leaf(view)) or base.requires_grad:
        with _recording():
            fresh = base.view(view.dtype) if base.dtype != view.dtype else base
            fresh = fresh.as_strided(view.shape, view.stride(), view.storage_offset())
        C._swap_tensor_impl(view, fresh)
    if not base.requires_grad:
        view.requires_grad = state.requires_grad


class _Link(torch.autograd.Function):
    """A link passes gradients on to its input's present history, and takes no memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        stride = [0] * tensor.dim()
        return torch.empty_strided(tensor.shape, stride, dtype=tensor.dtype, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Relink(torch.autograd.Function):
    """This Function gives a tensor, in place, the history that a link leads to."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, link: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
