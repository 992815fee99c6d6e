"""The effects of installed code: layers, optimizers, containers, and anything else."""

from __future__ import annotations

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.callees import (
    LibraryCall,
)
from inplace_magic.analysis.calls import (
    is_backward,
    is_grad,
    owner_classes,
)
from inplace_magic.analysis.effects import (
    CONTAINERS,
    NONE,
    Effects,
    Location,
    clearing,
    contents,
    locations,
    total,
)
from inplace_magic.analysis.values import Gradient, Value
from inplace_magic.model.objects import OPAQUE, Constant, Instance, TensorObject

_CONTAINER_READS = ("get", "items", "keys", "values", "index", "count", "copy")


_MODULE_READS = ("parameters", "buffers", "modules", "children", "state_dict")


# Methods of training frameworks that leave gradients alone.
_BOOKKEEPING = {"LightningModule": ("optimizers", "lr_schedulers", "log", "log_dict", "print")}


def layer_effects(module: Instance) -> Effects:
    parts = list(values.submodules(module))
    tensors = contents(values.own_tensors(module))
    changing = (
        tensor
        for part in parts
        for name, tensor in part.attributes.items()
        if name in part.buffers or part.attributes.get("max_norm", Constant(None)) != Constant(None)
    )
    return Effects(
        tensors | locations("state", parts) if module.complete else locations("memory", [None]),
        contents(tensor for tensor in changing if isinstance(tensor, TensorObject)),
        forwards=values.parameters(module),
        draws=any(map(torch_facts.layer_draws, parts)),
    )


def library_effects(callee: LibraryCall, given: frozenset[Value]) -> Effects:
    owner, name = callee.owner, callee.name
    if is_backward(callee) or is_grad(callee):
        gradients = locations("gradient", [None] * is_backward(callee))
        written = gradients | {Location("graph")}
        return Effects(locations("memory", [None]), written, accumulates=is_backward(callee))
    if torch_facts.only_reads(callee.function):
        return Effects(contents(values.reachable(given), of_any=True))
    if isinstance(owner, Instance):
        state = locations("state", [owner])
        if owner.is_a(Optimizer, nn.Module) and name == "zero_grad":
            return clearing(map(Gradient, _held(owner)))
        if owner.is_a(Optimizer) and name == "step":
            return _stepping(owner)
        if owner.is_a(torch.amp.GradScaler):
            if name in ("step", "unscale_"):
                return Effects(state) | total(
                    _stepping(o) for o in given if isinstance(o, Instance)
                )
            return Effects(
                state, state | locations("gradient", [None]) if name == "update" else frozenset()
            )
        if owner.is_a(LRScheduler):
            rates = (each for each in values.reachable([owner]) if values.is_a(each, Optimizer))
            return Effects(writes=state | locations("state", rates))
        if owner.is_a(nn.Module) and hasattr(nn.Module, name):
            return _module_method(owner, name)
        if owner.is_a(*CONTAINERS, tuple, str):
            return Effects(state) if name in _CONTAINER_READS else Effects(writes=state)
        if any(name in _BOOKKEEPING.get(base, ()) for base in owner_classes(callee)):
            return NONE
    return _anything_with(given | {owner} if owner else given)


def _held(owner: Instance) -> frozenset[int | None]:
    return frozenset(values.parameters(owner)) or frozenset([None] * (not owner.complete))


def _stepping(optimizer: Instance) -> Effects:
    memories = locations("memory", _held(optimizer))
    wrapped = (each for each in values.reachable([optimizer]) if values.is_a(each, Optimizer))
    written = memories | locations("state", wrapped)
    return Effects(locations("gradient", _held(optimizer)), written, steps=memories)


def _module_method(module: Instance, name: str) -> Effects:
    if name.endswith(_MODULE_READS) and name != "load_state_dict":
        is_listing = name != "state_dict"
        return NONE if is_listing else Effects(contents(values.own_tensors(module)))
    modes = locations("state", values.submodules(module))
    tensors = frozenset() if name in ("train", "eval") else contents(values.own_tensors(module))
    return Effects(writes=modes | tensors)


def _anything_with(given: frozenset[Value]) -> Effects:
    """Installed code can reach only what it is given, and the random generators."""
    inside = list(values.reachable(given))
    held = [each.info for each in inside if isinstance(each, TensorObject)]
    gradients = locations("gradient", (each.memory for each in held if each.is_plain_leaf))
    holders = [v for v in given if isinstance(v, Instance) and not v.is_a(*CONTAINERS, tuple)]
    written = gradients | contents(values.reachable(holders), of_any=True)
    if OPAQUE in given:
        gradients = written = written | locations("gradient", [None])
    return Effects(gradients | contents(inside, of_any=True), written, draws=True)
