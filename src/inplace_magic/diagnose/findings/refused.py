"""This is another path to some names of `diagnose.targets`."""

from inplace_magic.diagnose.targets import (
    is_splitting,
    overlaps_source,
    restricting_view,
    target_chain,
)

__all__ = ["is_splitting", "overlaps_source", "restricting_view", "target_chain"]
