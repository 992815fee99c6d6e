"""Runs a script or module, and ends this process, as Python would."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import runpy
import signal
import sys
import traceback
import types
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from inplace_magic.cli.options import Options
from inplace_magic.cli.terminal import refuse, write
from inplace_magic.source.registry import PACKAGE_FOLDER, SOURCES

_run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` calls


class Script:
    def __init__(
        self, options: Options, edited: Callable[[str], types.CodeType | None] = lambda _: None
    ) -> None:
        """Take over `sys.argv`, `sys.path[0]` and `__main__`. `edited` may replace the code."""
        target = options.command[0]
        main = types.ModuleType("__main__")
        self.namespace: dict[str, Any] = vars(main)
        self.namespace["__builtins__"] = builtins
        self._edited = edited
        self.home = ""
        self.run: Callable[[], object] = (
            (lambda: _run_as_main(target)) if options.is_module else self._prepare(target)
        )
        sys.argv[:], sys.modules["__main__"] = options.command, main

    def _prepare(self, target: str) -> Callable[[], object]:
        path = os.path.abspath(target)
        if not sys.flags.safe_path:
            del sys.path[0]
        if os.path.isdir(path) or zipfile.is_zipfile(path):
            sys.path.insert(0, path)
            return lambda: _run_as_main("__main__", alter_argv=False)
        try:
            source = Path(path).read_bytes()  # as bytes, so that Python works out the encoding
        except OSError as error:
            refuse(f"can't open file {target!r}: {error.strerror}")
        if not sys.flags.safe_path:
            sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        self.namespace.update(__file__=path, __cached__=None, __loader__=loader)
        document = SOURCES.document(path)
        self.home = document.name if document else ""
        return lambda: exec(
            self._edited(path) or compile(source, path, "exec", dont_inherit=True), self.namespace
        )


def is_missing_module(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and isinstance(error.__context__, runpy._Error)  # type: ignore[attr-defined]


def show_error(error: BaseException | None, *, is_explained: bool) -> None:
    """Print the error as Python would, but without the traceback if a finding says it all."""
    if error is None or isinstance(error, SystemExit):
        return
    has_cause = error.__cause__ or (error.__context__ and not error.__suppress_context__)
    if is_explained and not has_cause and sys.excepthook is sys.__excepthook__:
        write("".join(traceback.format_exception_only(error)) + "\n")
        return
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        entry = entry.tb_next
    try:
        sys.excepthook(type(error), error.with_traceback(entry), entry)
    except Exception:
        sys.__excepthook__(type(error), error, entry)


def status_of(error: BaseException | None) -> int:
    """Return Python's exit status. As in `subprocess`, it is negative for death by a signal."""
    if isinstance(error, KeyboardInterrupt):
        return -signal.SIGINT
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    return int(error is not None)


def exit_as_python_would(error: BaseException | None, status: int) -> NoReturn:
    if isinstance(error, KeyboardInterrupt):
        sys.excepthook = lambda *_: None  # shown already; Python turns it into death by SIGINT
        raise error
    if isinstance(error, SystemExit) and status_of(error):
        raise error  # Python prints its message
    raise SystemExit(status)
