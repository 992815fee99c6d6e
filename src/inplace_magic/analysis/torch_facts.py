"""What installed functions do, by the object that a name resolves to."""

from __future__ import annotations

import builtins
import copy
import functools
import math
from typing import Any

import torch
from torch import nn

from inplace_magic.model.objects import Constant, Instance
from inplace_magic.source.expressions import is_in_place_name

_OPERATOR_HOMES = ("torch._C", "torch.nn.functional", "torch.functional", "torch.nn.init")
# These may return their argument, though no schema says so.
_PASSING_THROUGH = frozenset().union(
    ("float", "double", "half", "bfloat16", "long", "int", "bool", "byte", "type", "type_as"),
    ("cpu", "cuda", "numpy", "as_tensor", "asarray", "from_numpy", "from_dlpack", "to_dense"),
    ("einsum", "meshgrid", "broadcast_tensors", "atleast_1d", "atleast_2d", "atleast_3d"),
    ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"),
    ("coalesce", "sum_to_size", "as_subclass", "rearrange", "Tensor", "Variable", "Parameter"),
)
_DRAWING = frozenset({"gumbel_softmax", "multi_head_attention_forward", "fractional_max_pool2d"})
# These write to an argument after the first, though no schema says so.
WRITING_UNDECLARED = frozenset({"batch_norm", "instance_norm", "embedding", "embedding_bag"})
LEAVING_GRAPH = frozenset({"item", "tolist", "numpy", "detach", "size", "numel", "dim"})
SPLITTING = frozenset({"chunk", "split", "unbind"})
EXPANDING_SEVERAL = frozenset({"meshgrid", "broadcast_tensors"})
_PASSING_MODULES = (nn.Identity, nn.Flatten, nn.Unflatten)

# These builtins only hand on the members of their arguments.
REGROUPING: frozenset[object] = frozenset(
    {list, tuple, dict, set, zip, enumerate, reversed, sorted, iter, next, filter, min, max, sum}
)
_READING: frozenset[object] = frozenset(
    {len, range, print, int, float, bool, str, repr, format, abs, round, divmod, isinstance, any}
    | {all, type, hasattr, id, slice, super, copy.deepcopy, torch.save, torch.is_tensor}
    | {torch.no_grad, torch.enable_grad, torch.inference_mode, torch.autocast}
)
# These builtins may return any variable or attribute, and the first three may also assign any.
REBINDING = (builtins.eval, builtins.exec, globals)
UNFOLLOWED = frozenset({*REBINDING, builtins.getattr, builtins.setattr, locals, vars})


def operator_name(function: object) -> str | None:
    """Return the name of `function` if it is PyTorch's and only computes on its arguments."""
    home, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if function in _READING:
        return None
    if function in (torch.Tensor, nn.Parameter, torch.autograd.Variable):
        return name
    is_built_in = home == "torch" and type(function) is type(len)
    is_method = getattr(torch.Tensor, name, None) is function and name != "backward"
    return name if is_built_in or is_method or home.startswith(_OPERATOR_HOMES) else None


def only_reads(function: object) -> bool:
    is_maths = getattr(function, "__module__", None) == math.__name__
    return is_maths or function in _READING or function in REGROUPING


@functools.cache
def may_return_argument(name: str) -> bool:
    is_view = any(overload.is_view for overload in _overloads(name))
    return is_view or is_in_place_name(name) or name in _PASSING_THROUGH


@functools.cache
def draws(name: str) -> bool:
    """Tell whether the operation may draw random numbers."""
    is_seeded = any(torch.Tag.nondeterministic_seeded in each.tags for each in _overloads(name))
    return is_seeded or name in _DRAWING or "dropout" in name or hasattr(nn.init, name)


def _overloads(name: str) -> list[Any]:
    packet: Any = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    return [getattr(packet, each) for each in packet.overloads()] if callable(packet) else []


def is_torch_layer(module: Instance) -> bool:
    return module.bases[0].__module__.startswith("torch.")


def is_in_place_layer(module: Instance) -> bool:
    return module.attributes.get("inplace") == Constant(True)


def layer_may_return_input(module: Instance) -> bool:
    return is_in_place_layer(module) or module.is_a(*_PASSING_MODULES) or _is_dropout(module)


def layer_draws(module: Instance) -> bool:
    rate = module.attributes.get("dropout")
    has_rate = isinstance(rate, Constant) and bool(rate.value)
    return has_rate or _is_dropout(module) or module.is_a(nn.RReLU) or not is_torch_layer(module)


def _is_dropout(module: Instance) -> bool:
    return module.bases[0].__module__ == nn.Dropout.__module__
