"""Makes the tensor under `no_grad`, which gives the same values in a tensor that may be written."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from inplace_magic.analysis.kinds import without_grad
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.rule import rule


@rule("use `no_grad` instead of `inference_mode`")
def leave_inference_mode(case: Case) -> Iterator[Candidate]:
    born = case.bad_write.born
    switches = [
        (switch, case.frame(level.site))
        for level in (born.chain() if born else ())
        for switch in without_grad(
            level.site.node or statement_of(level.site), case.frame(level.site)
        )
    ] or [
        (switch, frame)
        for frame in case.program.top_levels(case.diagnosis.documents())
        for node in ast.walk(frame.document.tree)
        for switch in [
            *getattr(node, "decorator_list", ()),
            *([node.context_expr] if isinstance(node, ast.withitem) else ()),
        ]
    ]
    found = []
    for switch, frame in switches:
        if frame.refers_to(getattr(switch, "func", switch), torch.inference_mode):
            name, imports = case.torch(frame)
            if imports or getattr(switch, "args", None) or getattr(switch, "keywords", None):
                raise Declined
            found.append(edits.replace(frame.document, switch, f"{name}.no_grad()"))
    if not found or len({edit.document for edit in found}) > 1:
        raise Declined
    # Code that trains may need the block's other tensors too. One in an earlier cell runs again.
    is_best = born is not None and case.program.everything.runs_backward
    summary = "use `no_grad` instead of `inference_mode`"
    yield Candidate(found, summary, Standing.SAME_VALUES, is_last_resort=not is_best)
