"""Turns a number back into a tensor, for an operator that Python calls on behalf of C++.

PyTorch wraps the 255 of `x / 255` in a tensor, and unwraps it for a mode or a Python kernel. Only
arithmetic takes it back bare, while TorchScript hands such tensors to any operator.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from inplace_magic.torch_compat.torch_api import unobserved

_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def is_refusal(error: RuntimeError) -> bool:
    """Tell whether an operator has turned its arguments down, and so has not run."""
    return "but instead found type" in str(error)


def stands_for_tensor(value: Any, argument: Any) -> bool:
    return type(value) in _WIDEST and str(argument.type) in ("Tensor", "Optional[Tensor]")


def with_tensors(schema: Any, args: Sequence[Any], out: Tensor | None = None) -> tuple[Any, ...]:
    """Return the arguments, with a tensor in place of each number that stands for one."""
    other = next((value for value in args if isinstance(value, Tensor)), out)
    return tuple(
        _promoted(value, other) if stands_for_tensor(value, argument) else value
        for argument, value in zip(schema.arguments, args, strict=False)
    )


def _promoted(number: Any, other: Tensor | None) -> Tensor:
    with unobserved():
        wide = torch.tensor(number, dtype=_WIDEST[type(number)], device="cpu")
        return wide if other is None else wide.to(torch.result_type(other, number))
