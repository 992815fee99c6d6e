"""Puts Python kernels into PyTorch's dispatcher for a while."""

from __future__ import annotations

import functools
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from inplace_magic.torch_compat.torch_api import C
from inplace_magic.torch_compat.versions import hold_kernel

# Another thread may have entered a kernel, and be waiting for the GIL, when it is taken out.
_retired: deque[list[object]] = deque(maxlen=32)


class Kernel(NamedTuple):
    """A kernel is a function for one operator at one dispatch key."""

    operator: str  # such as "aten::add_.Tensor"
    key: Any  # a DispatchKey: its name would be parsed again at every start
    function: Callable[..., Any]
    takes_keys: bool = False  # as its first argument
    is_override: bool = False  # PyTorch has a kernel of its own for this key


@functools.cache
def overload(operator: str) -> Any:
    """Return the overload of this name, or None if this version of PyTorch has none."""
    packet, _, name = operator.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), name or "default", None)


@contextmanager
def registered(kernels: Sequence[Kernel]) -> Iterator[None]:
    library = C._dispatch_library("IMPL", "aten", "")
    try:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden, said once
            for kernel in kernels:
                library.impl(kernel.operator, kernel.key, kernel.function, kernel.takes_keys)
        held = [hold_kernel(kernel.operator, kernel.key) for kernel in kernels]
        try:
            yield
        finally:
            _retired.append(held)
    finally:
        library.reset()
        # The compiler's dispatcher would go on looking for our kernels, and record no gradient.
        for kernel in kernels:
            if not kernel.is_override:
                overload(kernel.operator)._dispatch_cache.clear()
