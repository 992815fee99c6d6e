"""Runs certain composite operators with our mode off, and then reads the nodes they made.

ATen treats every tensor as a subclass while any mode is active, and these operators then take
another path: they save other tensors, return views, skip checks or give other numbers.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from inplace_magic.torch_compat.operators import Operator, describe
from inplace_magic.torch_compat.patching import Patch
from inplace_magic.torch_compat.registration import Kernel, overload, registered
from inplace_magic.torch_compat.torch_api import (
    C,
    Key,
    hide_from_compiler,
    plain_dispatch,
    push_mode,
    top_mode,
)
from inplace_magic.trace.mode import TracingMode

MODE_SENSITIVE = (
    "corrcoef",
    "cov",
    "cross_entropy_loss",
    "ctc_loss.Tensor",
    "ctc_loss.IntList",
    "linalg_cond",
    "linalg_eigvals",
    "linalg_eigvalsh",
    "linalg_matrix_norm",
    "linalg_matrix_norm.str_ord",
    "linalg_matrix_rank",
    "linalg_matrix_rank.atol_rtol_float",
    "linalg_matrix_rank.atol_rtol_tensor",
    "linalg_norm",
    "linalg_norm.ord_str",
    "linalg_svdvals",
    "linear",
    "max_pool1d",
    "nanquantile",
    "nanquantile.scalar",
    "quantile",
    "quantile.scalar",
)
_BACKENDS = (Key.AutogradCPU, Key.AutogradCUDA)
_has_kernel = C._dispatch_has_kernel_for_dispatch_key


def patches() -> Iterator[Patch]:
    free = [kernel for kernel in _kernels() if not _has_kernel(kernel.operator, kernel.key)]
    yield registered(free)


@functools.cache
def _kernels() -> list[Kernel]:
    kernels = []
    for name in MODE_SENSITIVE:
        func = overload(name)
        if func is not None and _is_only_composite(func.name()):
            kernel = _kernel(describe(func))
            kernels += [Kernel(f"aten::{name}", backend, kernel) for backend in _BACKENDS]
    return kernels


def _is_only_composite(name: str) -> bool:
    has_backend_kernel = _has_kernel(name, "CPU") or _has_kernel(name, "CUDA")
    return _has_kernel(name, "CompositeImplicitAutograd") and not has_backend_kernel


def _kernel(operator: Operator) -> Callable[..., Any]:
    """Make a kernel that runs `operator` with the mode off, and records it as one call."""
    composite = functools.partial(operator.func._op_dk, Key.CompositeImplicitAutograd)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        mode = top_mode()
        if type(mode) is not TracingMode or C._dispatch_tls_is_dispatch_key_excluded(Key.Python):
            return composite(*args, **kwargs)
        recorder = mode.recorder
        with C.DisableTorchFunction():
            begun = recorder.begin(operator, args, kwargs, sys._getframe().f_back)
        first = C._autograd._get_sequence_nr()
        try:
            C._pop_torch_dispatch_stack(None)
            result = composite(*args, **kwargs)
        finally:
            if top_mode() is not mode:
                push_mode(mode)
        if begun:
            with C.DisableTorchFunction(), plain_dispatch():
                recorder.end_composite(operator, args, kwargs, begun, result, first)
        return result

    hide_from_compiler(kernel.__code__, callees_too=True)
    return kernel
