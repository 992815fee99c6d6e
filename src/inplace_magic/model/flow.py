"""Describes where the gradient of each backward line went."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Flow:
    """A flow says which parameters each backward line reached, and what became of the gradient."""
