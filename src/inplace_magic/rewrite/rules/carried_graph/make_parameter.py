"""What is computed from an `nn.Parameter` is no parameter, so a module does not register it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn

from inplace_magic.analysis.frames import Frame
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import without_retain_graph
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.carried_graph.attributes import attributes_holding, settings_of
from inplace_magic.words import listed_code


@rule("make the result itself the `nn.Parameter`")
def make_parameter(case: Case) -> Iterator[Candidate]:
    """Put `nn.Parameter` around the whole value, so that the module's optimizer gets it.

    Before:
        class Scaled(nn.Linear):
            def __init__(self):
                super().__init__(2, 2)
                self.scale = nn.Parameter(torch.zeros(2)).exp()
        layer = Scaled()
        layer_opt = torch.optim.SGD(layer.parameters(), lr=0.1)
        for i in range(3):
            (layer(x) * layer.scale).sum().backward()
            layer_opt.step()

    After:
        class Scaled(nn.Linear):
            def __init__(self):
                super().__init__(2, 2)
                self.scale = nn.Parameter(torch.zeros(2).exp())
        layer = Scaled()
        layer_opt = torch.optim.SGD(layer.parameters(), lr=0.1)
        for i in range(3):
            (layer(x) * layer.scale).sum().backward()
            layer_opt.step()
    """
    old = old_graph(case)
    found: list[Edit] = []
    for entry in old.entries:
        held = [(o, name) for o, name in attributes_holding(case, entry) if o.is_a(nn.Module)]
        settings = [setting for owner, name in held for setting in settings_of(owner, name)]
        if not settings:
            raise Declined("no line was found that keeps the result in a module")
        for setting in settings:
            frame = case.program.frame_of(setting.method)
            found += _parameter_outermost(setting.statement.value, frame)
    names = listed_code(old.names) or "it"
    yield Candidate(
        (*found, *without_retain_graph(case)),
        "put `nn.Parameter` around the whole value",
        Standing.CHOICE,
        "It starts at the same value, and `.parameters()` now lists it.",
        f"if {names} should be learned",
    )


def _parameter_outermost(value: ast.expr, frame: Frame) -> list[Edit]:
    calls = (node for node in ast.walk(value) if isinstance(node, ast.Call))
    match [call for call in calls if frame.refers_to(call.func, nn.Parameter)]:
        case [ast.Call(func, [inner, *_]) as call] if call is not value:
            document = frame.document
            (start, end), (left, right) = edits.span(document, value), edits.span(document, call)
            plain = document.text[start:left] + edits.as_atom(document, inner)
            plain += document.text[right:end]
            return [edits.replace(document, value, f"{document.segment(func)}({plain})")]
    raise Declined("this line does not compute with an `nn.Parameter` that it makes", at=value)
