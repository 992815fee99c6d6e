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

from inplace_magic.source.live_objects import is_a
from inplace_magic.source.variables import MISSING
from inplace_magic.torch_compat import holders, tensor_state
from inplace_magic.verify.undo.reach import is_sequence_iterator

MAX_BUFFER_BYTES = 1 << 27
_IS_HEAP_TYPE = 1 << 9
_PANDAS_FIELDS = ("blocks", "axes", "_blknos", "_blklocs", "values", "_mgr_locs")


@dataclass(frozen=True)
class Accessor:
    """An accessor reads, compares and writes back one sort of state, such as a list's members."""

    read: Callable[[Any], Any]
    # This is None if a change can only be noticed. Writers that are generators take turns.
    write: Callable[[Any, Any], object] | None
    is_same: Callable[[Any, Any], bool] = operator.eq
    holds: Callable[[Any, Any], bool] | None = None  # if that is cheaper than reading


class Record:
    """A record holds one piece of an object's state, as it was before the run.

    `variable` is the user's variable that leads to the object, and names it in messages.
    """

    __slots__ = ("accessor", "before", "subject", "variable")

    def __init__(self, variable: str, subject: Any, accessor: Accessor) -> None:
        self.variable = variable
        self.subject = subject
        self.accessor = accessor
        self.before = accessor.read(subject)

    @property
    def kind(self) -> Accessor:
        return self.accessor

    def holds(self, state: Any) -> bool:
        """Tell whether the object is in this state now."""
        accessor = self.accessor
        try:
            if accessor.holds:
                return accessor.holds(self.subject, state)
            return accessor.is_same(accessor.read(self.subject), state)
        except Exception:  # it could be read before
            return False


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _read_table(table: Any) -> list[Any]:
    """Return the table's keys in order, and then its values."""
    if is_a(table, OrderedDict):  # which keeps an order apart from that of the plain table
        keys = list(OrderedDict.__iter__(table))
        return keys + [dict.__getitem__(table, key) for key in keys]
    return [*dict.keys(table), *dict.values(table)]


def _write_table(table: Any, state: list[Any]) -> None:
    cls: Any = OrderedDict if is_a(table, OrderedDict) else dict
    dropped, half = _read_table(table), len(state) // 2
    cls.clear(table)
    for key, value in zip(state[:half], state[half:], strict=True):
        cls.__setitem__(table, key, value)
    del dropped  # only now, so that no finalizer meets a half-filled table


def _sequence(cls: Any) -> Accessor:
    def write(sequence: Any, members: list[Any]) -> None:
        cls.clear(sequence)
        (cls.update if cls is set else cls.extend)(sequence, members)

    def read(sequence: Any) -> list[Any]:
        members = list(cls.__iter__(sequence))
        return sorted(members, key=id) if cls is set else members

    return Accessor(read, write, _are_identical)


def _fields(descriptors: list[Any]) -> Accessor:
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

    return Accessor(
        lambda owner: [field(each, owner) for each in descriptors], write, _are_identical
    )


def _descriptors(cls: type) -> list[Any]:
    """Return the descriptors of an instance's `__dict__`, and of what it holds outside that."""
    if cls is types.CellType:
        return [vars(cls)["cell_contents"]]
    if cls is types.FunctionType:
        return [vars(cls)[name] for name in ("__defaults__", "__kwdefaults__")]
    found = [vars(object)["__class__"]] if cls.__flags__ & _IS_HEAP_TYPE else []
    fields = ["__dict__"]
    if cls.__module__.startswith("pandas.core.internals"):
        fields += _PANDAS_FIELDS
    for base in cls.__mro__:
        found += _own_descriptors(base, fields)
    return found


def _own_descriptors(cls: type, fields: list[str]) -> Iterator[Any]:
    for name, member in vars(cls).items():
        is_in_slots = is_a(member, types.MemberDescriptorType) and "__slots__" in vars(cls)
        is_field = is_a(member, types.GetSetDescriptorType) and name in fields
        if is_in_slots or is_field:
            yield member


def variables(select: Callable[[Any], dict[str, Any]], put: Any, remove: Any) -> Accessor:
    """Return an accessor that puts back the names that `select` picks of a namespace or class."""

    def write(owner: Any, state: dict[str, Any]) -> None:
        now = select(owner)
        for name in now.keys() - state.keys():
            remove(owner, name)
        for name, value in state.items():
            if now.get(name, MISSING) is not value:
                put(owner, name, value)

    def is_same(first: dict[str, Any], second: dict[str, Any]) -> bool:
        return first.keys() == second.keys() and all(first[k] is second[k] for k in first)

    return Accessor(select, write, is_same)


def _class_variables(cls: type) -> dict[str, Any]:
    caches = ("__slotnames__", "__annotations__", "__dict__", "__weakref__")
    return {name: value for name, value in vars(cls).items() if name not in caches}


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


