"""One piece of state that a run may change, and how each sort of Python object is put back.

Containers are read and written through their built-in class, since a subclass may refuse changes
or count them. What they hold is not copied: each member has a record of its own.
"""

from __future__ import annotations

import array
import io
import mmap
import operator
import os
import pickle
import random
import sys
import threading
import types
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

import torch
from torch import Tensor

from inplace_magic.source.variables import MISSING, is_a
from inplace_magic.torch_compat import holders, tensor_state
from inplace_magic.verify.undo.reach import is_sequence_iterator

MAX_BUFFER_BYTES = 1 << 27
_PANDAS_FIELDS = ("blocks", "axes", "_blknos", "_blklocs", "values", "_mgr_locs")


@dataclass(frozen=True)
class Kind:
    read: Callable[[Any], Any]
    # None if a change can only be noticed. A generator is run in step with all the others.
    write: Callable[[Any, Any], object] | None
    is_same: Callable[[Any, Any], bool] = operator.eq
    holds: Callable[[Any, Any], bool] | None = None  # if that is cheaper than reading


class Record:
    __slots__ = ("before", "kind", "subject", "variable")

    def __init__(self, variable: str, subject: Any, kind: Kind) -> None:
        self.variable = variable
        self.subject = subject
        self.kind = kind
        self.before = kind.read(subject)

    def holds(self, state: Any) -> bool:
        kind = self.kind
        try:
            if kind.holds:
                return kind.holds(self.subject, state)
            return kind.is_same(kind.read(self.subject), state)
        except Exception:  # it could be read before
            return False


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _read_table(table: Any) -> list[Any]:
    """Its keys in order, and then its values."""
    if is_a(table, OrderedDict):  # which keeps an order apart from that of the plain table
        keys = list(OrderedDict.__iter__(table))
        return keys + [dict.__getitem__(table, key) for key in keys]
    return [*dict.keys(table), *dict.values(table)]


def _write_table(table: Any, state: list[Any]) -> None:
    kind: Any = OrderedDict if is_a(table, OrderedDict) else dict
    dropped, half = _read_table(table), len(state) // 2
    kind.clear(table)
    for key, value in zip(state[:half], state[half:], strict=True):
        kind.__setitem__(table, key, value)
    del dropped  # only now, so that no finalizer meets a half-filled table


def _sequence(kind: Any) -> Kind:
    def write(sequence: Any, members: list[Any]) -> None:
        kind.clear(sequence)
        (kind.update if kind is set else kind.extend)(sequence, members)

    def read(sequence: Any) -> list[Any]:
        members = list(kind.__iter__(sequence))
        return sorted(members, key=id) if kind is set else members

    return Kind(read, write, _are_identical)


def _fields(descriptors: list[Any]) -> Kind:
    def field(descriptor: Any, owner: Any) -> Any:
        try:
            return descriptor.__get__(owner)
        except (AttributeError, TypeError, ValueError):  # it is empty, or of an earlier class
            return MISSING

    def write(owner: Any, values: list[Any]) -> None:
        for descriptor, value in zip(descriptors, values, strict=True):
            if field(descriptor, owner) is value:
                continue
            if value is MISSING:
                descriptor.__delete__(owner)
            else:
                descriptor.__set__(owner, value)

    return Kind(lambda owner: [field(each, owner) for each in descriptors], write, _are_identical)


def _descriptors(kind: type) -> list[Any]:
    """For what an instance holds outside its `__dict__`, and for that table itself."""
    if kind is types.CellType:
        return [vars(kind)["cell_contents"]]
    if kind is types.FunctionType:
        return [vars(kind)[name] for name in ("__defaults__", "__kwdefaults__")]
    names = _PANDAS_FIELDS if kind.__module__.startswith("pandas.core.internals") else ()
    found = [vars(object)["__class__"]] if kind.__flags__ & _IS_HEAP_TYPE else []
    for base in kind.__mro__:
        for name, member in vars(base).items():
            is_slot = is_a(member, types.MemberDescriptorType) and "__slots__" in vars(base)
            is_field = is_a(member, types.GetSetDescriptorType) and name in (*names, "__dict__")
            if is_slot or is_field:
                found.append(member)
    return found


_IS_HEAP_TYPE = 1 << 9


def variables(select: Callable[[Any], dict[str, Any]], put: Any, remove: Any) -> Kind:
    """For a namespace or a class, of which only what `select` gives is put back."""

    def write(owner: Any, state: dict[str, Any]) -> None:
        now = select(owner)
        for name in now.keys() - state.keys():
            remove(owner, name)
        for name, value in state.items():
            if now.get(name, MISSING) is not value:
                put(owner, name, value)

    def is_same(first: dict[str, Any], second: dict[str, Any]) -> bool:
        return first.keys() == second.keys() and all(first[k] is second[k] for k in first)

    return Kind(select, write, is_same)


def _class_variables(kind: type) -> dict[str, Any]:
    caches = ("__slotnames__", "__annotations__", "__dict__", "__weakref__")
    return {name: value for name, value in vars(kind).items() if name not in caches}


def _read_buffer(owner: Any) -> bytes:
    with memoryview(owner) as view:
        if view.nbytes > MAX_BUFFER_BYTES:
            raise MemoryError("it is too large to copy")
        return view.tobytes()


def _write_buffer(owner: Any, content: bytes) -> None:
    if is_a(owner, array.array):
        owner[:] = array.array(owner.typecode, content)
    elif is_a(owner, bytearray):
        owner[:] = content
    else:
        with memoryview(owner) as view:
            view.cast("B")[:] = content


