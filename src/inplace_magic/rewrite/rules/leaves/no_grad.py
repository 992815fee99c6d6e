"""An update or an initialisation changes a leaf for good, and is no part of any gradient."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TypeGuard

from inplace_magic.analysis.calls import written_by
from inplace_magic.model.objects import TensorObject
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import memories_of
from inplace_magic.rewrite.rules.leaves.leaf_writes import LeafWrite
from inplace_magic.rewrite.rules.leaves.origins import gradients_behind, leaves_behind, parts_behind
from inplace_magic.source import expressions
from inplace_magic.source.document import Document
from inplace_magic.source.expressions import start


@rule("put the write under `no_grad`")
def no_grad(case: Case) -> Iterator[Candidate]:
    """Put an update or an initialisation of a leaf under `no_grad`.

    Before:
        w.exp().sum().backward()
        w -= 0.1 * w.grad

    After:
        w.exp().sum().backward()
        with torch.no_grad():
            w -= 0.1 * w.grad
    """
    write = LeafWrite(case)
    is_leaf = write.target.is_parameter or case.bad_write.is_leaf
    is_plain_output = case.bad_write.kind == "out-argument" and not is_leaf
    if is_plain_output and not _is_running_value(write):
        raise Declined("a backward may need the graph of what this line computes", at=write.site)
    _require_only_write(write)
    _require_not_differentiated(write)
    is_meant = _is_update_or_start(write) and not (is_plain_output or write.is_filled_with_results)
    yield Candidate(
        _put_under_no_grad(write),
        "make the change under `torch.no_grad()`",
        Standing.READING if is_meant else Standing.CHOICE,
        "Values are as written; the change itself is not part of any gradient.",
        "if the tensor itself should change, and keep the change",
        stops_gradients=case.named(write.cut_off),
    )


def _is_running_value(write: LeafWrite) -> bool:
    """Say whether `out=` updates an older tensor from its own values, as a running average does."""
    call = write.site.node
    out = expressions.keyword(call, "out")
    if out is None or not isinstance(call, ast.Call):
        return False
    is_operand = ast.unparse(out.value) in map(ast.unparse, call.args)
    return is_operand and not (write.target.requires_grad or write.case.bad_write.origin)


def _require_only_write(write: LeafWrite) -> None:
    """Decline if the statement computes something else, which would lose its graph too."""
    site, library = write.site, write.case.bad_write.library
    if library and library.module:
        raise Declined(
            f"the write is inside the `{library.module.kind}` that this line calls, "
            "whose output would lose its gradient too",
            at=site,
        )
    match write.statement:
        # An example is `scale = s.clamp_(max=5).exp()`.
        case ast.Assign(value=value) if site.node in set(ast.walk(value)):
            if written_by(value, write.frame) is None:
                raise Declined(
                    "this line also computes a result, which would lose its gradient", at=site
                )
        case ast.Expr() | ast.AugAssign() | ast.Assign():
            pass
        case _:
            raise Declined("this line does more than make the write", at=site)


def _require_not_differentiated(write: LeafWrite) -> None:
    """Decline where `no_grad` would let the code run, but with a gradient that skips the write."""
    program = write.case.program
    if write.is_gradient_step:
        if not (write.is_trained_through and write.can_rebind and program.everything.accumulates):
            return
        mistake = "a later backward goes through this update"
    elif write.gives_result:
        mistake = "the code goes on with the result of this line"
    elif write.cut_off and write.can_rebind and not write.is_trained:
        mistake = f"this line fills {write.words} with results that a backward needs"
    else:
        return
    raise Declined(f"{mistake}, and under `no_grad` the gradient would skip it", at=write.site)


def _is_update_or_start(write: LeafWrite) -> bool:
    if write.is_gradient_step:
        return not (write.is_trained_through or write.is_inner_step)
    if write.is_in_forward or _is_simulated(write):
        return False
    if write.is_before_backward_in_loop:
        return not (write.can_rebind or _is_computed_by_learner(write))
    return not (_may_want_gradient_of_old_values(write) or _may_collect_outputs(write))


def _may_collect_outputs(write: LeafWrite) -> bool:
    """Say whether it stores a model's output, for a backward that a later cell may run."""
    case, parts = write.case, parts_behind(write.statement, write.frame)
    if write.is_trained or case.program.everything.runs_backward:
        return False
    calls = [part for part in parts if isinstance(part, ast.Call)]
    return bool(case.effects(calls, write.frame).forwards)


