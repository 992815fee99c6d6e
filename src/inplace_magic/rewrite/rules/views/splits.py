"""A call of `chunk`, `split` or `unbind`, read through whatever name it is called by."""

from __future__ import annotations

import ast

from inplace_magic.analysis import torch_facts
from inplace_magic.analysis.callees import Operation
from inplace_magic.diagnose.findings.refused import restricting_view
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.source import expressions


class Split:
    def __init__(self, case: Case) -> None:
        view = restricting_view(case.bad_write)
        call = view.visit.site.node if view else None
        if view is None or not isinstance(call, ast.Call):
            raise Declined
        self.view, self.call, self.frame = view, call, case.frame(view.visit.site)
        match self.frame.callees(call):
            case [Operation(name, [whole, *rest])] if name in torch_facts.SPLITTING:
                self.kind, self.whole = name, whole
            case _:
                raise Declined
        others = [each.value for each in call.keywords if each.arg != "dim"]
        given = [*rest, *others]
        self.amount = None if name == "unbind" else next(iter(given), None)
        dim = expressions.keyword(call, "dim")
        self.dim = dim.value if dim else next(iter(rest[name != "unbind" :]), None)

    @property
    def is_unpacked(self) -> bool:
        """Then the number of parts is the same in every run that works."""
        parent = self.frame.document.parent(self.call)
        targets = parent.targets[0] if isinstance(parent, ast.Assign) else None
        return isinstance(targets, ast.Tuple) and not expressions.has_part(targets, ast.Starred)
