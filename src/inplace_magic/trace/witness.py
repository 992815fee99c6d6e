"""How others hear of changes to tensors, just before they are made."""

from __future__ import annotations

from torch import Tensor


class Witness:
    """Called where no mode sees it, and also after an internal error has ended the recording."""

    def before_write(
        self, tensor: Tensor, *, may_grow: bool = False, is_sure: bool = False
    ) -> None:
        """Its values may change. If it `may_grow`, so may what follows it in its memory."""

    def before_rebinding(self, tensor: Tensor) -> None:
        """Its memory, shape, history, version or `.grad` may change."""

    def before_freeing(self, node_number: int) -> None:
        """A backward pass will drop what its nodes saved. This is the oldest of them."""

    def before_unseen(self, reason: str) -> None:
        """Code will run whose writes are not announced. `reason` is as in `Trace.unseen`."""
