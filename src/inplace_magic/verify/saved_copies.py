"""Keeps the values that a tensor had when it was saved, without copying what nothing writes to."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor, nn

from inplace_magic.torch_compat.tensor_state import dense_parts
from inplace_magic.torch_compat.torch_api import (
    C,
    base_of,
    is_foreign,
    is_plain,
    set_data,
    storage_of,
    unobserved,
    version_of,
)
from inplace_magic.trace.fingerprint import Fingerprint
from inplace_magic.trace.listeners import Listener

MAX_COPIED_BYTES = 1 << 18
MAX_COPIED_NUMPY_BYTES = 1 << 24  # its writes are not announced


class SavedCopy:
    """Holds a copy of a saved tensor, or an alias of it until the first write."""

    def __init__(self, tensor: Tensor) -> None:
        self.version: int | None = None  # of an alias
        self.digest: Fingerprint | None = None
        with C._DisableTorchDispatch():
            self.tensor = tensor.detach()

    def copy(self) -> None:
        self.version = self.digest = None
        set_data(self.tensor, self.tensor.clone())

    def values(self) -> Tensor:
        if self.version is not None:
            with unobserved():
                is_same = self.digest is None or self.digest.matches(self.tensor)
                if not is_same or version_of(self.tensor) != self.version:
                    raise RuntimeError("a saved tensor was written before it could be copied")
        return self.tensor


class SavedCopies(Listener):
    """Copies a saved tensor at once, or, if it is large and not computed, when a write comes."""

    def __init__(self) -> None:
        self._aliases: weakref.WeakKeyDictionary[Any, weakref.WeakSet[SavedCopy]]
        self._aliases = weakref.WeakKeyDictionary()

    def save(self, tensor: Tensor) -> SavedCopy:
        saved = SavedCopy(tensor)
        with unobserved():
            storage, base = storage_of(tensor), base_of(tensor)
            may_be_numpys = is_foreign(storage) and not isinstance(base, nn.Parameter)
            limit = MAX_COPIED_NUMPY_BYTES if may_be_numpys else MAX_COPIED_BYTES
            if base.grad_fn is None and is_plain(tensor) and tensor.nbytes > limit:
                saved.version = version_of(tensor)
                saved.digest = Fingerprint(tensor, may_copy=False) if may_be_numpys else None
                self._aliases.setdefault(storage, weakref.WeakSet()).add(saved)
                return saved
        with C._DisableTorchDispatch():
            saved.tensor = saved.tensor.clone()
        return saved

    def before_write(self, tensor: Tensor, **_: bool) -> None:
        for storage in map(storage_of, dense_parts(tensor)):
            if storage is not None:
                for saved in list(self._aliases.pop(storage, ())):
                    saved.copy()
