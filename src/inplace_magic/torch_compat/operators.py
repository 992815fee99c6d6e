"""Describes an operator from its schema, and runs it as if no mode were active."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from inplace_magic.model.timeline import Route
from inplace_magic.model.torch_errors import MEMORY_SWAPPED, NEGATIVE_SLOPE, Restriction
from inplace_magic.torch_compat.torch_api import ORDINARY, C, Key, key_set, set_version, version_of
from inplace_magic.torch_compat.wrapped_numbers import is_refusal, stands_for_tensor, with_tensors

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

STATISTICS = ("running_mean", "running_var")
_TRAINING_FLAGS = ("training", "train", "use_input_stats")
_LAZY_VALUE_KEYS = key_set(Key.Conjugate, Key.Negative, Key.ZeroTensor)
_TRACKING_KEYS = _LAZY_VALUE_KEYS | key_set(Key.ADInplaceOrView)
_is_inferring = torch.is_inference_mode_enabled
_PRODUCTS = ("mm", "mv", "bmm", "addmm", "dot")
_REPLACING = ("copy_", "zero_", "fill_", "normal_", "uniform_", "random_")
_SLOPED = ("leaky_relu_", "elu_", "celu_", "rrelu_with_noise_")
_COLLECTIVES_THAT_ONLY_READ = ("send", "barrier", "monitored_barrier_")


class Operator:
    """An operator holds what the tracer asks about one overload, worked out once from its schema.

    It knows which arguments a call writes to, including those that the schema does not declare,
    and by which `route` the write meets the version counter. `run` calls it from a dispatch
    handler, with those keys switched on again that its kernel would have had without a mode.
    """

    def __init__(self, func: Any) -> None:
        self.func = func  # keeps its id, the key of OPERATORS, from being reused
        # A higher-order operator, such as `cond`, has no schema.
        schema = getattr(func, "_schema", None) if isinstance(func, torch._ops.OpOverload) else None
        self.call: Callable[..., Any] = func._op if schema else func
        self.namespace, _, self.name = str(schema.name if schema else f"::{func}").partition("::")
        self.is_aten = self.namespace == "aten"
        self.is_detach = self.name == "detach"
        self.ends_range = self.name == "_record_function_exit"  # as after `step` and `zero_grad`
        self.is_product = self.name in _PRODUCTS  # these conjugate only what is complex
        self.reads_values = not (self.name.endswith("_like") or self.name.startswith("new_"))
        self.replaces_target = self.name in _REPLACING
        self.may_resize = not self.name.endswith("_")  # as with `out=`
        self.route: Route = "fused" if self.name.startswith("_fused_") else "counted"
        self.saves_nothing = False  # learnt from the type of its first node

        self._arguments = schema.arguments if schema else []
        self.argument_names: list[str] = []
        self.written: list[int] = []  # indices of arguments
        self.training_flag: int | None = None  # the argument that switches its writes on
        self.is_view = self.has_one_view = self.is_pointwise = self.only_reshapes = False
        self.keys = self.inference_keys = None
        self.bumps_twice = False
        if schema:
            self._read_schema(schema)
            self._add_undeclared_writes()
            if C._dispatch_has_kernel(func.name()):
                self._choose_keys()

    def _read_schema(self, schema: Any) -> None:
        for index, argument in enumerate(schema.arguments):
            self.argument_names.append(argument.name)
            if argument.alias_info and argument.alias_info.is_write:
                self.written.append(index)
        self.is_view = bool(self.func.is_view)
        returns_list = any("List" in str(result.type) for result in schema.returns)
        self.has_one_view = self.is_view and not returns_list and self.name != "lift_fresh"
        self.is_pointwise = torch.Tag.pointwise in self.func.tags
        self.only_reshapes = torch.Tag.inplace_view in self.func.tags

    def _add_undeclared_writes(self) -> None:
        """Add the writes of batch norm and of collectives, which their schemas leave out."""
        names = self.argument_names
        flag = next((names.index(name) for name in _TRAINING_FLAGS if name in names), None)
        gathers = self.name.startswith(("batch_norm_gather_stats", "batch_norm_update_stats"))
        if STATISTICS[0] in names and "backward" not in self.name and (flag or gathers):
            self.written = sorted({*self.written, *(names.index(name) for name in STATISTICS)})
            self.route, self.training_flag = "statistics", flag
        elif self.namespace == "c10d" and self.name not in _COLLECTIVES_THAT_ONLY_READ:
            self.written, self.route = [0], "uncounted"

    def _choose_keys(self) -> None:
        """Choose the keys that are off in a handler, and that the kernel's inner calls need."""
        tracks_itself = C._dispatch_has_kernel_for_dispatch_key(self.func.name(), "ADInplaceOrView")
        is_custom = self.namespace not in ("aten", "profiler")
        # The inner calls of `_foreach_add_` and the like do the bumping.
        is_in_place = self.name.endswith("_") or "out" in self.argument_names
        if is_custom or (is_in_place and not tracks_itself):
            self.keys = _TRACKING_KEYS
            self.bumps_twice = tracks_itself and not self.is_view
        elif not (self.is_view or self.is_pointwise):
            self.keys = _LAZY_VALUE_KEYS
        # In inference mode, no autograd kernel switches tracking off on the way down.
        self.inference_keys = self.keys if tracks_itself else _TRACKING_KEYS

    def run(self, args: Arguments, kwargs: Keywords) -> Any:
        keys = self.inference_keys if _is_inferring() else self.keys
        try:
            if keys is None or (self.is_product and keys is _LAZY_VALUE_KEYS and _is_real(args[0])):
                return self.call(*args, **kwargs)
            excluded = C._dispatch_tls_local_exclude_set() - keys
            with C._ForceDispatchKeyGuard(C._dispatch_tls_local_include_set(), excluded):
                result = self.call(*args, **kwargs)
        except RuntimeError as error:
            if not (is_refusal(error) and any(map(stands_for_tensor, args, self._arguments))):
                raise
            return self.run(with_tensors(self.func._schema, args), kwargs)
        for target in self.targets(args, kwargs) if self.bumps_twice else ():
            if version_of(target) > 0:
                set_version(target, target._version - 1)
        return result

    def argument(self, index: int, args: Arguments, kwargs: Keywords) -> Any:
        return args[index] if index < len(args) else kwargs.get(self.argument_names[index])

    def targets(self, args: Arguments, kwargs: Keywords) -> list[Tensor]:
        """Return the tensors that this call writes to."""
        if self.training_flag and not self.argument(self.training_flag, args, kwargs):
            return []
        return tensors_in([self.argument(index, args, kwargs) for index in self.written])

    def restriction_broken_in_backward(self, args: Arguments) -> Restriction | None:
        """Return the restriction that this write breaks, if PyTorch raises only in backward."""
        if self.name in _SLOPED and any(type(a) in (int, float) and a < 0 for a in args):
            return NEGATIVE_SLOPE
        return MEMORY_SWAPPED if self.name == "set_" else None

    def named_operands(self, args: Arguments, kwargs: Keywords) -> Iterator[tuple[str, Tensor]]:
        for name, value in (*zip(self.argument_names, args, strict=False), *kwargs.items()):
            for tensor in tensors_in((value,)):
                yield name, tensor


OPERATORS: dict[int, Operator] = {}


def _is_real(tensor: Tensor) -> bool:
    return type(tensor) in ORDINARY and not tensor.is_complex()


def describe(func: Any) -> Operator:
    known = OPERATORS.get(id(func))
    if known is None:
        known = OPERATORS[id(func)] = Operator(func)
    return known


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) in ORDINARY or isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += tensors_in(value)
    return found
