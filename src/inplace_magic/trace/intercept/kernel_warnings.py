"""Gives a kernel's warning the line that it would have without a check.

Such a warning names the Python line that called the kernel, and under a mode that line is ours.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

from inplace_magic.source.registry import PACKAGE_FOLDER
from inplace_magic.torch_compat.patching import Function, Patch, wrapped


def patches() -> Iterator[Patch]:
    yield wrapped(warnings, "_showwarnmsg", _from_the_callers_line)


def _from_the_callers_line(original: Function) -> Function:
    def show(warning: warnings.WarningMessage) -> Any:
        frame: FrameType | None = sys._getframe()
        while frame is not None and str(warning.filename).startswith(PACKAGE_FOLDER):
            warning.filename, warning.lineno = frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        return original(warning)

    return show
