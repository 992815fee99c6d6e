"""Names the private parts of PyTorch that the tracer stands on, and checks that they exist."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils._python_dispatch
import torch.utils.checkpoint

from inplace_magic.torch_compat.versions import READS_SLOTS
from inplace_magic.torch_compat.versions import hide_from_compiler as hide_from_compiler
from inplace_magic.torch_compat.versions import saved_tensor_hooks as saved_tensor_hooks
from inplace_magic.torch_compat.versions import set_version as set_version

C: Any = torch._C
Key: Any = C.DispatchKey
ORDINARY = (torch.Tensor, torch.nn.Parameter)
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
RAW_APPLY: Any = vars(C._FunctionBase)["apply"]

REQUIRED = (
    "_C.DisableTorchFunction",
    "_C.TensorBase",
    "_C._ForceDispatchKeyGuard",
    "_C._RestorePythonTLSSnapshot",
    "_C._SetExcludeDispatchKeyGuard",
    "_C._autograd._get_sequence_nr",
    "_C._autograd._unsafe_set_version_counter",
    "_C._get_dispatch_stack_at",
    "_C._pop_torch_dispatch_stack",
    "autograd._engine_run_backward",
    "autograd.function._SingleLevelFunction",
    "utils.checkpoint._CheckpointFrame",
)


class UnsupportedTorchError(RuntimeError):
    """The installed PyTorch lacks something that tracing needs."""


def require_support(*, light: bool = False) -> None:
    if light and not READS_SLOTS:
        raise UnsupportedTorchError(
            f"the light check needs torch 2.11 or later, and this is {torch.__version__}. "
            "The full check works with it."
        )
    for path in REQUIRED:
        try:
            operator.attrgetter(path)(torch)
        except AttributeError:
            raise UnsupportedTorchError(
                f"inplace_magic cannot trace with torch {torch.__version__}: torch.{path} is "
                "missing. It is tested with torch 2.6, 2.11, 2.13 and 2.16."
            ) from None


def key_set(*keys: Any) -> Any:
    return functools.reduce(operator.or_, map(C.DispatchKeySet, keys))


def _keys_of_this_thread() -> tuple[Any, Any]:
    return C._dispatch_tls_local_include_set(), C._dispatch_tls_local_exclude_set()


# A new thread shows PyTorch's defaults. What it excludes is the autocast of every kind of device.
with ThreadPoolExecutor(1) as _new_thread:
    _USUAL_KEYS, _AUTOCAST_KEYS = _new_thread.submit(_keys_of_this_thread).result()
_HIDDEN_KEYS = _AUTOCAST_KEYS | key_set(
    Key.Python, Key.PythonTLSSnapshot, Key.AutogradFunctionality, Key.AutogradOther
)


# Under this guard our own operations reach no mode, transform, autocast or graph.
plain_dispatch = functools.partial(C._ForceDispatchKeyGuard, _USUAL_KEYS, _HIDDEN_KEYS)
_STORAGE = C.TensorBase.untyped_storage
_SET_DATA = C.TensorBase.data.__set__


def autograd_dispatch() -> Any:
    """Return a guard that sets the dispatcher as user code meets it, even inside a handler."""
    return C._ForceDispatchKeyGuard(_USUAL_KEYS, _AUTOCAST_KEYS)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide our own operations from `__torch_function__`, the dispatcher's keys and `jit.trace`."""
    with C.DisableTorchFunction(), plain_dispatch():
        tracing = C._get_tracing_state()  # under which even a tensor's shape is made of tensors
        if tracing is None:
            yield
            return
        try:
            C._set_tracing_state(None)
            yield
        finally:
            C._set_tracing_state(tracing)


def set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    _SET_DATA(tensor, value)


def version_of(tensor: torch.Tensor) -> int:
    """Return the version, or -1 for an inference tensor, which has no counter."""
    return -1 if tensor.is_inference() else tensor._version


def storage_of(tensor: torch.Tensor) -> Any:
    """Return the storage, or None for a sparse or other tensor that has no plain one."""
    try:
        return _STORAGE(tensor)
    except (RuntimeError, NotImplementedError):
        return None


def storage_address(tensor: torch.Tensor) -> int | None:
    """Identify an ordinary tensor's storage without making an object for it, which is slow."""
    is_dense = type(tensor) in ORDINARY and tensor.layout is torch.strided
    return C._storage_address(tensor) if is_dense else None


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the dense tensor with a sparse one's values and version, or any other unchanged."""
    if tensor.layout not in _SPARSE or type(tensor) not in ORDINARY:
        return tensor
    with plain_dispatch():
        return tensor._values() if tensor.is_sparse else tensor.values()


