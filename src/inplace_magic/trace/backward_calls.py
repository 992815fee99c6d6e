"""Calls back around each backward pass that this thread starts."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from inplace_magic.torch_compat.patching import Function, wrapped
from inplace_magic.torch_compat.torch_api import C, hide_from_compiler


def around_each_backward(
    *, before: Callable[[], None] = lambda: None, after: Callable[[], None] = lambda: None
) -> AbstractContextManager[object]:
    """`after` is called even if the pass fails. A pass inside another does not count."""
    owner = os.getpid(), threading.get_ident()
    for callback in (before, after):
        hide_from_compiler(callback.__code__, callees_too=True)

    def make(original: Function) -> Function:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if (os.getpid(), threading.get_ident()) != owner or C._current_graph_task_id() != -1:
                return original(*args, **kwargs)
            before()
            try:
                return original(*args, **kwargs)
            finally:
                after()

        return run_backward

    return wrapped(torch.autograd, "_engine_run_backward", make)
