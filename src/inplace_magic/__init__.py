"""Finds the line behind PyTorch's in-place autograd errors, and suggests the rewrite."""

from __future__ import annotations

from typing import Any

from inplace_magic.check import autograd_check, last_report
from inplace_magic.report import Report

__all__ = ["Report", "autograd_check", "last_report"]


def load_ipython_extension(shell: Any) -> None:
    from inplace_magic.notebook import magics

    magics.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from inplace_magic.notebook import magics

    magics.unload(shell)
