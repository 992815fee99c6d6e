"""A loan stands between a node and one saved tensor whose memory has been written to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from inplace_magic.model.torch_errors import FREED, MODIFIED
from inplace_magic.torch_compat.torch_api import unobserved

OldValues = Callable[[], Tensor | None]  # gives None if they turn out to be lost

# Each running backward pass that may borrow has a set here, which collects the loans that it got.
BORROWERS: list[set[Loan]] = []


class Loan:
    """A loan holds the values that a tensor had when it was saved.

    If it `is_hooked`, the node holds it in place of the tensor, and calls `hand_over` to unpack it.
    That switches PyTorch's version check off, so the loan makes the check itself: only a backward
    pass that is observed, and will be reported, gets past it.
    """

    original: Tensor | None = None  # an alias of the saved tensor, once it is hooked
    handed: Tensor | None = None  # the private copy that a custom backward got last
    _instead: Tensor | None = None

    def __init__(
        self, old: OldValues | None, counter: Tensor, version: int, *, covers_silent: bool
    ) -> None:
        """Without `covers_silent`, it lends only where PyTorch would raise."""
        self.old = old  # None once the graph counts as freed
        self.covers_silent = covers_silent
        self._counter = counter
        self._version = version
        self._is_private = False

    @property
    def is_hooked(self) -> bool:
        return self.original is not None

    @property
    def is_due(self) -> bool:
        return self.covers_silent or self._counter._version != self._version

    def stand_in_for(self, saved: Tensor, *, is_private: bool) -> Loan:
        """A custom backward may write to what it unpacks, so its values must be `is_private`."""
        self.original, self._is_private = saved.detach(), is_private
        return self

    def drop(self) -> None:
        self.old = self.original = self.handed = None

    def hand_over(self) -> Tensor:
        with unobserved():
            if self.old is None or self.original is None:
                raise RuntimeError(
                    f"{FREED} (or directly access saved tensors after they have already been "
                    "freed). Pass retain_graph=True to the earlier backward to keep them."
                )
            if self._instead is not None:
                return self._instead
            is_stale = self._counter._version != self._version
            if not (is_stale or (BORROWERS and self.covers_silent)):
                return self.original
            if not BORROWERS or (values := self.old()) is None:
                raise self._version_error(self.original)
            for borrowed in BORROWERS:
                borrowed.add(self)
            if self._is_private:
                values = self.handed = values.clone()
            return values

    @contextmanager
    def replaced_by(self, values: Tensor) -> Iterator[None]:
        """Hand over `values` meanwhile, to see what the node would have computed from them."""
        self._instead = values
        try:
            yield
        finally:
            self._instead = None

    def _version_error(self, saved: Tensor) -> RuntimeError:
        return RuntimeError(
            f"one of the variables needed for gradient computation {MODIFIED}: "
            f"[{saved.type()} {list(saved.shape)}] is at version {self._counter._version}; "
            f"expected version {self._version} instead."
        )
