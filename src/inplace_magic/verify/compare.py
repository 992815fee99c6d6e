"""Whether a trial computed what the reference did."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from inplace_magic.rewrite.candidate import Rewrite
from inplace_magic.verify.outcome import Outcome, Results
from inplace_magic.verify.verification import Differed, Matched, RanClean

Pair = tuple[str, Tensor | None, Tensor | None]  # what it is, the expected value, the trial's


def compare(reference: Outcome, trial: Outcome, rewrite: Rewrite) -> Matched | RanClean | Differed:
    expected, got = reference.results, trial.results
    passes = [each for each in got.passes if each.code not in rewrite.added_passes]
    losses = [[loss for each in run for loss in each.losses] for run in (expected.passes, passes)]
    if len(losses[0]) != len(losses[1]):
        return Differed("the number of losses")
    if list(map(len, expected.steps)) != list(map(len, got.steps)):
        return Differed("the number of steps")

    drops_unread = any(part.only_drops_unread_gradients for part in rewrite.parts)
    gradients = list(_gradients(expected, got, drops_unread))
    for ours, theirs in zip(expected.passes, passes, strict=False):
        if ours.returned and len(ours.returned) != len(theirs.returned):
            return Differed("the results of `autograd.grad`")
        returned = zip(ours.returned, theirs.returned, strict=False)
        gradients += [("a result of `autograd.grad`", *pair) for pair in returned]
    pairs: list[Pair] = [("the loss", right, found) for right, found in zip(*losses, strict=True)]
    pairs += gradients
    for key, value in expected.values.items():
        pairs.append((f"`{expected.labels.get(key, key)}`", value, got.values.get(key)))

    largest = 0.0
    for label, right, found in pairs:
        difference = _difference(right, found)
        if difference is None:
            return Differed(label)
        largest = max(largest, difference)
    for step in zip(expected.steps, got.steps, strict=True):
        if any(_difference(*pair) is None for pair in zip(*step, strict=True)):
            return Differed("the gradients that a step used")

    count = sum(right is not None for _, right, _ in gradients)
    if not (count or expected.updated):
        return RanClean(trial.stopped_after, values_match=True)
    return Matched(trial.stopped_after, count, len(expected.updated), bool(losses[0]), largest)


def _gradients(expected: Results, got: Results, drops_unread: bool) -> Iterator[Pair]:
    for key, gradient in expected.gradients.items():
        # An updated parameter is judged by what its steps read. One that still waits for its
        # first step is not excused.
        is_unread = key in expected.updated or key not in expected.held
        if not (drops_unread and is_unread):
            yield f"the gradient of `{expected.labels[key]}`", gradient, got.gradients.get(key)


def _difference(expected: Tensor | None, got: Tensor | None) -> float | None:
    """The largest difference, or None if it is more than rounding explains."""
    if expected is got:  # what both runs only read is not copied
        return 0.0
    if (
        expected is None
        or got is None
        or (expected.shape, expected.dtype) != (got.shape, got.dtype)
    ):
        return None
    expected, got = expected.cpu(), got.cpu()
    if not (expected.is_floating_point() or expected.is_complex()) or expected.numel() == 0:
        return 0.0 if torch.equal(expected, got) else None
    rounding = min(max(100 * torch.finfo(expected.dtype).eps, 1e-10), 1e-2)
    if expected.element_size() == 1:  # float8 has no arithmetic of its own
        expected, got = expected.float(), got.float()
    scale = float(expected.abs().nan_to_num(0.0, 0.0, 0.0).max())
    if not torch.allclose(got, expected, rounding, rounding * scale, equal_nan=True):
        return None
    return float((got - expected).abs().nan_to_num(0.0, 0.0, 0.0).max())
