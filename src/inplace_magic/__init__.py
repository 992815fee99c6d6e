"""Finds the line behind PyTorch's in-place autograd errors, and suggests the rewrite."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inplace_magic.api import autograd_check
    from inplace_magic.check import last_report
    from inplace_magic.report import Report

__all__ = ["Report", "autograd_check", "last_report"]
_MODULE_OF = {"Report": "report", "autograd_check": "api", "last_report": "check"}


def __getattr__(name: str) -> Any:
    # The names load lazily: pytest imports this package in every run, and torch takes seconds.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]


def load_ipython_extension(shell: Any) -> None:
    from inplace_magic.notebook import magics

    magics.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from inplace_magic.notebook import magics

    magics.unload(shell)
