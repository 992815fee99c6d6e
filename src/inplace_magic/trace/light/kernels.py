"""Hears of writes on every thread, by standing in for the kernels that move version counters.

No other operator is touched, and PyTorch takes the same paths as without a check, but for a write
with a Python number inside `torch.func.grad` and its like.
"""

from __future__ import annotations

import functools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from inplace_magic.torch_compat.registration import Kernel, overload, registered
from inplace_magic.torch_compat.torch_api import C, Key, hide_from_compiler, plain_dispatch
from inplace_magic.torch_compat.versions import hold_kernel
from inplace_magic.torch_compat.wrapped_numbers import is_refusal, stands_for_tensor, with_tensors

Listener = Callable[[str, Sequence[Tensor], FrameType | None], None]

_KEY = Key.ADInplaceOrView
_TRANSFORM_KEY = Key.FuncTorchDynamicLayerFrontMode
# Resizing counts only if the size changes, and `set_` leaves its memory behind.
_LEFT_ALONE = ("resize_", "resize_as_", "set_")
# In these the engine writes to a `.grad`, or runs an extension's code, or is in no node.
_WRITING_OUTSIDE = ("AccumulateGrad", "CppFunction", "NoneType")
_NAMESPACES = (C._VariableFunctions, C._nn, C._linalg, C._special, C._fft)
_without_overrides = C.DisableTorchFunction
_below_counting = C._AutoDispatchBelowADInplaceOrView
_count_write = C._increment_version
_version = operator.attrgetter("_version")


class Kernels:
    """Kernels keeps our kernels registered while somebody listens and no full check is running.

    The dispatcher is shared by all threads, and so is the one instance, `KERNELS`. A listener is
    called just after each write, with the operator's name, its targets and the calling frame.
    """

    def __init__(self) -> None:
        self.listeners: tuple[Listener, ...] = ()
        self._pauses = 0
        self._lock = threading.RLock()
        self._undo: ExitStack | None = None

    @contextmanager
    def telling(self, listener: Listener) -> Iterator[None]:
        """Tell `listener` of each write, for as long as it is the newest listener."""
        try:
            with self._lock:
                self.listeners += (listener,)
                self._update()
            yield
        finally:
            with self._lock:
                self.listeners = tuple(other for other in self.listeners if other != listener)
                self._update()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Take the kernels out. A full check's mode has to be called by the user's frame."""
        try:
            with self._lock:
                self._pauses += 1
                self._update()
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                self._update()

    def forget_in_child(self) -> None:
        """Drop the listeners, or a forked DataLoader worker would keep a log that nobody reads."""
        self._lock = threading.RLock()
        self.listeners = ()
        self._update()

    def _update(self) -> None:
        is_wanted = self.listeners and not self._pauses
        if is_wanted and self._undo is None:
            undo = ExitStack()
            undo.enter_context(registered(_kernels()))
            self._undo = undo
        elif self._undo is not None and not is_wanted:
            undo, self._undo = self._undo, None  # first, since Ctrl-C may come while it closes
            undo.close()


KERNELS = Kernels()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=KERNELS.forget_in_child)


@functools.cache
def _kernels() -> list[Kernel]:
    counted = set(C._dispatch_get_registrations_for_dispatch_key(_KEY.name))
    names = (name for name in C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return [kernel for name in names for kernel in _kernels_for(name, is_counted=name in counted)]


def _kernels_for(name: str, *, is_counted: bool) -> Iterator[Kernel]:
    """Yield our kernels for one overload. `is_counted` means that PyTorch has one at `_KEY`."""
    short = _short_name(name)
    if short in _LEFT_ALONE:
        return
    if C._should_allow_numbers_as_tensors(short) and _schema(name).is_mutable:
        yield Kernel(name, _TRANSFORM_KEY, _transform_kernel(name), takes_keys=True)
    if is_counted:
        schema = _schema(name)
        if schema.is_mutable and (short.endswith("_") or _is_public(short)):
            yield Kernel(name, _KEY, _counting_kernel(name, schema), is_override=True)
    elif short.startswith("_foreach_") and short.endswith("_"):
        yield Kernel(name, _KEY, _passing_kernel(name), takes_keys=True)


def _short_name(name: str) -> str:
    """Return "add_" for "aten::add_.Tensor"."""
    return name.partition(".")[0].removeprefix("aten::")


def _schema(name: str) -> Any:
    return C._get_schema(*name.partition(".")[::2])


def _is_public(name: str) -> bool:
    """Tell whether users can call it. Most `out=` overloads are private, and slow to replace."""
    return not name.startswith("_") and any(hasattr(space, name) for space in _NAMESPACES)


@functools.cache
def _own_writes() -> dict[int, Callable[[Tensor], bool]]:
    """Return a test for each piece of PyTorch's code that writes mostly to tensors of its own.

    Such writes outnumber the user's, and are not logged. Code hashes slowly, so its id is the key.
    """
    kinds = (kind for kind in vars(torch.optim).values() if isinstance(kind, type))
    updates = (
        function
        for kind in kinds
        for name, function in vars(sys.modules[kind.__module__]).items()
        if name.startswith(("_single_tensor_", "_multi_tensor_")) and type(function) is FunctionType
    )
    tests = {id(function.__code__): _is_optimizer_state for function in updates}
    return tests | {id(torch.autograd.graph._engine_run_backward.__code__): _is_passing_gradient}


def _is_optimizer_state(target: Tensor) -> bool:
    return not target.requires_grad


def _is_passing_gradient(target: Tensor) -> bool:
    """Tell whether the engine is in a built-in formula, which writes only to what it passes on."""
    return type(C._current_autograd_node()).__name__ not in _WRITING_OUTSIDE


def _counting_kernel(name: str, schema: Any) -> Callable[..., Any]:
    """Make a kernel that runs the operator and counts the write, as PyTorch's own does."""
    short = _short_name(name)
    written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    outs = [argument.name for argument in written if argument.kwarg_only]
    returns_target = [bool(each.alias_info) for each in schema.returns] == [True]
    own_writes = _own_writes()
    call: Any = None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal call
        # PyTorch's own kernel can be had as an object, but that refuses a number for a tensor.
        call = call or overload(name)._op
        targets = list(map(kwargs.__getitem__, outs)) if outs else args[:1]
        with _without_overrides():
            try:
                with _below_counting():
                    try:
                        result = call(*args, **kwargs)
                    except RuntimeError as error:
                        if not is_refusal(error):
                            raise
                        result = call(*with_tensors(schema, args, targets[0]), **kwargs)
            except KeyboardInterrupt:  # it arrives when the write has been made
                _count_write(targets)
                raise
            _count_write(targets)
            if targets[0].is_inference() or (outs and any(map(Tensor.is_inference, targets))):
                _refuse_outside_inference_mode()
            elif listeners := KERNELS.listeners:
                try:
                    frame = sys._getframe(1)  # `f_back` would make an object of this frame too
                except ValueError:  # on one of autograd's own threads
                    frame = None
                is_own = own_writes.get(id(frame.f_code)) if frame else None
                if not (is_own and is_own(targets[0])):
                    listeners[-1](short, targets, frame)
        # Inside a transform the result is a new wrapper, which autograd must not take for it.
        return targets[0] if returns_target else result

    hide_from_compiler(kernel.__code__, callees_too=True)
    return kernel


