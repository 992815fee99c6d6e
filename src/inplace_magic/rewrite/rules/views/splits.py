"""Reads a call of `chunk`, `split` or `unbind`, by whatever name it is called."""

from __future__ import annotations

import ast

from inplace_magic.analysis import torch_facts
from inplace_magic.analysis.dispatch import Operation
from inplace_magic.diagnose.targets import restricting_view
from inplace_magic.model.timeline import View
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.source import expressions


def unwritable_view(case: Case) -> View:
    """Return the view that is the reason why PyTorch forbids the write."""
    view = restricting_view(case.bad_write)
    if view is None:
        raise Declined("the line that made the view was not seen")
    return view


class Split:
    """A split is the call that made the part which the user's code writes to.

    `whole` is the tensor that is split, `amount` gives the number of chunks or the sizes, and `dim`
    is the dimension. The last two are None where the call does not pass them.
    """

    def __init__(self, case: Case) -> None:
        self.view = unwritable_view(case)
        site = self.view.visit.site
        self.frame = case.frame(site)
        not_a_split = Declined("this line does not call `chunk`, `split` or `unbind` itself", site)
        if not isinstance(site.node, ast.Call):
            raise not_a_split
        self.call = site.node
        match self.frame.callees(self.call):
            case [Operation(name, [whole, *rest])] if name in torch_facts.SPLITTING:
                self.function, self.whole = name, whole
            case _:
                raise not_a_split

        positional = iter(rest)
        named = (each.value for each in self.call.keywords if each.arg != "dim")
        self.amount = None if name == "unbind" else next(positional, next(named, None))
        dim = expressions.keyword(self.call, "dim")
        self.dim = dim.value if dim else next(positional, None)

    @property
    def is_unpacked(self) -> bool:
        """True for `a, b = ...`, where the number of parts is the same in every run that works."""
        parent = self.frame.document.parent(self.call)
        targets = parent.targets[0] if isinstance(parent, ast.Assign) else None
        return isinstance(targets, ast.Tuple) and not expressions.has_part(targets, ast.Starred)
