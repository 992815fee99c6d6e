"""Finds the objects that some code can lead to. It runs none of their own code."""

from __future__ import annotations

import functools
import gc
import io
import queue
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from contextvars import ContextVar
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

import torch
from torch import Tensor, nn

from inplace_magic.source.live_objects import is_a, is_user_class, own_attributes
from inplace_magic.source.registry import is_installed
from inplace_magic.source.variables import local_variables, user_variables
from inplace_magic.torch_compat import tensor_state
from inplace_magic.torch_compat.holders import LOADER_ITERATOR
from inplace_magic.torch_compat.torch_api import base_of
from inplace_magic.verify.undo import mentions
from inplace_magic.verify.undo.mentions import Mentions

MAX_OBJECTS = 1_000_000
_ATOMS = frozenset(
    {int, float, complex, str, bytes, bool, type(None), range, torch.dtype, torch.Size}
)
_INERT = (types.CodeType, types.FrameType, types.TracebackType, torch.autograd.graph.Node)
_WATCHED = (io.IOBase, threading.Event, ContextVar, SynchronizedBase)
_WEAK_CONTAINERS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_NOT_ITERATORS = (io.IOBase, weakref.ProxyType, weakref.CallableProxyType)
_OPEN = (
    *(dict, list, tuple, set, frozenset, deque, functools.partial),
    *(types.CellType, types.MethodType, types.BuiltinMethodType, types.MethodWrapperType),
)
# These are the live machinery of the process and ways out of it, and not the user's state.
_MACHINERY = (
    *("IPython.", "ipykernel.", "ipywidgets.", "comm.", "traitlets.", "tornado.", "zmq."),
    *("asyncio.", "concurrent.", "multiprocessing.", "threading.", "socket.", "logging."),
    *("weakref.", "_weakrefset.", "typing.", "matplotlib.", "rich.", "wandb.", "pandas._libs."),
    *("torch._dynamo.", "torch._inductor.", "torch._ops.", "_pytest.", "inplace_magic."),
)


