"""What a trial can show about one rewrite, and the comparison with the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from inplace_magic.rewrite.planned import Rewrite
from inplace_magic.verify.outcome import Outcome, Pass, Results

Item = TypeVar("Item")
_LOOSE_END = 8  # passes and steps, which is more than one iteration has


@dataclass(frozen=True)
class NotRun:
    """No trial was asked for, or none was needed."""


@dataclass(frozen=True)
class Blocked:
    """A trial was asked for, and could not be run."""

    reason: str


@dataclass(frozen=True)
class NeedsRerun:
    """The rewrite edits code that has already run, such as a constructor."""

    sources: tuple[str, ...]


@dataclass(frozen=True)
class Crashed:
    """The fault is gone, but the code then raises."""

    error: str


@dataclass(frozen=True)
class StillFaulty:
    kind: str


@dataclass(frozen=True)
class FaultsLeft:
    """The faults that a partial rewrite was to mend are gone, and others are not."""


@dataclass(frozen=True)
class RanClean:
    """The trial had no finding, and no gradient could be compared."""

    stopped_after: int | None
    values_match: bool = False  # there was a reference, but no gradient to compare


@dataclass(frozen=True)
class Matched:
    stopped_after: int | None
    gradients: int
    weights: int
    has_loss: bool
    largest_difference: float


@dataclass(frozen=True)
class Differed:
    what: str


Verification = (
    NotRun
    | Blocked
    | NeedsRerun
    | Crashed
    | StillFaulty
    | FaultsLeft
    | RanClean
    | Matched
    | Differed
)


Pair = tuple[str, Tensor | None, Tensor | None]  # what it is, the expected value, the trial's


def compare(reference: Outcome, trial: Outcome, rewrite: Rewrite) -> Matched | RanClean | Differed:
    """Tell whether the trial of `rewrite` computed what the reference did."""
    expected, got = reference.results, _without_added_passes(trial.results, rewrite)
    if any(part.reorders_updates for part in rewrite.parts):
        is_cut = bool(reference.stopped_after or trial.stopped_after)
        expected, got = _in_the_same_order(expected, got, is_cut=is_cut)
        if is_cut and not expected.steps:  # It ended too soon to leave anything to compare.
            return RanClean(trial.stopped_after)
    if miscounted := _miscounted(expected, got):
        return Differed(miscounted)
    return _compare_numbers(expected, got, rewrite, trial.stopped_after)


def _compare_numbers(
    expected: Results, got: Results, rewrite: Rewrite, stopped_after: int | None
) -> Matched | RanClean | Differed:
    """Compare two runs that made the same number of passes and steps."""
    losses = [("the loss", *pair) for pair in zip(expected.losses, got.losses, strict=True)]
    gradients = [*_leaf_gradients(expected, got, rewrite), *_returned_gradients(expected, got)]
    largest = 0.0
    for label, right, found in [*losses, *gradients, *_values(expected, got)]:
        difference = _difference(right, found)
        if difference is None:
            return Differed(label)
        largest = max(largest, difference)
    if not all(map(_are_close, expected.steps, got.steps)):
        return Differed("the gradients that a step used")

    compared = sum(right is not None for _, right, _ in gradients)
    if not expected.values:  # Then only the steps show the gradients.
        compared += sum(sketch is not None for step in expected.steps for sketch in step)
    if not (compared or expected.updated):
        return RanClean(stopped_after, values_match=True)
    return Matched(stopped_after, compared, len(expected.updated), bool(losses), largest)


def _without_added_passes(results: Results, rewrite: Rewrite) -> Results:
    """Return the trial's passes as the code had them. An added one may stand for a later line."""
    original: list[Pass] = []
    early: list[Tensor] = []
    for each in results.passes:
        if each.code in rewrite.added_passes:
            early = each.losses
        elif each.code in rewrite.handing_over:
            original.append(replace(each, losses=early))
        else:
            original.append(each)
    return replace(results, passes=original)


