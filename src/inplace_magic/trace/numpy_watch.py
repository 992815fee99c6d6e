"""Catches NumPy writes to saved tensors. They dispatch nothing, so this looks between lines."""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from inplace_magic.events import Write
from inplace_magic.trace.ledger import Ledger, Slot
from inplace_magic.trace.stack import Stack, Step
from inplace_magic.trace.torch_api import unobserved

FREE_SECONDS = 1.0
SHARE_OF_RUN = 0.03


class NumpyWatch:
    """Compares watched slots after each of the user's lines, within a time allowance.

    A change is still found without it, by the backward pass; only its line is then unknown.
    """

    def __init__(
        self, ledger: Ledger, stack: Stack, settle: Callable[[], None], fail: Callable[..., None]
    ) -> None:
        self._ledger = ledger
        self._stack = stack
        self._settle = settle
        self._slots: weakref.WeakSet[Slot] = weakref.WeakSet()
        self._started = time.perf_counter()
        self._spent = 0.0
        self._running_line: tuple[int, int] | None = None  # frame id and instruction
        self.is_on = False

        def on_event(frame: FrameType, event: str, argument: object) -> Any:
            if not self.is_on or stack.document(frame.f_code) is None:
                return None
            try:
                flags["is_idle"] = False
                self._look(frame, event)
            except Exception as error:
                fail(error)
            finally:
                flags["is_idle"] = True
            return on_event if self.is_on else None

        flags = vars(on_event)  # read by `local_variables`
        flags["is_idle"] = True
        self._on_event = on_event

    def add(self, slot: Slot) -> None:
        slot.remember()
        if slot.before:
            self._slots.add(slot)

    def start(self, steps: list[Step]) -> None:
        if self.is_on or not steps or sys.gettrace() is not None or self._is_over_allowance():
            return  # a debugger or coverage tool keeps its trace function
        self._drop_changed()  # while we were not looking: the line is unknown
        self.is_on = True
        self._running_line = (id(steps[-1][0]), steps[-1][1])
        for frame, _ in steps:
            frame.f_trace = self._on_event
        sys.settrace(self._on_event)

    def stop(self) -> None:
        self.is_on = False
        if sys.gettrace() is self._on_event:
            sys.settrace(None)
            frame: FrameType | None = sys._getframe()
            while frame is not None:
                if frame.f_trace is self._on_event:
                    frame.f_trace = None
                frame = frame.f_back

    def resume(self, steps: list[Step]) -> None:
        if any(slot.before for slot in self._slots):
            self.start(steps)

    def _is_over_allowance(self) -> bool:
        return self._spent > FREE_SECONDS + SHARE_OF_RUN * (time.perf_counter() - self._started)

    def _look(self, frame: FrameType, event: str) -> None:
        began = time.perf_counter()
        self._settle()
        if changed := self._drop_changed():
            self._blame(changed, frame, event)
        current = frame.f_back if event == "return" else frame
        steps = self._stack.user_steps(current) if event == "return" else [(frame, frame.f_lasti)]
        self._running_line = (id(steps[-1][0]), steps[-1][1]) if steps else None
        self._spent += time.perf_counter() - began
        if not self._slots or self._is_over_allowance():
            self.stop()

    def _drop_changed(self) -> list[Slot]:
        changed = []
        with unobserved():
            for slot in list(self._slots):
                write = slot.memory.last_write
                values = slot.values()
                if slot.before is None or values is None or (write and write.time > slot.time):
                    self._slots.discard(slot)
                elif not slot.before.matches(values):
                    self._slots.discard(slot)
                    changed.append(slot)
        return changed

    def _blame(self, changed: list[Slot], frame: FrameType, event: str) -> None:
        if self._running_line is None:
            return
        frame_id, instruction = self._running_line
        steps = self._stack.user_steps(frame.f_back if event == "call" else frame)
        if not steps or id(steps[-1][0]) != frame_id:
            return
        steps[-1] = (steps[-1][0], instruction)
        now = self._ledger.tick()
        with unobserved():
            visit = self._stack.visit(steps, now)
        visit.site.is_counted = False
        for slot in changed:
            memory = slot.memory
            write = Write(visit, now, "numpy", memory.serial, slot.layout, 0, -1, "numpy")
            write.hit = slot.visit.site
            memory.log(write)
            visit.site.write_outcomes.add("hit")
            if visit.detail:
                visit.detail.writes.append(write)