class Reach:
    """A reach is the set of objects that some code can lead to.

    It starts from the names that the code reads, and follows every reference from there. A function
    of the user's adds the names that it reads in turn. A variable of a user's module, or an
    iterator in a user's object, is followed only once some code mentions its name.
    """

    def __init__(self) -> None:
        self.found: dict[int, tuple[str, Any]] = {}  # each with the variable that leads to it
        self.namespaces: dict[int, tuple[dict[str, Any], set[str]]] = {}  # and the names mentioned
        self.assigned: set[tuple[int, str]] = set()  # a namespace's id and a name
        self.unexplored: set[str] = set()  # variables
        self._waiting: deque[tuple[str, Any]] = deque()
        self._words: set[str] = set()
        self._on_mention: defaultdict[str, list[tuple[str, Any]]] = defaultdict(list)
        self._modules: list[dict[str, Any]] = []
        self._rebound: tuple[int, Set[str]] = (0, frozenset())

    def add_code(
        self, code: Mentions, namespace: dict[str, Any], rebound: Set[str] = frozenset()
    ) -> None:
        """Follow what `code` reads, except the names in `rebound`, whose values will be gone."""
        self._rebound = (id(namespace), rebound)
        self._follow(code, namespace)
        self._explore()

    def add_objects(self, objects: Iterable[tuple[str, Any]]) -> None:
        self._waiting += objects
        self._explore()

    def _follow(self, code: Mentions, namespace: dict[str, Any]) -> None:
        reads = code.reads
        if code.reads_any:
            reads = reads | user_variables(namespace).keys()
        self._mention(namespace, reads | code.writes)
        self.assigned.update((id(namespace), name) for name in code.writes)
        gone = self._rebound[1] if self._rebound[0] == id(namespace) else ()
        self._waiting += ((name, namespace.get(name)) for name in sorted(reads) if name not in gone)
        self._waiting += ((name, sys.modules.get(name)) for name in code.imports)
        new = code.words - self._words
        self._words |= new
        for word in new & self._on_mention.keys():
            self._waiting += self._on_mention.pop(word)
        for variables in self._modules:
            self._mention(variables, new)

    def _mention(self, namespace: dict[str, Any], names: Set[str]) -> None:
        self.namespaces.setdefault(id(namespace), (namespace, set()))[1].update(names)

    def _explore(self) -> None:
        while self._waiting:
            variable, value = self._waiting.popleft()
            if type(value) in _ATOMS or id(value) in self.found:
                continue
            if len(self.found) >= MAX_OBJECTS:
                self.unexplored.add(variable)
                continue
            try:
                members = self._enter(variable, value)
                self._waiting += [(variable, each) for each in members if type(each) not in _ATOMS]
            except Exception:
                self.unexplored.add(variable)

    def _enter(self, variable: str, value: Any) -> Iterable[Any]:
        """Note `value` if it is part of the user's state, and return what it leads to."""
        if type(value) in (list, tuple, Tensor, nn.Parameter):  # a data set has a great many
            self.found[id(value)] = (variable, value)
            return [*_held_by_tensor(value), vars(value)] if is_a(value, Tensor) else list(value)
        if _leads_nowhere(value):
            return ()
        if is_a(value, weakref.ProxyTypes):
            return _behind_proxy(value)
        is_watched = is_a(value, _WATCHED) or is_used_up_by_reading(value)
        if not is_watched and _is_machinery(value):
            return ()
        self.found[id(value)] = (variable, value)
        return self._members(variable, value, is_watched)

    def _members(self, variable: str, value: Any, is_watched: bool) -> Iterable[Any]:
        if is_a(value, types.ModuleType):
            return self._enter_module(variable, value)
        if is_a(value, types.FunctionType):
            return self._enter_function(value)
        if is_a(value, type):
            return [*vars(value).values(), *value.__bases__]
        if is_watched:
            return gc.get_referents(value) if is_sequence_iterator(value) else ()
        attributes = own_attributes(value)
        members = [type(value), *self._enter_attributes(variable, value, attributes)]
        skipped = {id(attributes), *map(id, attributes.values())}
        return [*members, *(held for held in _held_by(value) if id(held) not in skipped)]

    def _enter_module(self, variable: str, module: types.ModuleType) -> Iterable[Any]:
        variables = vars(module)
        filename = variables.get("__file__")
        if isinstance(filename, str) and not is_installed(filename):
            self._modules.append(variables)
            self._mention(variables, self._words)
            for name, value in user_variables(variables).items():
                self._when_mentioned(name, f"{variable}.{name}", value)
        return ()

    def _enter_function(self, function: types.FunctionType) -> Iterable[Any]:
        code, home = function.__code__, function.__globals__
        if id(home) in self.namespaces or not is_installed(code.co_filename):
            self._follow(mentions.in_function(code), home)
        elif not function.__closure__ or f"{home.get('__name__')}.".startswith(_MACHINERY):
            return [vars(function).get("__wrapped__")]
        defaults = [function.__defaults__, function.__kwdefaults__]
        return [*(function.__closure__ or ()), *defaults, vars(function)]

    def _enter_attributes(self, variable: str, owner: Any, attributes: Any) -> Iterable[Any]:
        if type(attributes) is not dict or not type(owner).__dictoffset__:
            return [attributes] if attributes else []
        self.found.setdefault(id(attributes), (variable, attributes))
        is_users = _has_only_users_code(type(owner))
        members = []
        for name, value in list(attributes.items()):
            if is_users and is_used_up_by_reading(value):  # no other code knows of it
                self._when_mentioned(name, f"{variable}.{name}", value)
            elif is_users or not _is_queue(value):
                members.append(value)
        return members

    def _when_mentioned(self, word: str, variable: str, value: Any) -> None:
        (self._waiting if word in self._words else self._on_mention[word]).append((variable, value))


def of_other_threads() -> Reach:
    """Return what the user's code can get at on the other threads that are running now."""
    reach, own = Reach(), threading.get_ident()
    for ident, innermost in sys._current_frames().items():
        if ident != own:
            _add_stack(reach, innermost)
    for thread in threading.enumerate():
        if thread.ident != own:
            _add_task(reach, thread)
    return reach


def _add_stack(reach: Reach, frame: types.FrameType | None) -> None:
    while frame is not None:
        if not is_installed(frame.f_code.co_filename) and frame.f_code.co_name[0] != "<":
            reach.add_code(mentions.in_function(frame.f_code), frame.f_globals)
            reach.add_objects(local_variables(frame).items())
        frame = frame.f_back