def _in_the_same_order(expected: Results, got: Results, *, is_cut: bool) -> tuple[Results, Results]:
    """Pair up swapped updates. Runs that were cut short then end at different points of a loop."""
    if is_cut:
        expected = Results(expected.passes[:-_LOOSE_END], expected.steps[:-_LOOSE_END])
    passes = _sorted_like(expected.passes, got.passes, lambda each: each.losses)
    steps = _sorted_like(expected.steps, got.steps, lambda each: each)
    if is_cut:
        return expected, Results(passes[: len(expected.passes)], steps[: len(expected.steps)])
    return expected, replace(got, passes=passes, steps=steps)


def _sorted_like(
    model: list[Item], items: list[Item], numbers: Callable[[Item], Sequence[Tensor | None]]
) -> list[Item]:
    """Put the items in the order of their equals in `model`. Those without one come last."""
    left, found = dict(enumerate(items)), []
    for wanted in map(numbers, model):
        equals = (index for index, item in left.items() if _are_close(wanted, numbers(item)))
        if (index := next(equals, None)) is None:
            break
        found.append(left.pop(index))
    return [*found, *left.values()]


def _miscounted(expected: Results, got: Results) -> str | None:
    """Name what the two runs made different numbers of, so that it cannot be paired."""
    if len(expected.losses) != len(got.losses):
        return "the number of losses"
    if list(map(len, expected.steps)) != list(map(len, got.steps)):
        return "the number of steps"
    for right, found in zip(expected.passes, got.passes, strict=False):
        if right.returned and len(right.returned) != len(found.returned):
            return "the results of `autograd.grad`"
    return None


def _leaf_gradients(expected: Results, got: Results, rewrite: Rewrite) -> Iterator[Pair]:
    drops_unread = any(part.only_drops_unread_gradients for part in rewrite.parts)
    for key, gradient in expected.gradients.items():
        # An updated parameter is judged by what its steps read. One that still waits for its
        # first step is not excused.
        if not drops_unread or key in expected.waiting:
            yield f"the gradient of `{expected.labels[key]}`", gradient, got.gradients.get(key)


def _returned_gradients(expected: Results, got: Results) -> Iterator[Pair]:
    for right, found in zip(expected.passes, got.passes, strict=False):
        for pair in zip(right.returned, found.returned, strict=False):
            yield "a result of `autograd.grad`", *pair


def _values(expected: Results, got: Results) -> Iterator[Pair]:
    for key, value in expected.values.items():
        yield f"`{expected.labels.get(key, key)}`", value, got.values.get(key)


def _are_close(expected: Sequence[Tensor | None], got: Sequence[Tensor | None]) -> bool:
    return len(expected) == len(got) and None not in map(_difference, expected, got)


def _difference(expected: Tensor | None, got: Tensor | None) -> float | None:
    """Return the largest difference, or None if it is more than rounding explains."""
    if expected is got:  # what both runs only read is not copied
        return 0.0
    if expected is None or got is None:
        return None
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        return None
    is_rounded = expected.is_floating_point() or expected.is_complex()
    if is_rounded and expected.numel():
        return _rounding_difference(expected.cpu(), got.cpu())
    return 0.0 if torch.equal(expected.cpu(), got.cpu()) else None


def _rounding_difference(expected: Tensor, got: Tensor) -> float | None:
    tolerance = min(max(100 * torch.finfo(expected.dtype).eps, 1e-10), 1e-2)
    if expected.element_size() == 1:  # float8 has no arithmetic of its own
        expected, got = expected.float(), got.float()
    if not torch.allclose(got, expected, tolerance, tolerance * _largest(expected), equal_nan=True):
        return None
    return _largest(got - expected)


def _largest(tensor: Tensor) -> float:
    """Return the largest magnitude among the finite elements."""
    return float(tensor.abs().nan_to_num(0.0, 0.0, 0.0).max())