def has_other_holders(tensor: torch.Tensor) -> bool:
    """Tell whether any tensor but this one and its base lies in its storage."""
    own = 2 if tensor._base is None else 3  # one is the Python object of the storage
    storage = storage_of(tensor)
    return bool(C._storage_Use_Count(storage._cdata) > own)


def is_inside_autocast() -> bool:
    """Tell whether an `autocast` block is open. `is_autocast_enabled` fails to in a handler."""
    C.autocast_increment_nesting()
    return bool(C.autocast_decrement_nesting())


def is_foreign(storage: Any) -> bool:
    """Tell whether someone else owns the memory, or shares it: NumPy, a file, another process."""
    return storage is not None and not storage.resizable()


def message_of(error: BaseException | None) -> str:
    """Return the text of a RuntimeError. Autograd's errors differ in nothing else."""
    return str(error) if isinstance(error, RuntimeError) else ""


def is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether the values lie in the tensor's own storage, at its strides."""
    keys = C._dispatch_keys(tensor)
    return bool(
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and not keys.has(Key.Python)
    )


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def grad_fn_of(tensor: torch.Tensor) -> Any:
    """Return `grad_fn` without harming a view. It raises for a view that is out of date.

    Reading it rebuilds the history of a view whose base was written, which may replay the view.
    With autograd off, as it is in a handler and in our own code, that would cut the view from its
    graph for good.
    """
    if tensor._base is None:
        return tensor.grad_fn
    with autograd_dispatch():
        return tensor.grad_fn


def is_out_of_date(view: torch.Tensor) -> bool:
    """Tell whether PyTorch refuses to rebuild a view's history."""
    try:
        grad_fn_of(view)
    except RuntimeError:
        return True
    return False


def is_leaf(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is a leaf. Unlike `Tensor.is_leaf`, this never raises for a view.

    A view is a leaf only if it was marked after it was made, as in `x.view(-1).requires_grad_()`.
    """
    base = tensor._base
    if base is None:
        return tensor.is_leaf
    return not (base.requires_grad or is_out_of_date(tensor)) and grad_fn_of(tensor) is None


def is_computed(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is a result in a graph or a view of one, and no leaf or constant."""
    base = base_of(tensor)
    return base.requires_grad and not base.is_leaf


def has_history(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and (tensor._base is not None or not tensor.is_leaf)


def leaf_behind(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the leaf that requires grad which `tensor` is, or is a view of."""
    return next((t for t in (base_of(tensor), tensor) if t.requires_grad and is_leaf(t)), None)


@functools.cache  # the answer must not come from our own wrapper
def function_entry() -> tuple[type, int]:
    """Return the class whose `apply` runs custom Functions, and the number of frames above it.

    Until torch 2.13 a Python `Function.apply` calls its base class, so wrapping the base also
    catches an `f = Fn.apply` from before the check. Later there is only the C function.
    """
    module = torch.autograd.function
    is_direct = vars(module.Function)["apply"] is RAW_APPLY
    return (module.Function, 0) if is_direct else (module._SingleLevelFunction, 1)


def file_writers() -> list[tuple[type, str]]:
    """Return the methods that open a file in C++, for `torch.save` and its like."""
    methods = {"PyTorchFileWriter": "__init__", "ScriptModule": "save", "ScriptFunction": "save"}
    found = [(getattr(C, kind), name) for kind, name in methods.items() if hasattr(C, kind)]
    return [*found, (C._autograd._ProfilerResult, "save")]


def next_node_number() -> int:
    """Return the number that the next graph node will get. Each thread counts for itself."""
    number: int = C._autograd._get_sequence_nr()
    return number


def top_mode() -> Any:
    depth = C._len_torch_dispatch_stack()
    return C._get_dispatch_stack_at(depth - 1) if depth else None


def has_mode(mode: object) -> bool:
    modes = map(C._get_dispatch_stack_at, range(C._len_torch_dispatch_stack()))
    return id(mode) in map(id, modes)


def push_mode(mode: object) -> None:
    C._push_on_torch_dispatch_stack(mode)


def remove_mode(mode: object) -> bool:
    """Take `mode` off this thread's stack, leaving any that the user entered after it."""
    if not has_mode(mode):
        return False
    above = []
    while (top := C._pop_torch_dispatch_stack(None)) is not mode:
        above.append(top)
    for other in reversed(above):
        push_mode(other)
    return True
