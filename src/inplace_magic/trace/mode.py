"""The dispatch mode: runs each operator as if it were not there, and tells the recorder."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from inplace_magic.torch_compat.operators import (
    OPERATORS,
    Arguments,
    Keywords,
    Operator,
    describe,
)
from inplace_magic.torch_compat.reentrancy import as_if_entered_without_mode
from inplace_magic.torch_compat.torch_api import C, unobserved
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.witness import Witness

_without_overrides = C.DisableTorchFunction
_other_modes = C._len_torch_dispatch_stack


class TracingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder
        self.witnesses: tuple[Witness, ...] = ()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo; the handler is hidden from it directly

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled functions would stay eager, even after the check

    def tell(self, news: Callable[..., object], *args: Any) -> None:
        """Calls `news(witness, *args)` for each witness."""
        for witness in self.witnesses:
            try:
                with unobserved():
                    news(witness, *args)
            except Exception as error:
                self.recorder.fail(error)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if types and not any(map(_has_own_handler, types)):
            types = ()  # the `detach` with which autograd saves a result lists any class
        recorder = self.recorder
        operator = begun = None
        try:
            frame: FrameType | None = sys._getframe(1)
        except ValueError:  # on one of autograd's own threads
            frame = None
        with _without_overrides():
            try:
                operator = OPERATORS.get(id(func)) or describe(func)
                if recorder.is_working:
                    begun = recorder.begin(operator, args, kwargs, frame)
            except Exception as error:
                recorder.fail(error)
            if operator is not None:
                if self.witnesses and operator.written:
                    self.tell(_announce_writes, operator, args, kwargs)
                # Without a mode this call would stay in C++, unseen by `__torch_function__`.
                if operator.is_aten and not (types or _other_modes()):
                    result = operator.run(args, kwargs)
                    if begun:
                        self._end(operator, args, kwargs, begun, result)
                    return result
        if operator is None:
            return func(*args, **kwargs)
        if operator.is_aten and not _other_modes():
            result = as_if_entered_without_mode(operator.run, args, kwargs)
        else:
            result = operator.run(args, kwargs)
        if begun:
            with _without_overrides():
                self._end(operator, args, kwargs, begun, result)
        return result

    def _end(
        self, operator: Operator, args: Arguments, kwargs: Keywords, begun: Any, result: Any
    ) -> None:
        try:
            self.recorder.end(operator, args, kwargs, begun, result)
        except Exception as error:
            self.recorder.fail(error)


def _has_own_handler(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not C._disabled_torch_dispatch_impl


def _announce_writes(
    witness: Witness, operator: Operator, args: Arguments, kwargs: Keywords
) -> None:
    for target in operator.targets(args, kwargs):
        witness.before_rebinding(target)
        if not operator.only_reshapes:
            witness.before_write(target, may_grow=operator.may_resize, is_sure=True)
