"""`w = w / w.norm()` replaces a trained leaf by a result. In place, under `no_grad`, it stays."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.places import listed_code
from inplace_magic.model.objects import (
    TensorObject,
    leaves_below,
)
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.old_graph import (
    old_graph,
)
from inplace_magic.rewrite.rule import rule
from inplace_magic.source import expressions


@rule("update the parameter in place, under `no_grad`")
def update_in_place(case: Case) -> Iterator[Candidate]:
    old = old_graph(case)
    found, names = [], []
    for entry in old.entries:
        site = entry.made.site if entry.made else None
        match site.statement if site else None:
            case ast.Assign([ast.Name(name)], value) as statement if (
                site and name in expressions.names_read(value)
            ):
                frame = case.frame(site)
            case _:
                raise Declined
        now = frame.current(ast.Name(name))
        own = leaves_below([entry]) & case.program.held
        shapes = {t.info.layout.shape for t in case.program.tensors if t.info.memory in own}
        if len(own) != 1 or not isinstance(now, TensorObject) or shapes != {now.info.layout.shape}:
            raise Declined
        # The leaf lives on only in the optimizer: its name has moved to the result.
        if any(t.memory in own for _, t in case.scope.tensors):
            raise Declined
        document, (module, imports) = site.document, case.torch(frame)
        indent, step = edits.indentation(document, statement), edits.indent_step(document)
        lines = [
            *imports,
            f"with {module}.no_grad():",
            f"{step}{name}.copy_({document.brief(value)})",
        ]
        edits.line_range(document, statement)
        found.append(edits.replace(document, statement, (document.newline + indent).join(lines)))
        names.append(name)
    yield Candidate(
        found,
        f"change {listed_code(names)} in place, under `no_grad`",
        Standing.CHOICE,
        "This changes the computation: the optimizer's parameter itself gets the new values.",
        f"if {listed_code(names)} should remain the parameter that the optimizer trains",
    )
