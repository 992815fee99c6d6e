"""Keeps `Subclass([...])` working, by constructing a tensor subclass with our mode off.

A mode would give the new tensor a plain Python object, which the subclass then cannot claim.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from inplace_magic.torch_compat.patching import Function, Patch, wrapped
from inplace_magic.trace.running import current_mode, mode_off


def patches() -> Iterator[Patch]:
    yield wrapped(Tensor, "__new__", _without_mode, staticmethod)


def _without_mode(original: Function) -> Function:
    def construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        mode = None if cls is Tensor or torch.compiler.is_dynamo_compiling() else current_mode()
        if mode is None:
            return original(cls, *args, **kwargs)
        with mode_off(mode):
            return original(cls, *args, **kwargs)

    return construct
