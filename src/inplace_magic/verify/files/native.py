"""Announces the writes of libraries that open a file in C, where Python does not hear of it."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from inplace_magic.torch_compat.patching import Function, replaced, wrapped
from inplace_magic.torch_compat.torch_api import file_writers

Announce = Callable[[Any, int], None]  # takes a path, and the flags of `os.open`
REPLACING = os.O_WRONLY | os.O_TRUNC


def _second_argument(*args: Any, **kwargs: Any) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("filename", kwargs.get("path"))


class _Writer(NamedTuple):
    function: str
    path_of: Function = _second_argument
    flags: int = REPLACING


_WRITERS = {
    "safetensors.torch": _Writer("serialize_file"),
    "safetensors.numpy": _Writer("serialize_file"),
    "tokenizers": _Writer("Tokenizer.save"),
    "cv2": _Writer("imwrite", functools.partial(_second_argument, None)),
    "h5py._hl.files": _Writer(
        "make_fid", lambda path, mode, *_, **__: mode != "r" and path, os.O_RDWR
    ),
}


@contextmanager
def announcing_native_writes(announce: Announce) -> Iterator[None]:
    """Call `announce` with the path before each write, whenever its library is imported."""
    with ExitStack() as patches:
        wrapping = _Wrapping(announce, patches)
        for owner, name in file_writers():
            wrapping.wrap(owner, _Writer(name))
        for name in _WRITERS.keys() & sys.modules.keys():
            wrapping.wrap_module(name, sys.modules[name])
        sys.meta_path.insert(0, wrapping)
        patches.callback(sys.meta_path.remove, wrapping)
        yield


class _Wrapping:
    """Wraps the writers. On `sys.meta_path`, it hears of those that are imported later."""

    def __init__(self, announce: Announce, patches: ExitStack) -> None:
        self._announce = announce
        self._patches = patches

    def wrap(self, owner: Any, writer: _Writer) -> None:
        def make(original: Function) -> Function:
            def write(*args: Any, **kwargs: Any) -> Any:
                self._announce(writer.path_of(*args, **kwargs), writer.flags)
                return original(*args, **kwargs)

            return write

        self._patches.enter_context(wrapped(owner, writer.function, make))

    def wrap_module(self, name: str, module: ModuleType) -> None:
        writer = _WRITERS[name]
        kind, _, method = writer.function.rpartition(".")
        self.wrap(getattr(module, kind, None) if kind else module, writer._replace(function=method))

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name not in _WRITERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (each.find_spec(name, *where) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, found), None)
        if spec and spec.loader:
            self._wrap_once_run(name, spec.loader)
        return spec

    def _wrap_once_run(self, name: str, loader: Any) -> None:
        run = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            run(module)
            self.wrap_module(name, module)

        self._patches.enter_context(replaced(loader, "exec_module", exec_module))
