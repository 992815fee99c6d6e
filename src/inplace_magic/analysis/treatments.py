"""What a call does with its arguments, and who else may hold its result."""

from __future__ import annotations

import ast
import functools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from torch import nn
from torch.autograd.function import FunctionCtx
from torch.utils import checkpoint

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.callees import (
    Callee,
    LayerCall,
    LibraryCall,
    Operation,
    UserCall,
    calling,
)
from inplace_magic.analysis.calls import is_backward, is_grad, written_by
from inplace_magic.analysis.frames import Frame
from inplace_magic.model.objects import Installed, Instance
from inplace_magic.source import expressions
from inplace_magic.source.names import parameters_of


@dataclass(frozen=True)
class Treatment:
    """What a call may do with one of its arguments."""

    writes: bool = False
    returns: bool = False  # it, or a view of it
    keeps: bool = False

    def __or__(self, other: Treatment) -> Treatment:
        return Treatment(
            self.writes or other.writes, self.returns or other.returns, self.keeps or other.keeps
        )


READS, ANYTHING = Treatment(), Treatment(True, True, True)


class Summary(Protocol):
    """Of one of the user's functions."""

    def of_parameter(self, name: str) -> Treatment: ...

    def returns_shared(self) -> bool: ...


class Treatments:
    def __init__(self, frame: Frame, summary: Callable[[Frame], Summary]) -> None:
        self._frame = frame
        self._summary = summary

    def of_argument(self, call: ast.Call, argument: ast.expr) -> Treatment:
        callees = self._frame.callees(call)
        found = [self._treatment(call, callee, argument) for callee in callees]
        for module in self._frame.resolve(call.func):
            if isinstance(module, Instance) and module.is_a(nn.Module):
                found.append(self._by_hooks(module, "_forward_pre_hooks", "_forward_hooks"))
        return functools.reduce(Treatment.__or__, found)

    def _treatment(
        self, call: ast.Call | None, callee: Callee, argument: ast.expr | None
    ) -> Treatment:
        match callee:
            case UserCall(frame, arguments):
                names = [name for name, given in arguments if given is argument]
                if argument is None:
                    names = [name for name in parameters_of(frame.body) if name not in frame.given]
                elif not names:  # the object whose method it is
                    names = parameters_of(frame.body)[:1] if frame.given else []
                return functools.reduce(
                    Treatment.__or__, map(self._summary(frame).of_parameter, names), READS
                )
            case Operation(name, operands):
                is_first = argument is None or (bool(operands) and argument is operands[0])
                target = written_by(call, self._frame)
                is_target = target is not None and (
                    target is argument or target in expressions.chain(argument)
                )
                is_hidden = name in torch_facts.WRITING_UNDECLARED and not is_first
                takes_several = name in (*torch_facts.EXPANDING_SEVERAL, "einsum")
                returns = torch_facts.may_return_argument(name) and (is_first or takes_several)
                if name.startswith("embedding") and call and not _has_max_norm(call):
                    is_hidden = False
                # After these, the tensor object itself has to stay the one that gets the gradient.
                is_watched = name in ("retain_grad", "register_hook")
                return Treatment(is_target or is_hidden, returns or is_target, is_watched)
            case LayerCall(module):
                return self._by_layer(module)
            case LibraryCall(name, owner, function):
                if (
                    is_backward(callee)
                    or is_grad(callee)
                    or (owner and values.is_a(owner, FunctionCtx))
                ):
                    return READS
                if function is checkpoint.checkpoint and call:
                    inner = self._frame.resolve(call.args[0]) if call.args else values.UNKNOWN
                    return self._by_any(inner)
                if torch_facts.only_reads(function):
                    return Treatment(
                        returns=function in torch_facts.REGROUPING and function is not sum
                    )
                if isinstance(owner, Instance) and owner.is_a(list, dict, set, deque):
                    return Treatment(
                        returns=True, keeps=call is None or argument in arguments_of(call)
                    )
                # Other installed code is judged by the run, which shows its writes and holders.
                return Treatment(
                    returns=True,
                    keeps=owner is not None and call is not None and argument in arguments_of(call),
                )
        return ANYTHING

    def _by_any(self, functions: Iterable[values.Value]) -> Treatment:
        callees = (callee for each in functions for callee in calling(self._frame, each, None))
        return functools.reduce(
            Treatment.__or__, (self._treatment(None, c, None) for c in callees), READS
        )

    def _by_hooks(self, module: Instance, *tables: str) -> Treatment:
        own = [
            hook
            for hook in values.hooks(module, *tables)
            if not isinstance(hook, Installed | Instance)
        ]
        found = self._by_any(own)
        return Treatment(found.writes, False, found.keeps)

    def _by_layer(self, module: Instance) -> Treatment:
        if not module.is_a(nn.Sequential):
            writes = torch_facts.is_in_place_layer(module)
            return Treatment(writes, torch_facts.layer_may_return_input(module))
        found = Treatment(returns=True)
        for child in module.items.values():
            own = self.by_module(child)
            found = Treatment(found.writes or own.writes, own.returns, found.keeps or own.keeps)
            if not own.returns:
                break
        return found

    def by_module(self, module: values.Value) -> Treatment:
        """What calling `module` does with its input."""
        if not isinstance(module, Instance):
            return ANYTHING
        return self._by_any([module]) | self._by_hooks(
            module, "_forward_pre_hooks", "_forward_hooks"
        )

    def shares_result(self, function: values.Value) -> bool:
        """Whether others than the arguments may hold what calling `function` returns."""
        if isinstance(function, Instance) and self._by_hooks(function, "_forward_hooks").keeps:
            return True
        return any(map(self.callee_shares, calling(self._frame, function, None)))

    def callee_shares(self, callee: Callee) -> bool:
        match callee:
            case UserCall(frame):
                return self._summary(frame).returns_shared()
            case LayerCall(module) if module.is_a(nn.Sequential):
                for child in reversed(module.items.values()):
                    own = self.by_module(child)
                    if self.shares_result(child) or (own.returns and own.keeps):
                        return True
                    if not own.returns:
                        break
                return False
            case LayerCall(module):
                inner = list(values.submodules(module))[1:]
                return any(self._by_hooks(part, "_forward_hooks").keeps for part in inner)
            case LibraryCall(owner=owner, function=function):
                is_known = (
                    torch_facts.only_reads(function)
                    or is_grad(callee)
                    or function is checkpoint.checkpoint
                )
                return owner is None and not is_known
        return callee is None


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _has_max_norm(call: ast.Call) -> bool:
    return len(call.args) > 3 or any(k.arg in ("max_norm", None) for k in call.keywords)