def _is_simulated(write: LeafWrite) -> bool:
    """Say whether a loop without a backward computes on from each of the leaf's values."""
    if not (write.site.loops and write.can_rebind):
        return False
    loop = write.site.loops[-1]
    if write.case.effects([loop], write.frame).runs_backward:
        return False
    others = (statement for statement in loop.body if statement not in write.writes_to_leaf)
    computed = (each.value for each in others if _computes(each, write))
    return any(write.may_be_leaf(node, write.frame) for node in expressions.walk(*computed))


def _computes(statement: ast.stmt, write: LeafWrite) -> TypeGuard[ast.Assign | ast.AugAssign]:
    """Taking a view of the leaf computes nothing, and nor does wrapping it as a parameter."""
    if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call):
        return write.target.memory not in memories_of(write.frame.resolve(statement.value))
    return isinstance(statement, ast.Assign | ast.AugAssign)


def _is_computed_by_learner(write: LeafWrite) -> bool:
    """Say whether a forward pass gave the written values, and not just other parameters."""
    if not write.learning_sources:
        return False
    statement, frame = write.statement, write.frame
    held = (value for part in parts_behind(statement, frame) for value in frame.resolve(part))
    has_graph = any(isinstance(value, TensorObject) and value.node for value in held)
    return has_graph or bool(write.case.effects([statement], frame).forwards)


def _may_want_gradient_of_old_values(write: LeafWrite) -> bool:
    # Apart from a shift, the gradient differs between the tensor before the write and after it.
    is_shift = all(
        isinstance(statement, ast.AugAssign) and isinstance(statement.op, ast.Add | ast.Sub)
        for statement in write.writes_to_leaf
    )
    is_differentiated = write.reads_old_values and write.case.program.everything.runs_backward
    is_wanted = is_differentiated or write.gradient_reader is not None
    return is_wanted and write.can_rebind and not (is_shift or write.is_trained)


def _put_under_no_grad(write: LeafWrite) -> list[Edit]:
    """Edit this write, and the later ones that PyTorch would refuse next."""
    document = write.site.document
    torch, imports = write.case.torch(write.frame)
    statements = {
        _with_own_lines(document, statement)
        for statement in write.refused_writes
        if statement is write.statement or _cuts_off_no_more(write, statement)
    }
    return [
        edits.put_under(document, run, *imports, f"with {torch}.no_grad():")
        for run in _adjacent_runs(document, statements)
    ]


def _cuts_off_no_more(write: LeafWrite, statement: ast.stmt) -> bool:
    """Say whether `no_grad` would cut off no more at `statement` than it does at the write."""
    case = write.case
    if any(gradients_behind(case, statement, write.frame)):
        return True
    learners = leaves_behind(case, statement, write.frame) & case.program.held
    spared = frozenset() if write.can_rebind else write.used_elsewhere
    return learners <= spared


def _with_own_lines(document: Document, statement: ast.stmt) -> ast.stmt:
    """Return the whole of `for p in parameters: p -= ...`, where that is on one line."""
    parent = document.parent(statement)
    if isinstance(parent, ast.For | ast.If) and parent.lineno == statement.lineno:
        return parent
    return statement


def _adjacent_runs(document: Document, statements: set[ast.stmt]) -> list[list[ast.stmt]]:
    runs: list[list[ast.stmt]] = []
    for statement in sorted(statements, key=start):
        block = document.block_of(statement)
        index = block.index(statement)
        if runs and index > 0 and runs[-1][-1] is block[index - 1]:
            runs[-1].append(statement)
        else:
            runs.append([statement])
    return runs