def _is_writable_buffer(value: Any) -> bool:
    if is_a(value, mmap.mmap) or type(type(value)).__module__ == "_ctypes":
        with suppress(TypeError, ValueError), memoryview(value) as view:
            return not view.readonly
    return is_a(value, (bytearray, array.array))


def _rewind(iterator: Any, state: tuple[int, tuple[Any, ...]]) -> None:
    remaining, (_, _, position) = state
    iterator.__setstate__(position)
    if iterator.__length_hint__() != remaining:
        raise ValueError("it cannot be rewound")


def _native(kind: type) -> list[Kind]:
    """For a class that hands out its state, as generators, tokenizers and simulators do."""
    read, write = (getattr(kind, name, None) for name in ("__getstate__", "__setstate__"))
    if not write or read is object.__getstate__ or is_a(read, types.FunctionType):
        return []
    if type(kind).__name__ != "pybind11_type":
        return [Kind(_pickled, lambda owner, state: owner.__setstate__(pickle.loads(state)))]
    # Such an object takes a state only once. PyTorch's own hold weights, or nothing that changes.
    is_torchs = kind.__module__.partition(".")[0] == "torch"
    return [] if is_torchs else [Kind(lambda owner: zlib.crc32(_pickled(owner)), None)]


def _pickled(owner: Any) -> bytes:
    return pickle.dumps(owner.__getstate__())


TENSOR = Kind(tensor_state.read, tensor_state.write, holds=tensor_state.holds)
_TABLE = Kind(_read_table, _write_table, _are_identical)
_CLASS = variables(_class_variables, type.__setattr__, type.__delattr__)
_BUFFER = Kind(_read_buffer, _write_buffer)
_POSITION = Kind(lambda file: file.tell(), lambda file, position: file.seek(position))
_IS_CLOSED = Kind(lambda file: file.closed, None)
_ITERATOR = Kind(
    lambda iterator: (iterator.__length_hint__(), iterator.__reduce__()),
    _rewind,
    lambda first, second: first[0] == second[0],
)
_BY_CLASS: dict[type, Kind] = {
    Tensor: TENSOR,
    dict: _TABLE,
    **{kind: _sequence(kind) for kind in (list, deque, set)},
    torch.Generator: Kind(torch.Generator.get_state, torch.Generator.set_state, torch.equal),
    random.Random: Kind(random.Random.getstate, random.Random.setstate),
    torch.jit.ScriptModule: Kind(holders.scripted_settings, holders.set_scripted_settings),
    threading.Event: Kind(threading.Event.is_set, None),
    ContextVar: Kind(lambda variable: variable.get(MISSING), None, operator.is_),
    # Another process may write to it too.
    SynchronizedBase: Kind(lambda shared: bytes(shared.get_obj()), None),
}


class Kinds:
    """Says which records an object needs."""

    def __init__(self) -> None:
        self._known: dict[type, list[Kind]] = {}

    def of(self, value: Any) -> Iterable[Kind]:
        kind = type(value)
        if kind in self._known:
            return self._known[kind]
        if is_a(value, type):
            return [_CLASS]
        if is_a(value, types.ModuleType):
            return []
        if is_a(value, io.IOBase) and not is_a(value, (io.BytesIO, io.StringIO)):
            is_read = not value.closed and value.seekable() and not value.writable()
            return [_IS_CLOSED, *[_POSITION] * is_read]
        if is_a(value, io.IOBase) and value.closed:
            return []
        if _is_writable_buffer(value):
            return [_BUFFER, *[_POSITION] * is_a(value, mmap.mmap)]
        if is_sequence_iterator(value):
            return [_ITERATOR]
        found = [known for base, known in _BY_CLASS.items() if issubclass(kind, base)]
        descriptors = _descriptors(kind)
        self._known[kind] = (found or _native(kind)) + [_fields(descriptors)] * bool(descriptors)
        return self._known[kind]


def of_the_process() -> Iterator[Record]:
    """State that no variable leads to."""

    def setting(name: str, read: Any, write: Any, is_same: Any = operator.eq) -> Record:
        return Record(name, None, Kind(lambda _: read(), lambda _, state: write(state), is_same))

    def set_environment(wanted: dict[str, str]) -> None:
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted)

    def set_devices(states: list[Tensor]) -> None:
        torch.cuda.set_rng_state_all(states)

    def device_states() -> list[Tensor]:
        return torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    yield setting("random", random.getstate, random.setstate)
    yield setting("torch.random", torch.get_rng_state, torch.set_rng_state, torch.equal)
    yield setting("torch.cuda.random", device_states, set_devices, lambda *_: False)
    yield setting("grad mode", torch.is_grad_enabled, torch.set_grad_enabled)
    yield setting("anomaly mode", torch.is_anomaly_enabled, torch.set_anomaly_enabled)
    yield setting("default dtype", torch.get_default_dtype, torch.set_default_dtype)
    yield setting("default device", holders.default_device, holders.set_default_device)
    yield setting("threads", torch.get_num_threads, torch.set_num_threads)
    yield setting(
        "determinism", torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    )
    for flag in ("benchmark", "deterministic", "enabled"):
        cudnn = (torch.backends.cudnn, flag)
        yield setting("cudnn", partial(getattr, *cudnn), partial(setattr, *cudnn))
    with suppress(RuntimeError):  # it cannot be read once it has been set backend by backend
        yield setting(
            "matmul precision",
            torch.get_float32_matmul_precision,
            torch.set_float32_matmul_precision,
        )
    yield setting("os.getcwd()", os.getcwd, os.chdir)
    yield setting("os.environ", os.environ.copy, set_environment)
    if numpy := sys.modules.get("numpy"):
        yield setting(
            "numpy.random", numpy.random.get_state, numpy.random.set_state, lambda *_: False
        )
