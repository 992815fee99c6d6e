"""Follows `register_hooks` on a node's slot.

Reading a slot while its pack hook runs is a segfault, so its node has to be read before that.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from inplace_magic.torch_compat.patching import Function, Patch, wrapped
from inplace_magic.torch_compat.torch_api import C
from inplace_magic.trace.ledger import layout_of
from inplace_magic.trace.listeners import Listener
from inplace_magic.trace.parts import Parts
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.running import current_mode


def patches() -> Iterator[Patch]:
    yield wrapped(C._autograd.SavedTensor, "register_hooks", _around_registration)


def _around_registration(original: Function) -> Function:
    def register_hooks(raw: Any, *hooks: Any, **named: Any) -> Any:
        mode = current_mode()
        if mode:
            mode.recorder.observe(lambda: None)  # this reads the pending node
        if mode is None or named or len(hooks) != 2 or not all(map(callable, hooks)):
            return original(raw, *hooks, **named)
        raised: list[BaseException] = []

        def pack(tensor: Tensor) -> Any:  # the slot keeps this, so it must not hold the check
            if running := current_mode():
                running.recorder.observe(running.recorder.listener(SlotHooks).release, tensor)
            try:
                return hooks[0](tensor)
            except BaseException as error:  # raised from here, it would leave the slot unreadable
                raised.append(error)
                return tensor

        original(raw, pack, hooks[1])
        if raised:
            raise raised.pop()

    return register_hooks


class SlotHooks(Listener):
    def __init__(self, recorder: Recorder, parts: Parts) -> None:
        self._ledger = parts.ledger

    def release(self, saved: Tensor) -> None:
        """Drop the tensor's slot: its version is no longer checked, and the hook may copy it."""
        memory = self._ledger.readable_memory(saved)
        for slot in reversed(memory.live_slots() if memory else []):
            if slot.keeper == "node" and slot.layout == layout_of(saved):
                slot.keeper = "hooks"
                slot.release()
                return
