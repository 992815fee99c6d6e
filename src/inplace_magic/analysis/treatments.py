"""What a call does with its arguments, and who else may hold its result."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from torch import nn
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import checkpoint

from inplace_magic.analysis import torch_facts, values
from inplace_magic.analysis.calls import is_backward, is_grad, written_by
from inplace_magic.analysis.dispatch import LayerCall, LibraryCall, Operation
from inplace_magic.analysis.evidence import Evidence
from inplace_magic.analysis.frames import Callee, Frame, UserCall
from inplace_magic.analysis.values import Value
from inplace_magic.model.objects import Installed, Instance
from inplace_magic.model.timeline import Detail
from inplace_magic.source import expressions
from inplace_magic.source.expressions import arguments_of as arguments_of
from inplace_magic.source.names import parameters_of


@dataclass(frozen=True)
class Treatment:
    """A treatment is what a call may do with one of its arguments."""

    writes: bool = False
    returns: bool = False  # the argument, or a view of it
    keeps: bool = False


READS, ANYTHING = Treatment(), Treatment(writes=True, returns=True, keeps=True)


def _any_of(treatments: Iterable[Treatment]) -> Treatment:
    found = list(treatments)
    return Treatment(
        writes=any(each.writes for each in found),
        returns=any(each.returns for each in found),
        keeps=any(each.keeps for each in found),
    )


class Summary(Protocol):
    """A summary tells a caller what one of the user's functions does with memory."""

    def of_parameter(self, name: str) -> Treatment: ...

    def returns_shared(self) -> bool: ...


class Treatments:
    """Judges the calls of one frame. `summary` answers for the user's own functions.

    Where installed code is the caller, as it is of a hook, there is no `call` and no `argument`.
    The treatment is then that of whatever it passes.
    """

    def __init__(
        self, frame: Frame, summary: Callable[[Frame], Summary], evidence: Evidence
    ) -> None:
        self._frame = frame
        self._summary = summary
        self._evidence = evidence

    def of_argument(self, call: ast.Call, argument: ast.expr) -> Treatment:
        """Return what `call` does with `argument`, which may be the object before the dot."""
        found = [self._by_callee(callee, call, argument) for callee in self._frame.callees(call)]
        for module in self._frame.resolve(call.func):
            if isinstance(module, Instance) and module.is_a(nn.Module):
                found.append(self._by_hooks(values.hooks(module)))
        return _any_of(found)

    def by_module(self, module: Value) -> Treatment:
        """Return what calling `module` does with its input."""
        if not isinstance(module, Instance):
            return ANYTHING
        return _any_of([self._by_functions([module]), self._by_hooks(values.hooks(module))])

    def _by_callee(
        self, callee: Callee, call: ast.Call | None = None, argument: ast.expr | None = None
    ) -> Treatment:
        match callee:
            case UserCall(frame):
                parameters = _receiving(callee, argument)
                return _any_of(map(self._summary(frame).of_parameter, parameters))
            case Operation():
                return self._by_operation(callee, call, argument)
            case LayerCall(module):
                return self._by_layer(module)
            case LibraryCall(function=function) if function is checkpoint and call:
                wrapped = self._frame.resolve(call.args[0]) if call.args else values.UNKNOWN
                return self._by_functions(wrapped)
            case LibraryCall(owner=values.StandIn() as model) if model.is_a(nn.Module):
                pass  # The layers of a model that is gone, or yet to be made, are not known.
            case LibraryCall():
                return _by_library(callee, call, argument)
        return self._as_seen(call)

    def _as_seen(self, call: ast.Call | None) -> Treatment:
        """Judge an unresolved call by the run, if that shows it to be one of PyTorch's own."""
        runs = self._installed_runs(call)
        if not (runs and all(run.result_is_value for run in runs)):
            return ANYTHING
        writes = any(write.memory not in run.born for run in runs for write in run.writes)
        return Treatment(writes, returns=not all(map(_made_result, runs)))

    def _installed_runs(self, call: ast.Call | None) -> list[Detail]:
        """Return the recorded runs of a call, unless it led into the user's own code."""
        if call is None or self._evidence.sites_under(call):
            return []
        return list(self._evidence.details_at(call))

    def _by_operation(
        self, operation: Operation, call: ast.Call | None, argument: ast.expr | None
    ) -> Treatment:
        name = operation.name
        is_first = argument is None or argument in operation.operands[:1]
        target = written_by(call, self._frame)
        is_written = target is not None and target in expressions.chain(argument)
        is_rearranged = name == "einsum" and _count_operands(call) < 2
        takes_several = name in torch_facts.EXPANDING_SEVERAL or is_rearranged
        is_passed_on = torch_facts.may_return_argument(name) and (is_first or takes_several)
        return Treatment(
            writes=is_written or (not is_first and _writes_undeclared(name, call)),
            returns=is_written or is_passed_on,
            # After these, the tensor object itself has to stay the one that gets the gradient.
            keeps=name in ("retain_grad", "register_hook"),
        )

    def _by_layer(self, layer: Instance) -> Treatment:
        if not layer.is_a(nn.Sequential):
            writes = torch_facts.is_in_place_layer(layer)
            return Treatment(writes, returns=torch_facts.layer_may_return_input(layer))
        found = Treatment(returns=True)
        for child in layer.items.values():
            own = self.by_module(child)
            found = Treatment(found.writes or own.writes, own.returns, found.keeps or own.keeps)
            if not own.returns:  # later children never see the input
                break
        return found

    def _by_functions(self, functions: Iterable[Value]) -> Treatment:
        callees = (callee for each in functions for callee in self._frame.calling(each))
        return _any_of(map(self._by_callee, callees))

    def _by_hooks(self, hooks: list[Value]) -> Treatment:
        own = [hook for hook in hooks if not isinstance(hook, Installed | Instance)]
        found = self._by_functions(own)
        return Treatment(writes=found.writes, keeps=found.keeps)

    def shares_result(self, function: Value) -> bool:
        """Tell whether anything but the arguments may hold what calling `function` returns."""
        if isinstance(function, Instance) and self._hooks_keep_result(function):
            return True
        return any(map(self.callee_shares, self._frame.calling(function)))

    def callee_shares(self, callee: Callee, call: ast.Call | None = None) -> bool:
        """Tell whether anything but the arguments may hold what `callee` returns."""
        match callee:
            case UserCall(frame):
                return self._summary(frame).returns_shared()
            case LayerCall(module) if module.is_a(nn.Sequential):
                return self._sequence_shares(module)
            case LayerCall(module):
                _, *inner = values.submodules(module)
                return any(map(self._hooks_keep_result, inner))
            case LibraryCall(owner=None, function=function):
                is_known = torch_facts.only_reads(function) or function is checkpoint
                runs = self._installed_runs(call)
                was_computed = bool(runs) and all(run.result for run in runs)
                return not (is_known or is_grad(callee) or was_computed)
        return callee is None and self._as_seen(call).keeps

    def _sequence_shares(self, sequence: Instance) -> bool:
        for child in reversed(sequence.items.values()):
            own = self.by_module(child)
            if self.shares_result(child) or (own.returns and own.keeps):
                return True
            if not own.returns:  # earlier children never see the result
                break
        return False

    def _hooks_keep_result(self, module: Instance) -> bool:
        return self._by_hooks(values.hooks(module, ["_forward_hooks"])).keeps


