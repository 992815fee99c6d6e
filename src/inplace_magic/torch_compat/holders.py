"""Reads and sets the private places in which PyTorch holds state that belongs to the user."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module
from torch.optim import optimizer
from torch.utils.data import dataloader

from inplace_magic.source.live_objects import is_a, own_attributes
from inplace_magic.torch_compat.tensor_state import HOOK_TABLES
from inplace_magic.torch_compat.torch_api import is_leaf

LOADER_ITERATOR: type = dataloader._BaseDataLoaderIter
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def hook_tables(owner: Any) -> Iterator[tuple[str, dict[int, Any]]]:
    """Yield each table of hooks of a module or a leaf, with its name. Its keys are handle ids."""
    if is_a(owner, Tensor):
        names = HOOK_TABLES if is_leaf(owner) else ()
        yield from ((name, getattr(owner, name) or {}) for name in names)
    else:
        yield from ((name, own_attributes(owner).get(name, {})) for name in _MODULE_HOOKS)


def default_device() -> torch.device | None:
    """Return the default device, or None if none was set. Setting even the CPU adds a mode."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context.device if context else None


def set_default_device(device: torch.device | None) -> None:
    torch.set_default_device(device)
    if device is None:  # torch 2.6 cannot read its default back while this is None
        del torch._GLOBAL_DEVICE_CONTEXT.device_context


def scripted_settings(scripted: Any) -> dict[str, object]:
    """Return the plain attributes, such as `training`, that a scripted module keeps in C++."""
    kind = getattr(scripted, "_concrete_type", None)
    names = ("training", *(kind.get_attributes() if kind else ()))
    found = {name: getattr(scripted, name, None) for name in names}
    return {name: value for name, value in found.items() if type(value) in (bool, int, float, str)}


def set_scripted_settings(scripted: Any, settings: dict[str, object]) -> None:
    for name, value in settings.items():
        setattr(scripted, name, value)


def global_hook_tables() -> Iterator[object]:
    for home in (module, optimizer):
        yield from (table for name, table in vars(home).items() if name.startswith("_global_"))
