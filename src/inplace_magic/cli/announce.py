"""Says that there is a finding when it happens, because the report may be hours away."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from inplace_magic.cli.terminal import say
from inplace_magic.diagnose.summary import diagnose
from inplace_magic.model.events import Trace
from inplace_magic.source.registry import SOURCES
from inplace_magic.torch_compat.torch_api import hide_from_compiler, unobserved
from inplace_magic.trace.backward_calls import BackwardCall, Run, this_thread
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.running import listening

SECONDS_TO_DIE = 1.0  # an error that ends the script needs no announcement before its report


class Announcer(Listener):
    """Looks at the trace after each backward pass, and prints one line for each new finding."""

    def __init__(self, trace: Trace, *, tells_of_passed: bool) -> None:
        self._tells_of_passed = tells_of_passed
        self._trace = trace
        self._thread = this_thread()
        self._looked_at = 0, 0  # how many failures and bad writes the trace had then
        self._known: set[object] = set()
        self._unsaid: deque[str] = deque()

    @contextmanager
    def announcing(self) -> Iterator[None]:
        for method in (self._speak, self._look):
            hide_from_compiler(method.__code__, callees_too=True)
        try:
            with listening(self):
                yield
        finally:
            self._unsaid.clear()

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        if call.thread != self._thread or call.is_nested:
            return run()
        self._speak()
        try:
            return run()
        finally:
            self._look()

    def _look(self) -> None:
        failures, bad_writes = self._trace.failures, self._trace.bad_writes
        if (len(failures), len(bad_writes)) == self._looked_at:
            return
        seen_failures, seen_writes = self._looked_at
        told = [f for f in failures[seen_failures:] if self._tells_of_passed or not f.is_passed]
        new = replace(self._trace, failures=told, bad_writes=bad_writes[seen_writes:])
        has_raised = any(failure.raised and not failure.is_passed for failure in new.failures)
        self._looked_at = len(failures), len(bad_writes)
        with suppress(Exception), unobserved():  # the report will name an internal error
            self._unsaid += self._news(new)
        if not has_raised:
            self._speak()
        elif self._unsaid:
            later = threading.Timer(SECONDS_TO_DIE, self._speak)
            later.daemon = True
            later.start()

    def _news(self, new: Trace) -> Iterator[str]:
        # With no home, the message names the file of each line.
        diagnosis = diagnose(new, "", SOURCES.history)
        for finding in diagnosis.all_findings:
            key = (finding.kind, *finding.writes, *finding.saves)
            if key not in self._known:
                self._known.add(key)
                yield (
                    f"{finding.kind} in backward pass {self._trace.backward_passes}: "
                    f"{finding.message}. The report follows when the script ends, or on Ctrl-C."
                )

    def _speak(self) -> None:
        with suppress(IndexError):  # the timer's thread may take the last one first
            while self._unsaid:
                say(self._unsaid.popleft())
