"""Keeps `enable_reentrant_dispatch` working in a tensor subclass that runs beneath our mode.

It goes back to the dispatcher's state at the first entry into Python. That state says that a mode
is on, while ours is off the stack for as long as its handler runs, and PyTorch then asserts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from inplace_magic.torch_compat.torch_api import C, Key, key_set, plain_dispatch

_MODE_KEYS = key_set(Key.Python, Key.PythonTLSSnapshot)
_ENTRY_KEYS = _MODE_KEYS | key_set(Key.CPU)


def as_if_entered_without_mode(run: Callable[..., Any], *args: Any) -> Any:
    """Enter Python anew, from the first entry's state without the mode, and call `run` there."""
    included, excluded = C._dispatch_tls_local_include_set(), C._dispatch_tls_local_exclude_set()
    with plain_dispatch():
        entry = torch.Tensor._make_subclass(_Entry, _nothing())
    results = []

    def inside() -> None:
        with C._ForceDispatchKeyGuard(included, excluded):
            results.append(run(*args))

    entry.inside = inside
    with C._RestorePythonTLSSnapshot():
        first = C._dispatch_tls_local_include_set() - _MODE_KEYS
        with C._ForceDispatchKeyGuard(first, C._dispatch_tls_local_exclude_set() - _MODE_KEYS):
            torch.ops.aten.is_same_size.default.redispatch(_ENTRY_KEYS, entry, entry)
    return results.pop()


class _Entry(torch.Tensor):
    """Any operator on this tensor makes the dispatcher enter Python and call `inside`."""

    inside: Callable[[], None]
    __torch_function__ = C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args[0].inside()
        return True


@functools.cache
def _nothing() -> torch.Tensor:
    with torch.inference_mode(False), C.DisableTorchFunction():
        return torch.empty(0, device="cpu")