def _transform_kernel(name: str) -> Callable[..., Any]:
    """Make a kernel that steers a write with a number to the overload that takes a number.

    Otherwise `torch.func.grad` would wrap the 1 of `y += 1` in a tensor that no Python kernel can
    be given.
    """
    schema = _schema(name)
    transform: Any = hold_kernel(name, _TRANSFORM_KEY)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with _without_overrides():
            pairs = zip(args, schema.arguments, strict=False)
            numbers = frozenset(a.name for value, a in pairs if stands_for_tensor(value, a))
            if numbers and _is_differentiating():
                if twin := _taking_numbers(name, numbers):
                    return twin(*args, **kwargs)
                args = with_tensors(schema, args, kwargs.get("out"))
            try:
                return transform.call_boxed(keys, *args, **kwargs)
            except RuntimeError as error:
                if not numbers or not is_refusal(error):
                    raise
            # That takes a number only beneath a call through `torch.ops`, which comes back here.
            return overload(name)._op(*args, **kwargs)

    hide_from_compiler(kernel.__code__, callees_too=True)
    return kernel


def _is_differentiating() -> bool:
    kinds = C._functorch.TransformType
    layers = C._functorch.get_interpreter_stack() or ()
    return any(layer.key() in (kinds.Grad, kinds.Jvp) for layer in layers)


@functools.cache
def _taking_numbers(name: str, numbers: frozenset[str]) -> Any:
    """Return the overload that takes numbers for these arguments and is otherwise the same."""
    schema = _schema(name)
    wanted = {a.name: "number" if a.name in numbers else str(a.type) for a in schema.arguments}
    for other in C._jit_get_schemas_for_operator(schema.name):
        if {a.name: str(a.type) for a in other.arguments} == wanted:
            return overload(f"{other.name}.{other.overload_name}")._op
    return None


def _passing_kernel(name: str) -> Callable[..., Any]:
    """Make a kernel that passes the call on, and reports the targets whose version moved.

    On a GPU, `_foreach_add_` and its like count their own writes, with no inner call to hear.
    Optimizers make several such calls on their own state, so only parameters are followed.
    """
    short = _short_name(name)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with _without_overrides():
            learned = [t for t in args[0] if t.requires_grad or type(t) is nn.Parameter]
            learned = [t for t in learned if not t.is_inference()]
            before = list(map(_version, learned))
            keys &= C._after_ADInplaceOrView_keyset
            result = overload(name).redispatch(keys, *args, **kwargs)
            moved = [t for t, version in zip(learned, before, strict=True) if t._version != version]
            if moved and (listeners := KERNELS.listeners):
                listeners[-1](short, moved, sys._getframe().f_back)
        return result

    hide_from_compiler(kernel.__code__, callees_too=True)
    return kernel


def _refuse_outside_inference_mode() -> None:
    """Raise PyTorch's error for writing to an inference tensor, as counting a write does not."""
    if not torch.is_inference_mode_enabled():
        with torch.inference_mode(), plain_dispatch():
            stand_in = torch.empty(0, device="cpu")
        with plain_dispatch():
            overload("aten::set_")(stand_in)
