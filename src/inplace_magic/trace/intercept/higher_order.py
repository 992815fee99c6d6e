"""Runs `torch.cond` and its like with our mode off, where PyTorch would refuse them under it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from inplace_magic.torch_compat.patching import Function, Patch, wrapped
from inplace_magic.torch_compat.versions import PASSES_HIGHER_ORDER
from inplace_magic.trace.running import current_mode, mode_off


def patches() -> Iterator[Patch]:
    if not PASSES_HIGHER_ORDER:
        yield wrapped(torch._ops.HigherOrderOperator, "__call__", _without_mode)


def _without_mode(original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        mode = None if torch.compiler.is_dynamo_compiling() else current_mode()
        if mode is None:
            return original(*args, **kwargs)
        mode.recorder.note_unseen("compiled")
        with mode_off(mode):
            return original(*args, **kwargs)

    return call
