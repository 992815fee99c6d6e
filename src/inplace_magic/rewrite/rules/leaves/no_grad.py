"""Puts an update or an initialisation of a leaf under `no_grad`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.calls import written_by
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.leaves.leaf_writes import LeafWrite
from inplace_magic.source import expressions
from inplace_magic.source.document import Document
from inplace_magic.source.expressions import start


@rule("put the write under `no_grad`")
def no_grad(case: Case) -> Iterator[Candidate]:
    write = LeafWrite(case)
    is_leaf = write.target.is_parameter or case.bad_write.is_leaf
    is_plain_target = case.bad_write.kind == "out-argument" and not is_leaf
    # Such as a running average. Any other result is wanted with its graph.
    is_running_value = _is_operand(write) and not (
        write.target.requires_grad or case.bad_write.born
    )
    if is_plain_target and not is_running_value:
        raise Declined
    if case.bad_write.library and case.bad_write.library.module:
        raise Declined  # a layer's output would lose its graph too
    if _is_computed_with(write):
        raise Declined  # so would the rest of the statement
    is_meant = _is_update_or_start(write) and not (is_plain_target or write.is_filled_with_results)
    yield Candidate(
        _under_no_grad(case, write),
        "make the change under `torch.no_grad()`",
        Standing.READING if is_meant else Standing.CHOICE,
        "Values are as written; the change itself is not part of any gradient.",
        "if the tensor itself should change, and keep the change",
        case.named(write.cut_off),
    )


def _is_computed_with(write: LeafWrite) -> bool:
    """As in `scale = s.clamp_(max=5).exp()`."""
    match write.statement:
        case ast.Assign(value=value) if write.site.node in set(ast.walk(value)):
            return written_by(value, write.frame) is None
    return False


def _is_operand(write: LeafWrite) -> bool:
    out = expressions.keyword(write.site.node, "out")
    return out is not None and ast.unparse(out.value) in map(
        ast.unparse, getattr(write.site.node, "args", ())
    )


def _is_update_or_start(write: LeafWrite) -> bool:
    if write.is_gradient_step:
        return not (write.is_trained_through or write.is_inner_step)
    if write.is_in_forward or write.is_simulated:
        return False
    if write.is_before_backward_in_loop:
        return not (write.can_rebind or write.is_computed_from_learner)
    # Apart from a shift, the gradient differs between the tensor before the write and after it.
    changes = (getattr(each, "op", None) for each in write.companions(same_leaf=True))
    is_shift = all(isinstance(change, ast.Add | ast.Sub) for change in changes)
    is_trained = write.target.memory in write.case.program.trained or write.target.is_parameter
    return is_shift or is_trained or not write.has_read_gradient or not write.can_rebind


def _under_no_grad(case: Case, write: LeafWrite) -> list[Edit]:
    document = write.site.document
    name, imports = case.torch(write.frame)
    header = f"with {name}.no_grad():"
    if not isinstance(write.statement, ast.Expr | ast.AugAssign | ast.Assign):
        raise Declined
    statements = [
        s for s in write.companions(same_leaf=False) if s is write.statement or write.is_like(s)
    ]
    groups: list[list[ast.stmt]] = []
    for statement in sorted({_own_lines(document, s) for s in statements}, key=start):
        block = document.block_of(statement)
        follows = (
            bool(groups)
            and groups[-1][-1] in block
            and block.index(groups[-1][-1]) + 1 == block.index(statement)
        )
        groups[-1].append(statement) if follows else groups.append([statement])
    return [edits.put_under(document, group, *imports, header) for group in groups]


def _own_lines(document: Document, statement: ast.stmt) -> ast.stmt:
    """`for p in parameters: p -= ...` on one line goes under `no_grad` whole."""
    parent = document.parent(statement)
    is_inline = isinstance(parent, ast.For | ast.If) and parent.lineno == statement.lineno
    return parent if is_inline and isinstance(parent, ast.stmt) else statement
