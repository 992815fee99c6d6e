"""The dispatch mode: runs each operator as if it were not there, and tells the recorder."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from inplace_magic.trace.operators import OPERATORS, Arguments, Keywords, describe
from inplace_magic.trace.recorder import Recorder
from inplace_magic.trace.torch_api import C

_without_overrides = C.DisableTorchFunction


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
        operator = OPERATORS.get(id(func)) or describe(func)
        recorder = self.recorder
        begun = None
        if recorder.is_working:
            try:
                frame: FrameType | None = sys._getframe(1)
            except ValueError:  # on one of autograd's own threads
                frame = None
            try:
                with _without_overrides():
                    begun = recorder.begin(operator, args, kwargs, frame)
            except Exception as error:
                recorder.fail(error)
        result = operator.run(args, kwargs)
        if begun is not None:
            try:
                with _without_overrides():
                    recorder.end(operator, args, kwargs, begun, result)
            except Exception as error:
                recorder.fail(error)
        return result
