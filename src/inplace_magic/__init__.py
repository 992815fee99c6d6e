"""Finds the line behind PyTorch's in-place autograd errors, and suggests the rewrite."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inplace_magic.check import autograd_check, last_report
    from inplace_magic.report import Report

__all__ = ["Report", "autograd_check", "last_report"]


def __getattr__(name: str) -> Any:
    # Lazy, because pytest imports this package in every run, and importing torch takes seconds.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "report" if name == "Report" else "check"
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]


def load_ipython_extension(shell: Any) -> None:
    from inplace_magic.notebook import magics

    magics.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from inplace_magic.notebook import magics

    magics.unload(shell)
