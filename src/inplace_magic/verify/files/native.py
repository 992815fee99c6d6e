"""Announces the writes of libraries that open a file in C, where Python does not hear of it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from inplace_magic.torch_compat.patching import Function, replaced, wrapped
from inplace_magic.torch_compat.torch_api import file_writers

Announce = Callable[[Any], None]


def _second_argument(*args: Any, **kwargs: Any) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("filename", kwargs.get("path"))


# For each module, the function that writes, and how to read the path from its arguments.
_WRITERS: dict[str, tuple[str, Function]] = {
    "safetensors.torch": ("serialize_file", _second_argument),
    "safetensors.numpy": ("serialize_file", _second_argument),
    "tokenizers": ("Tokenizer.save", _second_argument),
    "cv2": ("imwrite", functools.partial(_second_argument, None)),
    "h5py._hl.files": ("make_fid", lambda path, mode, *_, **__: mode != "r" and path),
}


@contextmanager
def announcing_native_writes(announce: Announce) -> Iterator[None]:
    """Call `announce` with the path before each write, whenever its library is imported."""
    with ExitStack() as patches:
        wrapping = _Wrapping(announce, patches)
        for owner, name in file_writers():
            wrapping.wrap(owner, name, _second_argument)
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

    def wrap(self, owner: Any, name: str, path_of: Function) -> None:
        def make(original: Function) -> Function:
            def write(*args: Any, **kwargs: Any) -> Any:
                self._announce(path_of(*args, **kwargs))
                return original(*args, **kwargs)

            return write

        self._patches.enter_context(wrapped(owner, name, make))

    def wrap_module(self, name: str, module: ModuleType) -> None:
        function, path_of = _WRITERS[name]
        kind, _, method = function.rpartition(".")
        self.wrap(getattr(module, kind, None) if kind else module, method, path_of)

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
