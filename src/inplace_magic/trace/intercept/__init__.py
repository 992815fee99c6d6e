"""One module for each thing that the mode cannot see, or would change.

A module's `patches()` yields context managers, which are entered for the first running check and
left after the last. What it remembers during one check is an `Interception`, listed in `PARTS`.
"""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.torch_compat.patching import Patch
from inplace_magic.torch_compat.torch_api import hide_from_compiler
from inplace_magic.torch_compat.versions import following_hooks
from inplace_magic.trace import running
from inplace_magic.trace.intercept import (
    checkpoints,
    composites,
    concurrency,
    data,
    engine,
    functions,
    higher_order,
    hooks,
    kernel_warnings,
    leaves,
    numpy,
    optimizers,
    slot_hooks,
    subclasses,
)
from inplace_magic.trace.light.kernels import KERNELS
from inplace_magic.trace.mode import TracingMode

MODULES = (
    checkpoints,
    composites,
    concurrency,
    data,
    engine,
    functions,
    higher_order,
    hooks,
    kernel_warnings,
    leaves,
    numpy,
    optimizers,
    slot_hooks,
    subclasses,
)
PARTS = (numpy.NumpyWatch, checkpoints.Checkpoints, hooks.Hooks)


def patches() -> Iterator[Patch]:
    entries = (
        TracingMode.__torch_dispatch__,
        TracingMode.tell,
        running.observe,
        running.current_mode,
    )
    for function in entries:
        hide_from_compiler(function.__code__, callees_too=True)
    yield following_hooks()
    yield KERNELS.paused()
    for module in MODULES:
        yield from module.patches()


def thread_patches() -> Iterator[Patch]:
    """Those that PyTorch keeps for each thread, and that each check therefore enters itself."""
    yield functions.hearing_new_nodes()
