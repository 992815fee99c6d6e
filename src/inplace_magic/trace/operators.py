"""What an operator's schema says about it, and how to run it as if no mode were active."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from inplace_magic.trace.events import Route
from inplace_magic.trace.torch_api import C, Key, key_set

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_STATISTICS = ("running_mean", "running_var")
_TRAINING_FLAGS = ("training", "train", "use_input_stats")
_LAZY_VALUE_KEYS = key_set(Key.Conjugate, Key.Negative, Key.ZeroTensor)
_REPLACING = ("copy_", "zero_", "fill_", "normal_", "uniform_", "random_")
_COLLECTIVES_THAT_ONLY_READ = ("send", "barrier", "monitored_barrier_")


class Operator:
    def __init__(self, func: Any) -> None:
        self.func = func  # keeps its id, the key of OPERATORS, from being reused
        schema = getattr(func, "_schema", None) if isinstance(func, torch._ops.OpOverload) else None
        self.call: Callable[..., Any] = func._op if schema else func
        self.namespace, _, self.name = (schema.name if schema else f"::{func}").partition("::")
        arguments = schema.arguments if schema else []
        self.argument_names = [argument.name for argument in arguments]
        self.is_detach = self.name == "detach"
        self.is_view = bool(schema and func.is_view)
        self.reads_values = not (self.name.endswith("_like") or self.name.startswith("new_"))
        self.replaces_target = self.name in _REPLACING

        self.written = [i for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]
        self.route: Route = "fused" if self.name.startswith("_fused_") else "counted"
        self.training_flag: int | None = None
        self._add_undeclared_writes()

        self.keys = self._keys_to_restore() if schema else None

    def _add_undeclared_writes(self) -> None:
        names = self.argument_names
        flag = next((names.index(name) for name in _TRAINING_FLAGS if name in names), None)
        gathers = self.name.startswith("batch_norm_gather_stats")
        if _STATISTICS[0] in names and "backward" not in self.name and (flag or gathers):
            self.written = sorted({*self.written, *(names.index(name) for name in _STATISTICS)})
            self.route, self.training_flag = "statistics", flag
        elif self.namespace == "c10d" and self.name not in _COLLECTIVES_THAT_ONLY_READ:
            self.written, self.route = [0], "uncounted"

    def _keys_to_restore(self) -> Any:
        """A handler runs with keys switched off that some kernels need for their inner calls."""
        has_kernel = C._dispatch_has_kernel_for_dispatch_key
        name = self.func.name()
        if not C._dispatch_has_kernel(name):
            return None
        is_composite = has_kernel(name, "CompositeImplicitAutograd")
        # Without a kernel of its own for this key, an operator's inner calls do the bumping.
        bumps_inside = bool(self.written) and not has_kernel(name, "ADInplaceOrView")
        if is_composite or bumps_inside or self.namespace not in ("aten", "profiler"):
            return _LAZY_VALUE_KEYS | key_set(Key.ADInplaceOrView)
        is_simple = self.is_view or torch.Tag.pointwise in self.func.tags
        return None if is_simple else _LAZY_VALUE_KEYS

    def argument(self, index: int, args: Arguments, kwargs: Keywords) -> Any:
        return args[index] if index < len(args) else kwargs.get(self.argument_names[index])

    def targets(self, args: Arguments, kwargs: Keywords) -> list[Tensor]:
        """The tensors that this call writes to."""
        if self.training_flag and not self.argument(self.training_flag, args, kwargs):
            return []
        return tensors_in([self.argument(index, args, kwargs) for index in self.written])

    def named_operands(self, args: Arguments, kwargs: Keywords) -> Iterator[tuple[str, Tensor]]:
        for name, value in (*zip(self.argument_names, args, strict=False), *kwargs.items()):
            for tensor in tensors_in((value,)):
                yield name, tensor


OPERATORS: dict[int, Operator] = {}


def describe(func: Any) -> Operator:
    known = OPERATORS.get(id(func))
    if known is None:
        known = OPERATORS[id(func)] = Operator(func)
    return known


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and type(value[0]) is not int:
            found += tensors_in(value)
    return found
