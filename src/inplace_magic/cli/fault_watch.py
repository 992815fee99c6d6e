"""Follows the faults of a script as they come, for the runs of `--fix`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from inplace_magic.cli.steps import StepLimit
from inplace_magic.model.events import BackwardFailure, Trace
from inplace_magic.model.torch_errors import OPENINGS
from inplace_magic.torch_compat.torch_api import hide_from_compiler, unobserved
from inplace_magic.trace.backward_calls import BackwardCall, Run, this_thread
from inplace_magic.trace.listeners import Listener

STEPS_AFTER_FAULT = 8  # enough for a generator that is trained once in five steps

MayGoOn = Callable[[BackwardFailure], bool]


class FaultWatch(Listener):
    """Notes when each fault first shows, and decides what follows one that the check got past.

    Either the script goes on for a few steps, or the backward call raises as it would without us.
    """

    def __init__(self, trace: Trace, limit: StepLimit, may_go_on: MayGoOn | None) -> None:
        self.has_gone_on = False
        self._trace = trace
        self._limit = limit
        self._may_go_on = may_go_on
        self._thread = this_thread()
        self._faults = 0
        self._steps = 0
        self._passed: dict[BackwardFailure, int] = {}  # how often each had come when last seen
        for method in (self._note_new_faults, self._go_on_or_raise):
            hide_from_compiler(method.__code__, callees_too=True)

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        if call.thread != self._thread or call.is_nested:
            return run()
        try:
            result = run()
        finally:
            self._note_new_faults()
        if self._may_go_on and not self.has_gone_on:
            self._go_on_or_raise(self._may_go_on)
        return result

    @property
    def was_left_to_raise(self) -> bool:
        lending = self._trace.lending
        has_raised = any(failure.raised for failure in self._trace.failures)
        return bool(has_raised and lending and lending.has_stood_back)

    def steps_to_latest(self) -> int:
        """Return how many training steps the script had made when its latest fault first showed."""
        self._note_new_faults()
        return self._steps if self._faults else self._limit.made  # a warning comes at the end

    def _note_new_faults(self) -> None:
        failed = [failure for failure in self._trace.failures if failure.backward]
        faults = len(failed) + len(self._trace.bad_writes)
        if faults > self._faults:
            self._faults, self._steps = faults, self._limit.made

    def _go_on_or_raise(self, may_go_on: MayGoOn) -> None:
        before, failures = self._passed, self._trace.failures
        self._passed = {each: each.count for each in failures if each.is_passed and each.raised}
        new = next(
            (each for each, count in self._passed.items() if count != before.get(each)), None
        )
        if new is None or new.raised is None:
            return
        with unobserved():
            self.has_gone_on = may_go_on(new)
        if not self.has_gone_on:
            new.message = OPENINGS[new.raised]
            raise RuntimeError(new.message)
        self._limit.end_within(STEPS_AFTER_FAULT)
