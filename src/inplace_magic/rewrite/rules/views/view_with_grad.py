"""Autograd can record a write through a view only if the view was made with grad mode on."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis import torch_facts
from inplace_magic.analysis.dispatch import Operation
from inplace_magic.analysis.frames import Callee, Frame
from inplace_magic.analysis.program import body_of
from inplace_magic.analysis.tensor_properties import without_grad
from inplace_magic.model.timeline import View
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import protect_saves
from inplace_magic.rewrite.rules.copy.costs import bytes_to_protect
from inplace_magic.rewrite.rules.out_of_place.rebinding import written_variable
from inplace_magic.rewrite.rules.views.splits import unwritable_view
from inplace_magic.source import expressions
from inplace_magic.source.names import bindings_of, names_bound, names_in, names_read, own_nodes
from inplace_magic.words import listed_code


@rule("make the view outside `no_grad`")
def view_with_grad(case: Case) -> Iterator[Candidate]:
    """Make the view outside `no_grad`, so that the write through it can be recorded.

    Before:
        y = w * 2
        with torch.no_grad():
            head = y[:2]
        head += 1

    After:
        y = w * 2
        head = y[:2]
        head += 1
    """
    view = unwritable_view(case)
    site = view.visit.site
    frame, statement = case.frame(site), statement_of(site)
    match without_grad(statement, frame):
        case []:
            raise Declined("no `no_grad` was found directly around this line", at=site)
        case [switch] if isinstance(site.document.parent(switch), ast.FunctionDef):
            found = [_removing_decorator(frame, switch)]
            has_other_uses = _is_used_around_write(case, view)
        case [_] if isinstance(statement, ast.Assign) and _only_takes_views(statement.value, frame):
            found = _moving_below_block(case, frame, statement)
            has_other_uses = _has_other_uses(case, frame, statement.targets[0], statement)
        case [_]:
            raise Declined("this line may do more than give a view a name", at=site)
        case _:
            raise Declined("gradients are switched more than once around this line", at=site)
    found += protect_saves(case, case.bad_write.saves, copies_back=True)
    summary = "make the view outside `no_grad`, so that the gradient can follow the write"
    size = bytes_to_protect(case, case.bad_write.saves) or None
    if has_other_uses and view.source.requires_grad:
        effect = "Gradients now flow through the view."
        when = "if the whole tensor should see the write"
        yield Candidate(found, summary, Standing.CHOICE, effect, when, copied_bytes=size)
    else:
        yield Candidate(found, summary, Standing.SAME_VALUES, copied_bytes=size)


def _is_used_around_write(case: Case, view: View) -> bool:
    """Tell whether the writing function has other uses for a view that a helper returned."""
    site = case.bad_write.visit.site
    frame = case.frame(site)
    variable = written_variable(site, frame)
    callers = (level.site for level in view.visit.chain())
    making = next((caller for caller in callers if body_of(caller) is frame.body), view.visit.site)
    statement = statement_of(making)
    return variable is not None and _has_other_uses(case, frame, variable, statement)


def _has_other_uses(case: Case, frame: Frame, variable: ast.expr, making: ast.stmt) -> bool:
    """Tell whether `variable` appears anywhere but where the view is made and written."""
    name = ast.unparse(variable)
    nodes = own_nodes(*frame.statements)
    uses = (node for node in nodes if isinstance(node, ast.Name) and node.id == name)
    expected = (making, case.bad_write.visit.site.statement)
    return any(frame.document.statement_of(use) not in expected for use in uses)


def _only_takes_views(result: ast.expr, frame: Frame) -> bool:
    for part in expressions.chain(result):
        if isinstance(part, ast.Call):
            if not all(map(_may_give_view, frame.callees(part))):
                return False
        elif not isinstance(part, ast.Name | ast.Attribute | ast.Subscript):
            return False
    return True


def _may_give_view(callee: Callee) -> bool:
    return isinstance(callee, Operation) and torch_facts.may_return_argument(callee.name)


def _removing_decorator(frame: Frame, decorator: ast.expr) -> Edit:
    """Remove `@torch.no_grad()` from a function that returns a view of a tensor from outside."""
    code = [s for s in frame.statements if not isinstance(getattr(s, "value", None), ast.Constant)]
    match code:
        case [*_, ast.Return(ast.expr() as result)] if _only_takes_views(result, frame):
            *_, root = expressions.chain(result)
        case _:
            raise Declined("this function may do more than return a view", at=decorator)
    if isinstance(root, ast.Name) and root.id in bindings_of(frame.body):
        reason = f"this function assigns `{root.id}` itself, and may need `no_grad` for that"
        raise Declined(reason, at=decorator)
    document = frame.document
    line = document.typed_line(decorator.lineno)
    return Edit(document, document.line_start(line), document.line_start(line + 1), "")


def _moving_below_block(case: Case, frame: Frame, statement: ast.Assign) -> list[Edit]:
    """Move `statement` below its `with` block, or repeat it there if the block needs it too."""
    document = frame.document
    block = document.parent(statement)
    if not isinstance(block, ast.With):
        raise Declined("this line is not directly under the `with` line", at=statement)
    if len(block.items) > 1:
        raise Declined("this `with` does more than switch gradients off", at=block)
    later = block.body[block.body.index(statement) + 1 :]
    _require_same_view_below(case, frame, statement, later)
    text = edits.reindent(document, [statement], edits.indentation(document, block))
    if len(block.body) == 1:
        return [Edit(document, *edits.line_range(document, block), text)]
    inserting = edits.insert_lines_after(document, block, text)
    if names_read(*later) & names_bound(statement):
        return [inserting]
    return [*edits.delete(document, [statement]), inserting]


def _require_same_view_below(
    case: Case, frame: Frame, statement: ast.Assign, later: list[ast.stmt]
) -> None:
    for other in later:
        if assigned := names_bound(other) & names_in(statement):
            reason = f"this line assigns {listed_code(sorted(assigned))} after the view is made"
            raise Declined(reason, at=other)
    if replaced := names_bound(statement) & names_read(statement):
        reason = f"this line both reads and replaces {listed_code(sorted(replaced))}"
        raise Declined(reason, at=statement)
    if case.effects([statement], frame).draws:
        raise Declined("this line may draw random numbers", at=statement)