def _native(cls: type) -> list[Accessor]:
    """Return accessors for a class that hands out its state, as a tokenizer or simulator does."""
    read, write = (getattr(cls, name, None) for name in ("__getstate__", "__setstate__"))
    if not write or read is object.__getstate__ or is_a(read, types.FunctionType):
        return []
    if type(cls).__name__ != "pybind11_type":
        return [Accessor(_pickled, lambda owner, state: owner.__setstate__(pickle.loads(state)))]
    # Such an object takes a state only once. PyTorch's own hold weights, or nothing that changes.
    is_torchs = cls.__module__.partition(".")[0] == "torch"
    return [] if is_torchs else [Accessor(lambda owner: zlib.crc32(_pickled(owner)), None)]


def _pickled(owner: Any) -> bytes:
    return pickle.dumps(owner.__getstate__())


TENSOR = Accessor(tensor_state.read, tensor_state.write, holds=tensor_state.holds)
_TABLE = Accessor(_read_table, _write_table, _are_identical)
_CLASS = variables(_class_variables, type.__setattr__, type.__delattr__)
_BUFFER = Accessor(_read_buffer, _write_buffer)
_POSITION = Accessor(lambda file: file.tell(), lambda file, position: file.seek(position))
_IS_CLOSED = Accessor(lambda file: file.closed, None)
_ITERATOR = Accessor(
    lambda iterator: (iterator.__length_hint__(), iterator.__reduce__()),
    _rewind,
    lambda first, second: first[0] == second[0],
)
_BY_CLASS: dict[type, Accessor] = {
    Tensor: TENSOR,
    dict: _TABLE,
    **{cls: _sequence(cls) for cls in (list, deque, set)},
    torch.Generator: Accessor(torch.Generator.get_state, torch.Generator.set_state, torch.equal),
    random.Random: Accessor(random.Random.getstate, random.Random.setstate),
    torch.jit.ScriptModule: Accessor(holders.scripted_settings, holders.set_scripted_settings),
    threading.Event: Accessor(threading.Event.is_set, None),
    ContextVar: Accessor(lambda variable: variable.get(MISSING), None, operator.is_),
    # Another process may write to it too.
    SynchronizedBase: Accessor(lambda shared: bytes(shared.get_obj()), None),
}


class Accessors:
    """Finds the accessors that cover an object's state, and remembers them by its class."""

    def __init__(self) -> None:
        self._known: dict[type, list[Accessor]] = {}

    def of(self, value: Any) -> Iterable[Accessor]:
        cls = type(value)
        if cls not in self._known:
            if (special := _for_special_object(value)) is not None:
                return special
            self._known[cls] = _for_instances(cls)
        return self._known[cls]


def _for_special_object(value: Any) -> list[Accessor] | None:
    """Return None if the class of `value` is all that decides how it is put back."""
    if is_a(value, type):
        return [_CLASS]
    if is_a(value, types.ModuleType):
        return []
    if is_a(value, io.IOBase):
        return _for_stream(value)
    if _is_writable_buffer(value):
        return [_BUFFER, _POSITION] if is_a(value, mmap.mmap) else [_BUFFER]
    if is_sequence_iterator(value):
        return [_ITERATOR]
    return None


def _for_stream(stream: Any) -> list[Accessor] | None:
    if is_a(stream, (io.BytesIO, io.StringIO)):  # while it is open, it hands out its state
        return [] if stream.closed else None
    is_only_read = not stream.closed and stream.seekable() and not stream.writable()
    return [_IS_CLOSED, _POSITION] if is_only_read else [_IS_CLOSED]


def _for_instances(cls: type) -> list[Accessor]:
    found = [accessor for base, accessor in _BY_CLASS.items() if issubclass(cls, base)]
    found = found or _native(cls)
    if descriptors := _descriptors(cls):
        found.append(_fields(descriptors))
    return found


def _devices_in_use() -> Iterator[tuple[Any, int]]:
    """Yield each device with a generator of its own, and its backend, such as `torch.mps`."""
    for backend in list(vars(torch).values()):
        offered = vars(backend).keys() if is_a(backend, types.ModuleType) else set()
        if {"get_rng_state", "set_rng_state", "device_count"} <= offered:
            # Asking for the state would start a backend, which CUDA cannot do again after a fork.
            is_started = backend.is_initialized() if "is_initialized" in offered else True
            count = backend.device_count() if is_started else 0
            yield from ((backend, device) for device in range(count))


def of_the_process() -> Iterator[Record]:
    """Yield records of the state that no variable leads to."""

    def setting(name: str, read: Any, write: Any, is_same: Any = operator.eq) -> Record:
        return Record(
            name, None, Accessor(lambda _: read(), lambda _, state: write(state), is_same)
        )

    def set_environment(wanted: dict[str, str]) -> None:
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted)

    yield setting("random", random.getstate, random.setstate)
    yield setting("torch.random", torch.get_rng_state, torch.set_rng_state, torch.equal)
    for backend, device in _devices_in_use():
        read, write = partial(backend.get_rng_state, device), backend.set_rng_state
        yield setting(
            f"{backend.__name__}.random", read, partial(write, device=device), torch.equal
        )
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


Kind, Kinds = Accessor, Accessors
