"""One module for each thing that the mode cannot see, or would change.

A module's `patches()` yields context managers, which are entered for the first running check and
left after the last. What it does for one check is a `Listener`, which is listed in `LISTENERS`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from inplace_magic.torch_compat.patching import Patch
from inplace_magic.torch_compat.torch_api import hide_from_compiler
from inplace_magic.torch_compat.versions import following_hooks
from inplace_magic.trace import running
from inplace_magic.trace.detectors.gradient_flow import GradientFlow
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
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.mode import TracingMode
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import Recorder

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
# Each check makes its own of these, and they hear an event in this order.
LISTENERS: tuple[Callable[[Recorder, Parts], Listener], ...] = (
    numpy.NumpyWatch,
    checkpoints.Checkpoints,
    hooks.Hooks,
    data.UndispatchedWrites,
    engine.Engine,
    GradientFlow,
    functions.Functions,
    leaves.Leaves,
    optimizers.Updates,
    slot_hooks.SlotHooks,
)


def patches() -> Iterator[Patch]:
    entries = (
        TracingMode.__torch_dispatch__,
        Recorder.observe,
        Recorder.peek,
        Recorder.announce,
        Recorder.wrap_backward,
        Recorder.listener,
        running.current_mode,
    )
    for function in entries:
        hide_from_compiler(function.__code__, callees_too=True)
    yield following_hooks()
    for module in MODULES:
        yield from module.patches()


def thread_patches() -> Iterator[Patch]:
    """Yield the patches that PyTorch keeps for each thread, which each check enters itself."""
    yield functions.hearing_new_nodes()
