"""`no_grad` gives the same values as `inference_mode`, in tensors that stay ordinary."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.tensor_properties import without_grad
from inplace_magic.model.timeline import Visit
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule


@rule("use `no_grad` instead of `inference_mode`")
def leave_inference_mode(case: Case) -> Iterator[Candidate]:
    """Make the tensor under `no_grad`, so that it may be written to and saved for backward.

    Before:
        with torch.inference_mode():
            y = model(x)
        y += 1

    After:
        with torch.no_grad():
            y = model(x)
        y += 1
    """
    origin = case.bad_write.origin
    switches = list(_switches_around(case, origin)) if origin else []
    found = [
        _as_no_grad(case, switch, frame)
        for switch, frame in switches or _every_with_and_decorator(case)
        if frame.refers_to(getattr(switch, "func", switch), torch.inference_mode)
    ]
    if not found:
        raise Declined("the `inference_mode` that made the tensor was not found in your code")
    if len({edit.document for edit in found}) > 1:
        raise Declined("`inference_mode` is used in more than one cell or file")
    # Code that trains may need the block's other tensors too, so there this is the best fix.
    # It is not if the tensor was made before the check, because that code has to run again.
    is_best = origin is not None and case.program.everything.runs_backward
    summary = "use `no_grad` instead of `inference_mode`"
    yield Candidate(found, summary, Standing.SAME_VALUES, is_last_resort=not is_best)


def _switches_around(case: Case, visit: Visit) -> Iterator[tuple[ast.expr, Frame]]:
    """Yield the `with` items and decorators that turned grad mode off for `visit`."""
    for level in visit.chain():
        frame = case.frame(level.site)
        for switch in without_grad(level.site.node or statement_of(level.site), frame):
            yield switch, frame


def _every_with_and_decorator(case: Case) -> Iterator[tuple[ast.expr, Frame]]:
    for frame in case.program.top_levels(case.diagnosis.documents()):
        for node in ast.walk(frame.document.tree):
            if isinstance(node, ast.withitem):
                yield node.context_expr, frame
            for decorator in getattr(node, "decorator_list", ()):
                yield decorator, frame


def _as_no_grad(case: Case, switch: ast.expr, frame: Frame) -> Edit:
    if isinstance(switch, ast.Call) and (switch.args or switch.keywords):
        raise Declined("`inference_mode` is given an argument, which may turn it off", at=switch)
    name, imports = case.torch(frame)
    if imports:
        raise Declined("`torch` itself does not seem to be imported for this line", at=switch)
    return edits.replace(frame.document, switch, f"{name}.no_grad()")
