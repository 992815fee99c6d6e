"""Remembers a tensor's values well enough to tell later whether they changed."""

from __future__ import annotations

import torch
from torch import Tensor

MAX_COPIED = 1 << 16
_DIGEST_WIDTH = 1021  # a prime, so that moving whole rows changes the digest
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Fingerprint:
    """A copy of a small tensor, or sums over the bits of a large one. Taking one never syncs."""

    def __init__(self, tensor: Tensor, *, may_copy: bool = True) -> None:
        self.is_copy = may_copy and tensor.numel() <= MAX_COPIED
        self.values = tensor.clone() if self.is_copy else _digest(tensor)

    def matches(self, tensor: Tensor) -> bool:
        """Bit for bit."""
        if not self.is_copy:
            return torch.equal(self.values, _digest(tensor))
        return self.values.shape == tensor.shape and torch.equal(_bits(self.values), _bits(tensor))

    def compare(self, tensor: Tensor) -> tuple[bool, int | None]:
        """Whether the values changed by more than rounding, and how many did if that is known."""
        if not self.is_copy:
            return not self.matches(tensor), None
        if (self.values.shape, self.values.dtype) != (tensor.shape, tensor.dtype):
            return True, None
        count = count_differences(self.values, tensor.to(self.values.device))
        return count > 0, count


def count_differences(old: Tensor, new: Tensor) -> int:
    if not (old.is_floating_point() or old.is_complex()) or old.numel() == 0:
        return int((old != new).sum())
    # Adding a perturbation and subtracting it again leaves rounding dust, which is no change.
    rounding = 1e-14 if old.dtype in (torch.float64, torch.complex128) else 5e-7
    scale = float(old.abs().nan_to_num(0.0, 0.0, 0.0).median())
    return int((~torch.isclose(new, old, rounding, rounding * scale, equal_nan=True)).sum())


def _bits(tensor: Tensor) -> Tensor:
    flat = tensor.contiguous().flatten()
    return flat.as_strided(flat.shape, (1,)).view(_INTEGERS[min(flat.element_size(), 8)])


def _digest(tensor: Tensor) -> Tensor:
    # In the order of its memory and without repeats, so that hardly any tensor is copied for it.
    axes = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
    shape = [size if step else min(size, 1) for step, size in axes]
    bits = _bits(tensor.as_strided(shape, [step for step, _ in axes]))
    whole = bits.numel() // _DIGEST_WIDTH * _DIGEST_WIDTH
    grid = bits[:whole].view(-1, _DIGEST_WIDTH)
    return torch.cat([grid.sum(0, dtype=bits.dtype), grid.sum(1, dtype=bits.dtype), bits[whole:]])
