"""What trial runs need from PyTorch's internals, such as a reference gradient."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from inplace_magic.torch_compat import nodes
from inplace_magic.torch_compat.compiled import is_compiling
from inplace_magic.torch_compat.operators import tensors_in
from inplace_magic.torch_compat.patching import Function, replaced, wrapped
from inplace_magic.torch_compat.torch_api import RAW_APPLY, function_entry, unobserved
from inplace_magic.trace.backward_calls import BackwardCall, Run
from inplace_magic.trace.graph import Graph
from inplace_magic.trace.ledger import RECORD_KEY
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.running import listening
from inplace_magic.verify.saved_copies import SavedCopies, SavedCopy

# Receives the roots, the leaves behind them, and the result of `autograd.grad`.
AfterBackward = Callable[[list[Tensor], list[Tensor], list[Tensor]], None]


class AfterEachBackward(Listener):
    """Calls back after each backward pass that succeeds and is not inside another."""

    def __init__(self, callback: AfterBackward) -> None:
        self._callback = callback
        # A reentrant checkpoint reaches its parameters in a nested pass.
        self._inner_leaves: list[Tensor] = []

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        if is_compiling():
            return run()  # the compiler's tensors have no values to read
        result = run()
        with unobserved():
            leaves = Graph(call.outputs, (), accumulates=True).leaves
            if call.is_nested:  # its other leaves are the checkpoint's stand-ins for its inputs
                self._inner_leaves += (leaf for leaf in leaves if isinstance(leaf, nn.Parameter))
            else:
                leaves += self._inner_leaves
                self._callback(tensors_in(call.outputs), leaves, tensors_in((result,)))
                self._inner_leaves.clear()
        return result


@contextmanager
def copying_saved_tensors(*, without_checkpoints: bool) -> Iterator[None]:
    """Make backward give the gradient of the computation as written, whatever is overwritten."""
    with ExitStack() as stack:
        copies = SavedCopies()
        stack.enter_context(listening(copies))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(copies.save, SavedCopy.values))
        owner, _ = function_entry()
        inner = vars(owner).get("apply", RAW_APPLY)

        def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
            if without_checkpoints and cls is checkpoint.CheckpointFunction:
                return args[0](*args[2:])
            result = inner.__get__(None, cls)(*args, **kwargs)
            for node in {tensor.grad_fn for tensor in tensors_in((result,))}:
                if nodes.is_custom(node):
                    _copy_context(node, copies)
            return result

        stack.enter_context(replaced(owner, "apply", classmethod(apply)))
        for name in dir(checkpoint):
            if without_checkpoints and name.startswith("_checkpoint_without_reentrant_generator"):
                stack.enter_context(replaced(checkpoint, name, lambda *_, **__: iter([None])))
        yield


@contextmanager
def without_compiling() -> Iterator[None]:
    """Compiled functions run as plain Python, since a compiled kernel's writes are not seen."""
    with ExitStack() as stack:

        @functools.cache
        def switch_off() -> None:
            stack.enter_context(torch.compiler.set_stance("force_eager"))

        def switching_off(original: Function) -> Function:
            def compile(*args: Any, **kwargs: Any) -> Any:
                switch_off()
                return original(*args, **kwargs)

            return compile

        if "torch._dynamo" in sys.modules:
            switch_off()
        else:  # importing it takes seconds
            stack.enter_context(wrapped(torch, "compile", switching_off))
        yield


def _copy_context(node: nodes.Node, copies: SavedCopies) -> None:
    """Replace the tensors and arrays on a custom Function's `ctx` with copies."""
    kept: list[SavedCopy] = node.metadata.setdefault(f"{RECORD_KEY} copies", [])

    def copy(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(copy, value))
        if type(value) is dict:
            return {key: copy(item) for key, item in value.items()}
        if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
            return value.copy()
        if not isinstance(value, Tensor):
            return value
        kept.append(copies.save(value))
        return kept[-1].tensor

    for name, value in list(vars(node).items()):
        setattr(node, name, copy(value))
    if record := node.metadata.get(RECORD_KEY):
        record.slots = [slot for slot in record.slots if slot.keeper != "ctx"]
