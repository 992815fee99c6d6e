"""Ends a script after a number of training steps."""

from __future__ import annotations

import gc
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from inplace_magic.source.live_objects import is_a
from inplace_magic.torch_compat.torch_api import hide_from_compiler
from inplace_magic.trace.backward_calls import BackwardCall, Run, this_thread
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.running import listening

LONGEST_ACCUMULATION = 1000  # backward calls that we wait for an optimizer which does not step


class StepsDone(SystemExit):
    """Ends the script as `sys.exit()` would."""


class StepLimit(Listener):
    """Counts each optimizer's steps, and ends the script when one of them has made enough.

    After the last step the iteration may finish, so that a GAN's second half runs too. A script
    without an optimizer is ended by how often one line has called backward.
    """

    def __init__(self, steps: int, force: Callable[[], NoReturn]) -> None:
        """`force` ends a script that has caught StepsDone and trains on."""
        self.is_reached = False
        self._most = steps
        self._force = force
        self._process = os.getpid()
        self._thread = this_thread()
        self._passes = 0
        self._latest: Hashable = None  # the backward call that ran last
        self._closing: Hashable = None  # the one that fed the last step
        self._calls: Counter[Hashable] = Counter()  # since any optimizer stepped
        self._steps: Counter[Hashable] = Counter()
        self._stepped_at: dict[Hashable, int] = {}
        self._has_optimizer = False

    @property
    def made(self) -> int:
        """The steps so far, as the limit counts them."""
        if not self._has_optimizer:
            self._look_for_optimizer()
        beyond = max(self._calls.values(), default=0) - self._patience
        return max(0, beyond, *self._steps.values())

    def end_within(self, steps: int) -> None:
        self._most = min(self._most, self.made + steps)

    @property
    def _patience(self) -> int:
        return LONGEST_ACCUMULATION if self._has_optimizer else 0

    def _look_for_optimizer(self) -> None:
        self._has_optimizer = any(is_a(value, Optimizer) for value in gc.get_objects())

    @contextmanager
    def counting(self) -> Iterator[None]:
        for hook in (self._before_backward, self._before_step, self._after_step):
            hide_from_compiler(hook.__code__, callees_too=True)
        with (
            listening(self),
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ):
            yield

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        if call.thread == self._thread and not call.is_nested:
            self._before_backward()
        return run()

    def _before_backward(self) -> None:
        frames = traceback.walk_stack(sys._getframe())
        call = self._latest = tuple((id(frame.f_code), frame.f_lasti) for frame, _ in frames)
        self._passes += 1
        self._calls[call] += 1
        beyond = self._calls[call] - self._most
        if beyond == 1 and not self._has_optimizer:
            self._look_for_optimizer()
        if call == self._closing or beyond > self._patience:
            self._stop()

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if os.getpid() == self._process and self._steps[_trained_by(optimizer)] >= self._most:
            self._stop()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        key = _trained_by(optimizer)
        # A wrapper and the optimizer inside it make one step between them.
        if self._passes and self._stepped_at.get(key) == self._passes:
            return
        self._stepped_at[key] = self._passes
        self._steps[key] += 1
        self._has_optimizer = True
        self._calls.clear()
        if self._steps[key] == self._most and self._closing is None:
            self._closing = self._latest

    def _stop(self) -> NoReturn:
        if self.is_reached:
            self._force()
        self.is_reached = True
        raise StepsDone


def _trained_by(optimizer: Optimizer) -> Hashable:
    """Identify an optimizer by its first parameter, since it may be made anew in each epoch."""
    return next((id(p) for group in optimizer.param_groups for p in group["params"]), None)
