"""Makes a view with grad mode on, so that a write through it can be recorded."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis import torch_facts
from inplace_magic.analysis.bindings import bindings_of, own_nodes
from inplace_magic.analysis.callees import Operation
from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.kinds import without_grad
from inplace_magic.analysis.program import body_of
from inplace_magic.diagnose.findings.refused import restricting_view
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.rule import rule
from inplace_magic.rewrite.rules.copy.copying import protecting
from inplace_magic.rewrite.rules.out_of_place.rebinding import written_variable
from inplace_magic.source import expressions


@rule("make the view outside `no_grad`")
def view_with_grad(case: Case) -> Iterator[Candidate]:
    view = restricting_view(case.bad_write)
    if view is None:
        raise Declined
    site = view.visit.site
    frame, statement = case.frame(site), statement_of(site)
    match without_grad(statement, frame):
        case [switch] if isinstance(site.document.parent(switch), ast.FunctionDef):
            found = _without_decorator(frame, switch)
            site = case.bad_write.visit.site
            frame = case.frame(site)
            name: ast.expr | None = written_variable(site, frame)
            callers = (level.site for level in view.visit.chain())
            statement = next(
                (statement_of(c) for c in callers if body_of(c) is frame.body), statement
            )
        case [_] if isinstance(statement, ast.Assign) and _only_takes_views(
            [statement.value], frame
        ):
            found, name = _after_block(case, frame, statement), statement.targets[0]
        case _:
            raise Declined
    found += protecting(case, case.bad_write.saves, copies_back=True)
    summary = "make the view with grad mode on, so that the write is recorded"
    # Whatever else uses the view gets a gradient through it now.
    uses = [
        n
        for n in own_nodes(*frame.statements)
        if name and isinstance(n, ast.Name) and n.id == ast.unparse(name)
    ]
    others = {site.document.statement_of(n) for n in uses} - {
        statement,
        case.bad_write.visit.site.statement,
    }
    if others and view.source.requires_grad:
        when = "if the whole tensor should see the write"
        yield Candidate(
            found, summary, Standing.CHOICE, "Gradients now flow through the view.", when
        )
    else:
        yield Candidate(found, summary, Standing.SAME_VALUES)


def _only_takes_views(results: list[ast.expr], frame: Frame) -> bool:
    for part in (part for result in results for part in expressions.chain(result)):
        if isinstance(part, ast.Call):
            callees = frame.callees(part)
            if not all(
                isinstance(c, Operation) and torch_facts.may_return_argument(c.name)
                for c in callees
            ):
                return False
        elif not isinstance(part, ast.Name | ast.Attribute | ast.Subscript):
            return False
    return True


def _without_decorator(frame: Frame, decorator: ast.expr) -> list[Edit]:
    match [s for s in frame.statements if not isinstance(getattr(s, "value", None), ast.Constant)]:
        case [*_, ast.Return(ast.expr() as result)] if _only_takes_views([result], frame):
            root = list(expressions.chain(result))[-1]
            if getattr(root, "id", "") not in bindings_of(frame.body):
                document = frame.document
                line = document.typed_line(decorator.lineno)
                return [
                    Edit(document, document.line_start(line), document.line_start(line + 1), "")
                ]
    raise Declined


def _after_block(case: Case, frame: Frame, statement: ast.Assign) -> list[Edit]:
    document = frame.document
    context = document.parent(statement)
    if not isinstance(context, ast.With) or len(context.items) > 1:
        raise Declined
    later = context.body[context.body.index(statement) + 1 :]
    bound, read = expressions.names_bound(statement), expressions.names_read(statement)
    if (
        expressions.names_bound(*later) & (bound | read)
        or bound & read
        or case.effects([statement], frame).draws
    ):
        raise Declined
    text = edits.reindent(document, [statement], edits.indentation(document, context))
    if len(context.body) == 1:
        return [Edit(document, *edits.line_range(document, context), text)]
    found = [edits.insert_lines_after(document, context, text)]
    return (
        found
        if expressions.names_read(*later) & bound
        else [*edits.delete(document, [statement]), *found]
    )
