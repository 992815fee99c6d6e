"""Stands in for what PyTorch lacks before 2.11. With a newer one, these names lead to its own."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from inplace_magic.model.torch_errors import MODIFIED
from inplace_magic.source.registry import PACKAGE_FOLDER

_C: Any = torch._C
_autograd = _C._autograd
_frames = _C._dynamo.eval_frame

READS_SLOTS = hasattr(_autograd.SavedTensor, "data")
PASSES_HIGHER_ORDER = hasattr(TorchDispatchMode, "supports_higher_order_operators")
_SEES_HOOKS = hasattr(_autograd, "_top_saved_tensors_default_hooks")
_SETS_MANY_VERSIONS = "(arg0: torch.Tensor," not in _autograd._unsafe_set_version_counter.__doc__
_READABLE = "inplace_magic.readable"
_COMPILER_ENTRY = os.path.join("torch", "_dynamo", "eval_frame.py")
_OLD_COMPILE_WRAPPER = "_TorchDynamoContext.__call__.<locals>._fn"


def set_version(tensor: Tensor, version: int) -> None:
    if _SETS_MANY_VERSIONS:
        _autograd._unsafe_set_version_counter((tensor,), (version,))
    else:
        _autograd._unsafe_set_version_counter(tensor, version)


def hold_kernel(operator: str, key: Any) -> object:
    """Return a handle that keeps the operator's present kernel alive, if PyTorch offers one."""
    hold = getattr(_C, "_dispatch_get_computed_kernel_for_dispatch_key", None)
    return hold and hold(operator, key)


def enters_compiled_code(code: CodeType) -> bool:
    """Tell whether `code` is the wrapper that `torch.compile` returns, `_fn` in torch 2.6."""
    is_wrapper = "compile" in code.co_name or code.co_qualname == _OLD_COMPILE_WRAPPER
    return is_wrapper and code.co_filename.endswith(_COMPILER_ENTRY)


def hide_from_compiler(code: CodeType, *, callees_too: bool) -> None:
    """Keep `torch.compile` from compiling a frame of ours that runs beneath it."""
    if hasattr(_frames, "set_code_exec_strategy"):
        action = _frames._FrameAction
        onward = action.SKIP if callees_too else action.DEFAULT
        _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(action.SKIP, onward))
    else:
        _hide_package()


@functools.cache
def _hide_package() -> None:
    """Hide each of our functions by itself, since torch 2.6 cannot skip a function's callees."""
    modules = [each for name, each in list(sys.modules.items()) if name.startswith("inplace_magic")]
    functions = (f for module in modules for f in _functions_in(module) if type(f) is FunctionType)
    codes = [f.__code__ for f in functions if f.__code__.co_filename.startswith(PACKAGE_FOLDER)]
    for code in codes:
        _frames.skip_code(code)
        codes += (constant for constant in code.co_consts if type(constant) is CodeType)


def _functions_in(owner: Any) -> Iterator[Any]:
    """Search a module or a class. The collector's own list would lack what `gc.freeze` froze."""
    for member in list(vars(owner).values()):
        if isinstance(member, type) and member.__module__ == owner.__name__:
            yield from _functions_in(member)
        elif isinstance(member, property):
            yield from (member.fget, member.fset)
        elif isinstance(member, functools.cached_property):
            yield member.func
        elif isinstance(member, classmethod | staticmethod):
            yield member.__func__
        else:
            yield from (member, inspect.getattr_static(member, "__wrapped__", None))


# Without `SavedTensor.data`, a slot can be read only by unpacking it, and that runs its unpack
# hook: a checkpoint would recompute. So hooks that are set during a check get a guard, which hands
# us what was packed, and only nodes that were made during a check are read.


class _Hooks(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[Any, Any]] = []
        self.is_reading = False


class _Packed(Exception):
    """A guard raises this to hand over what was packed, in place of unpacking it."""


class _Slot(NamedTuple):
    data: object
    unpack_hook: object = None


_HOOKS = _Hooks()
_ILLEGIBLE = _Slot(object(), True)  # it may hold something, and no tensor can be had from it


def _guarded(unpack: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    def guard(packed: Any) -> Tensor:
        if _HOOKS.is_reading:
            raise _Packed(packed)
        return unpack(packed)

    return guard


@contextmanager
def following_hooks() -> Iterator[None]:
    """Guard the saved-tensor hooks that are set meanwhile, if slots cannot be read otherwise."""
    if READS_SLOTS:
        yield
        return
    push = _autograd._push_saved_tensors_default_hooks
    pop = _autograd._pop_saved_tensors_default_hooks
    register = _autograd.SavedTensor.register_hooks

    def register_guarded(slot: Any, pack: Any, unpack: Any) -> None:
        register(slot, pack, _guarded(unpack))

    def push_guarded(pack: Any, unpack: Any) -> None:
        push(pack, _guarded(unpack))
        _HOOKS.stack.append((pack, unpack))

    def pop_guarded() -> None:
        pop()
        del _HOOKS.stack[-1:]

    try:
        _autograd._push_saved_tensors_default_hooks = push_guarded
        _autograd._pop_saved_tensors_default_hooks = pop_guarded
        _autograd.SavedTensor.register_hooks = register_guarded
        yield
    finally:
        _autograd.SavedTensor.register_hooks = register
        _autograd._push_saved_tensors_default_hooks = push
        _autograd._pop_saved_tensors_default_hooks = pop
        _HOOKS.stack.clear()


def _followed_hooks() -> Any:
    if _HOOKS.stack:
        return _HOOKS.stack[-1]
    if not _autograd._saved_tensors_hooks_is_enabled():
        return None
    try:  # those from before the check show only by refusing to be switched off
        _autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return (None, None)
    finally:
        _autograd._saved_tensors_hooks_enable()
    return None


def note_new_node(node: Any) -> None:
    """Let `raw_slots` read a node that has just been made."""
    if not READS_SLOTS and (_HOOKS.stack or not saved_tensor_hooks()):
        node.metadata[_READABLE] = True


def is_held_by_node(slot: str) -> bool:
    """Tell whether reading a slot gives the node's own tensor. Unpacking a result makes another."""
    return READS_SLOTS or not slot.startswith(("result", "output"))


def _unpacked_slots(node: Any, attribute: str) -> _Slot | tuple[_Slot, ...]:
    if _READABLE not in node.metadata:
        return _ILLEGIBLE
    is_custom = attribute == "_raw_saved_tensors" and hasattr(type(node), "saved_tensors")
    try:
        _HOOKS.is_reading = True
        value = getattr(node, "saved_tensors" if is_custom else attribute.removeprefix("_raw"))
    except _Packed as packed:
        return _Slot(packed.args[0], True)
    except RuntimeError as error:
        return _ILLEGIBLE if MODIFIED in str(error) else ()
    finally:
        _HOOKS.is_reading = False
    return tuple(map(_Slot, value)) if type(value) is tuple else _Slot(value)


raw_slots: Callable[[Any, str], Any] = getattr if READS_SLOTS else _unpacked_slots
saved_tensor_hooks: Callable[[], Any] = (
    functools.partial(_autograd._top_saved_tensors_default_hooks, True)
    if _SEES_HOOKS
    else _followed_hooks
)
