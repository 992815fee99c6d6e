"""Remembers a tensor's values well enough to tell later whether they changed."""

from __future__ import annotations

import torch
from torch import Tensor

MAX_COPIED = 1 << 16
_DIGEST_WIDTH = 1021  # a prime, so that moving whole rows changes the digest
# This much is left, relative to the values, when a change is made and taken back again.
_DUST = {torch.float64: 1e-13, torch.float32: 8e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Fingerprint:
    """A fingerprint is a copy of a small tensor, or a digest of the bits of a large one.

    Taking one never waits for a GPU. A digest shows only that some bit changed. `with_sums` also
    keeps sums of the values, which tell a real change from one that was made and taken back.
    """

    def __init__(self, tensor: Tensor, *, may_copy: bool = True, with_sums: bool = False) -> None:
        self.is_copy = may_copy and tensor.numel() <= MAX_COPIED
        self.values = tensor.clone() if self.is_copy else _digest(tensor)
        has_sums = with_sums and not self.is_copy and tensor.is_floating_point()
        self._sums = _sums(tensor) if has_sums and tensor.element_size() > 1 else None

    def matches(self, tensor: Tensor) -> bool:
        """Tell whether the tensor still has the same values, bit for bit."""
        if not self.is_copy:
            return torch.equal(self.values, _digest(tensor))
        return self.values.shape == tensor.shape and torch.equal(_bits(self.values), _bits(tensor))

    def compare(self, tensor: Tensor, *, may_be_undone: bool = False) -> tuple[bool, int | None]:
        """Tell whether the values changed by more than rounding, and how many did if known."""
        dust = _DUST.get(tensor.dtype) if may_be_undone else None
        if not self.is_copy:
            is_same = self.matches(tensor) or (dust is not None and self._is_within(dust, tensor))
            return not is_same, None
        if (self.values.shape, self.values.dtype) != (tensor.shape, tensor.dtype):
            return True, None
        count = count_differences(self.values, tensor.to(self.values.device), dust)
        return count > 0, count

    def _is_within(self, dust: float, tensor: Tensor) -> bool:
        """Tell whether rounding explains how the sums differ.

        Independent rounding errors add up to no more than `dust` times the norm of the terms.
        """
        if self._sums is None:
            return False
        (old, norms), (new, _) = self._sums, _sums(tensor).to(self._sums.device)
        is_comparable = old.shape == new.shape and bool(norms.isfinite().all())
        return is_comparable and bool(((new - old).abs() <= dust * norms).all())


def count_differences(old: Tensor, new: Tensor, rounding: float | None = None) -> int:
    """Count the elements that differ by more than `rounding`, relative to a typical value."""
    if not (old.is_floating_point() or old.is_complex()) or old.numel() == 0:
        return int((old != new).sum())
    rounding = rounding or (1e-14 if old.dtype in (torch.float64, torch.complex128) else 5e-7)
    scale = float(old.abs().nan_to_num(0.0, 0.0, 0.0).median())
    return int((~torch.isclose(new, old, rounding, rounding * scale, equal_nan=True)).sum())


def _sums(tensor: Tensor) -> Tensor:
    """Return the sum and the norm of each row and column, with the values laid out as a grid."""
    flat = _without_repeats(tensor).flatten()
    whole = flat.numel() // _DIGEST_WIDTH * _DIGEST_WIDTH
    grid, rest = flat[:whole].view(-1, _DIGEST_WIDTH), flat[whole:].view(1, flat.numel() - whole)
    wide = torch.promote_types(tensor.dtype, torch.float32)
    parts = ((grid, 0), (grid, 1), (rest, 1))
    sums = [part.sum(dim, dtype=wide) for part, dim in parts]
    norms = [torch.linalg.vector_norm(part, dim=dim, dtype=wide) for part, dim in parts]
    return torch.stack([torch.cat(sums), torch.cat(norms)])


def _bits(tensor: Tensor) -> Tensor:
    flat = tensor.contiguous().flatten()
    return flat.as_strided(flat.shape, (1,)).view(_INTEGERS[min(flat.element_size(), 8)])


def _without_repeats(tensor: Tensor) -> Tensor:
    """Return a view without expanded axes, in storage order, which seldom needs copying."""
    axes = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
    shape = [size if stride else min(size, 1) for stride, size in axes]
    return tensor.as_strided(shape, [stride for stride, _ in axes])


def _digest(tensor: Tensor) -> Tensor:
    bits = _bits(_without_repeats(tensor))
    whole = bits.numel() // _DIGEST_WIDTH * _DIGEST_WIDTH
    grid = bits[:whole].view(-1, _DIGEST_WIDTH)
    return torch.cat([grid.sum(0, dtype=bits.dtype), grid.sum(1, dtype=bits.dtype), bits[whole:]])
