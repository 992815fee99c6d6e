"""Puts the gradient flow into the user's names."""

from __future__ import annotations

from inplace_magic.diagnose.names import Names
from inplace_magic.report import FlowRow


def flow_rows(names: Names) -> list[FlowRow]:
    return []