def _add_task(reach: Reach, thread: threading.Thread) -> None:
    given = own_attributes(thread)
    task = given.get("_target") or given.get("function")  # a Timer has yet to call it
    is_users = type(task) is types.FunctionType and not is_installed(task.__code__.co_filename)
    if is_users or is_a(task, types.BuiltinMethodType):
        reach.add_objects([("", (task, given.get("_args"), given.get("args")))])


def is_used_up_by_reading(value: Any) -> bool:
    """Tell whether this is a queue, or an iterator whose position is not in plain attributes."""
    if is_a(value, types.GeneratorType):
        return value.gi_frame is not None
    step = getattr(type(value), "__next__", None)
    is_native = is_a(step, types.WrapperDescriptorType) and not is_a(value, _NOT_ITERATORS)
    return is_native or is_a(value, LOADER_ITERATOR) or _is_queue(value)


def is_sequence_iterator(value: Any) -> bool:
    cls = type(value)
    is_built_in = cls.__module__ == "builtins"
    return is_built_in and {"__setstate__", "__length_hint__"} <= vars(cls).keys()


def _is_queue(value: Any) -> bool:
    is_between_processes = type(value).__module__ == "multiprocessing.queues"
    return is_between_processes or is_a(value, (queue.Queue, queue.SimpleQueue))


def _leads_nowhere(value: Any) -> bool:
    if is_a(value, type):
        return not _is_changeable_class(value)
    # Only a namespace's own code leads into it, name by name.
    is_namespace = is_a(value, dict) and dict.__contains__(value, "__builtins__")
    return is_namespace or is_a(value, _INERT)


def _behind_proxy(proxy: Any) -> list[Any]:
    with suppress(ReferenceError):
        return [proxy.__reduce_ex__.__self__]
    return []


def _has_only_users_code(cls: type) -> bool:
    plain = (nn.Module, types.SimpleNamespace)
    return all(base in plain or is_user_class(base) for base in cls.__mro__[:-1])


def _is_changeable_class(cls: type) -> bool:
    """Tell whether a run may change the class, as a parametrization does to a module's own."""
    return is_user_class(cls) or cls.__module__ == "torch.nn.utils.parametrize"


def _is_machinery(value: Any) -> bool:
    cls = type(value)
    if is_a(value, (nn.Module, type, *_WEAK_CONTAINERS)) or is_user_class(cls):
        return False
    return f"{cls.__module__}.".startswith(_MACHINERY) or any(
        is_a(member, threading.Thread) for member in list(own_attributes(value).values())
    )


def _held_by(value: Any) -> Iterable[Any]:
    """Return what an object holds, including what the garbage collector does not see."""
    numpy = sys.modules.get("numpy")
    if is_a(value, Tensor):
        return _held_by_tensor(value)
    if numpy and is_a(value, numpy.ndarray):
        plain = numpy.ndarray.view(value, numpy.ndarray)
        return plain.ravel().tolist() if plain.dtype.kind != "T" and plain.dtype.hasobject else ()
    if is_a(value, getattr(torch.jit, "ScriptModule", ())):  # it keeps its tensors in C++
        return [*value.parameters(recurse=False), *value.buffers(recurse=False)]
    if type(value) is weakref.ref:
        return [value()]
    held = gc.get_referents(value)
    return _without_containers(held) if _guards_its_containers(type(value)) else held


def _held_by_tensor(tensor: Tensor) -> list[Any]:
    hooks = (hook for table in tensor_state.hooks_of(tensor) for hook in table.values())
    return [base_of(tensor), tensor_state.gradient_of(tensor), *hooks]


def _without_containers(held: list[Any]) -> Iterator[Any]:
    """Yield the objects, with the members of each plain container in its place."""
    for each in held:
        yield from gc.get_referents(each) if type(each) in (dict, list, set) else [each]


def _guards_its_containers(cls: type) -> bool:
    """Tell whether this is a native class, like `lru_cache`, that may crash if they are changed."""
    if issubclass(cls, _OPEN) or cls.__module__.startswith("pandas.core.internals"):
        return False
    makers = (vars(base).get("__new__") for base in cls.__mro__[:-1])
    return cls.__module__ == "builtins" or any(is_a(new, types.BuiltinMethodType) for new in makers)
