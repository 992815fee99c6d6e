"""These functions live in `tensor_properties`, from where new code imports them."""

from inplace_magic.analysis.tensor_properties import is_always_tensor, may_promote, without_grad

__all__ = ["is_always_tensor", "may_promote", "without_grad"]