def _made_result(run: Detail) -> bool:
    return run.result is not None and run.result.memory in run.born


def _receiving(callee: UserCall, argument: ast.expr | None) -> list[str]:
    """Return the parameters that may receive `argument`."""
    frame = callee.frame
    if argument is None:
        return [name for name in parameters_of(frame.body) if name not in frame.given]
    if names := [name for name, given in callee.arguments if given is argument]:
        return names
    return parameters_of(frame.body)[:1] if frame.given else []  # it is the method's object


def _by_library(callee: LibraryCall, call: ast.Call | None, argument: ast.expr | None) -> Treatment:
    owner, function = callee.owner, callee.function
    if is_backward(callee) or is_grad(callee) or values.is_a(owner, FunctionCtx):
        return READS
    if torch_facts.only_reads(function):
        return Treatment(returns=function in torch_facts.REGROUPING and function is not sum)
    if call is None:
        return Treatment(returns=True, keeps=values.is_a(owner, *values.CONTAINERS))
    # An object may keep what its method is given. The run shows what else installed code does.
    return Treatment(returns=True, keeps=owner is not None and argument in arguments_of(call))


def _count_operands(call: ast.Call | None) -> int:
    """Count what the equation of an `einsum` takes, or return 0 if it is not spelled out."""
    match call:
        case ast.Call(args=[ast.Constant(str(equation)), *_]):
            return equation.count(",") + 1
    return 0


def _writes_undeclared(name: str, call: ast.Call | None) -> bool:
    if name.startswith("embedding") and call and not _may_have_max_norm(call):
        return False
    return name in torch_facts.WRITING_UNDECLARED


def _may_have_max_norm(call: ast.Call) -> bool:
    return len(call.args) > 3 or any(k.arg in ("max_norm", None) for k in call.keywords)
