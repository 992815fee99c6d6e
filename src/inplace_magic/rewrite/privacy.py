"""Tells whether any code would notice if a write went to a new tensor, in any caller."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence

from torch import nn

from inplace_magic.analysis import values
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.liveness import is_live
from inplace_magic.model.objects import Instance, UserFunction
from inplace_magic.model.timeline import Name, Site
from inplace_magic.rewrite.case import Case, Writing
from inplace_magic.rewrite.declined import Declined
from inplace_magic.source import expressions
from inplace_magic.source.names import Body, names_in, own_nodes, parameters_of


class Privacy:
    """A tensor is private to an expression if no other code reads it afterwards.

    `Aliasing` answers that within one function, and has to take an argument for the caller's. Here
    the callers are asked in turn, and so is the `nn.Sequential` that hands a module its input. The
    run is the second witness: it must have seen no holder of the memory but those found on the way.
    """

    def __init__(self, case: Case) -> None:
        self._case = case
        self._parameters: dict[tuple[Body, str], bool] = {}
        self._in_callers: set[str] = set()  # variables that hold an argument, but are done with it

    def is_private(self, node: ast.expr, frame: Frame) -> bool:
        return self._case.aliasing(frame).is_private(node, self._own(node, frame))

    def is_sole_holder(
        self,
        variable: ast.Name,
        statement: ast.stmt,
        frame: Frame,
        *,
        inclusive: bool = False,
        besides: Collection[str] = (),
    ) -> bool:
        """Tell whether only `variable` is used to reach its memory after `statement`."""
        holders = self._holders(variable, statement, frame)
        return holders is not None and not any(
            is_live(other, frame.body, statement, inclusive=inclusive)
            for other in holders - {variable.id, *besides}
        )

    def other_holders(self, writing: Writing, site: Site, *given: ast.expr) -> list[Name]:
        """Return the holders that the run saw, and that the code behind `given` does not show."""
        frame = self._case.frame(site)
        variables = (node for node in expressions.walk(*given) if isinstance(node, ast.Name))
        known = set[str]().union(
            *(
                self._holders(each, frame.document.statement_of(each), frame) or ()
                for each in variables
            )
        )
        others = []
        for name, _ in writing.scope.aliases(writing.memory) if writing.scope else ():
            is_of_this_frame = name.visible_from(site) and name.is_global != bool(site.function)
            is_of_callee = not name.is_global and name.level > site.level
            expected = known if is_of_this_frame else self._in_callers
            if not (is_of_callee or name.root in expected):
                others.append(name)
        return others

    def objection(self, writing: Writing, site: Site, target: ast.expr) -> Declined:
        """Return the reason to leave a write that others may rely on, with one that was seen."""
        seen = self.other_holders(writing, site)
        others = [name.code for name in seen if name.root not in names_in(target)]
        sharer = f"`{others[0]}` shares" if others else "other code may share"
        written = site.document.brief(target)
        return Declined(
            f"{sharer} the data of `{written}`, and would no longer see the write", at=site
        )

    def has_private_input(self, module: Instance) -> bool:
        uses = list(self.private_inputs(module))
        calls = self._case.aliasing(self._case.program.entries[0]).calls
        return bool(uses) and all(uses) and not calls.by_module(module).keeps

    def private_inputs(self, module: Instance) -> Iterator[bool]:
        """Yield, for each place that calls the module, whether nothing else can read its input."""
        for parent in self._case.program.modules_around.get(module, ()):
            if parent.is_a(nn.Sequential):
                children = list(parent.items.values())
                for index, child in enumerate(children):
                    if child is module:
                        yield self._is_private_after(children[:index], parent)
            elif parent.user_class is None and not parent.is_a(nn.ModuleList, nn.ModuleDict):
                yield False  # Installed code calls it.
        yield from self._private_inputs_of_calls(module)

    def _is_private_after(self, earlier: Sequence[values.Value], sequential: Instance) -> bool:
        """Tell whether the first children of a `Sequential` pass on a tensor that no one holds."""
        calls = self._case.aliasing(self._case.program.entries[0]).calls
        for child in reversed(earlier):
            treatment = calls.by_module(child)
            if calls.shares_result(child) or (treatment.returns and treatment.keeps):
                return False
            if not treatment.returns:
                return True
        return self.has_private_input(sequential)

    def _private_inputs_of_calls(self, module: Instance) -> list[bool]:
        private: dict[ast.Call, bool] = {}  # A function has a frame for each of its callers.
        for frame in self._case.program.frames:
            for call in own_nodes(*frame.statements):
                if isinstance(call, ast.Call) and module in frame.resolve(call.func):
                    is_private = bool(call.args) and self.is_given_away(call.args[0], call, frame)
                    private[call] = private.get(call, True) and is_private
        return list(private.values())

    def is_given_away(self, argument: ast.expr, call: ast.Call, frame: Frame) -> bool:
        """Tell whether the caller takes the result, and has no further use for the argument."""
        statement = frame.document.statement_of(call)
        if expressions.is_discarded(statement, call) or not self.is_private(argument, frame):
            return False
        for variable in (node for node in ast.walk(argument) if isinstance(node, ast.Name)):
            self._in_callers |= self._holders(variable, statement, frame) or set()
        return True

    def _holders(self, variable: ast.Name, statement: ast.stmt, frame: Frame) -> set[str] | None:
        own = self._own(variable, frame)
        return self._case.aliasing(frame).holders(variable.id, statement, own)

    def _own(self, node: ast.expr, frame: Frame) -> set[str]:
        """Return the parameters behind `node` that every caller gives away."""
        behind = self._case.aliasing(frame).parameters_behind(node)
        return {name for name in behind if self._is_own(name, frame)}

    def _is_own(self, parameter: str, frame: Frame) -> bool:
        key = (frame.body, parameter)
        if key not in self._parameters:
            self._parameters[key] = False  # for a function that leads back to itself
            uses = list(self._private_arguments(parameter, frame))
            self._parameters[key] = bool(uses) and all(uses)
        return self._parameters[key]

    def _private_arguments(self, parameter: str, frame: Frame) -> Iterator[bool]:
        body, program = frame.body, self._case.program
        if any(entry.body is body for entry in program.entries):
            yield False
        elif getattr(body, "name", "") != "forward":
            yield self._has_only_plain_calls(body)
        elif parameters_of(body)[1:2] == [parameter]:
            yield from map(self.has_private_input, self._modules_with(body))
        for call, caller, callee in program.callers(body):
            given = [argument for name, argument in callee.arguments if name == parameter]
            yield len(given) == 1 and self.is_given_away(given[0], call, caller)

    def _modules_with(self, forward: Body) -> Iterator[Instance]:
        """Yield the modules with this `forward`, if the program may call them."""
        frames = (frame for frame in self._case.program.frames if frame.body is forward)
        owners = values.union(frame.lookup(parameters_of(forward)[0]) for frame in frames)
        return (owner for owner in owners if isinstance(owner, Instance))

    def _has_only_plain_calls(self, body: Body) -> bool:
        """Tell whether each mention of a function is one of the calls that the program knows."""
        program, name = self._case.program, getattr(body, "name", None)
        known = {call.func for call, _, _ in program.callers(body)}
        entering = {call.func for call, _, entered in program.calls if entered.body is body}
        if not known or entering - known:  # Installed code calls it, as it does a hook.
            return False
        everything = self._case.surroundings.everything
        functions = [each.node for each in everything if isinstance(each, UserFunction)]
        entries = [statement for frame in program.entries for statement in frame.statements]
        return name is not None and all(
            node in known
            for node in expressions.walk(*functions, *entries)
            if name in (getattr(node, "id", None), getattr(node, "attr", None))
        )
