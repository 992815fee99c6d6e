"""The dispatch mode: runs each operator as if it were not there, and tells the recorder."""

from __future__ import annotations

import sys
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
from inplace_magic.torch_compat.torch_api import C
from inplace_magic.trace.recorder import Begun, Recorder

_without_overrides = C.DisableTorchFunction
_other_modes = C._len_torch_dispatch_stack


class TracingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo; the handler is hidden from it directly

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled functions would stay eager, even after the check

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operator = OPERATORS.get(id(func)) or self._describe(func)
        if operator is None:
            return func(*args, **kwargs)
        try:
            frame: FrameType | None = sys._getframe(1)
        except ValueError:  # on one of autograd's own threads
            frame = None
        # The `detach` with which autograd saves a result lists any class in `types`.
        has_subclass = types and any(map(_has_own_handler, types))
        with _without_overrides():
            begun = self.recorder.begin(operator, args, kwargs, frame)
            # Without a mode this call would stay in C++, unseen by `__torch_function__`.
            if operator.is_aten and not (has_subclass or _other_modes()):
                result = operator.run(args, kwargs)
                if begun:
                    self.recorder.end(operator, args, kwargs, begun, result)
                return result
        return self._run_through_python(operator, args, kwargs, begun)

    def _describe(self, func: Any) -> Operator | None:
        try:
            return describe(func)
        except Exception as error:
            self.recorder.fail(error)
            return None

    def _run_through_python(
        self, operator: Operator, args: Arguments, kwargs: Keywords, begun: Begun | None
    ) -> Any:
        """Run a custom operator, or one that a subclass or another mode will handle."""
        if operator.is_aten and not _other_modes():
            result = as_if_entered_without_mode(operator.run, args, kwargs)
        else:
            result = operator.run(args, kwargs)
        if begun:
            with _without_overrides():
                self.recorder.end(operator, args, kwargs, begun, result)
        return result


def _has_own_handler(tensor_class: Any) -> bool:
    return tensor_class.__torch_dispatch__ is not C._disabled_torch_dispatch_impl
