"""A copy at the right place: of the saved operand, of the saved result, or of an alias."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.faults import Fault
from inplace_magic.diagnose.names import Names, operation_name
from inplace_magic.diagnose.places import listed, listed_code
from inplace_magic.diagnose.views import view_chain, viewed_node
from inplace_magic.events import Save, Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import statement_in, torch_import
from inplace_magic.rewrite.edits import Candidate, CannotEdit, Edit
from inplace_magic.rewrite.liveness import is_needed, is_read_after
from inplace_magic.source import expressions

_COPYING_HOOKS = "with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):"


def copy_saved(fault: Fault, names: Names) -> Iterator[Candidate]:
    if not all(pair.stale.save for pair in fault.pairs):
        return
    writing = {visit for write in fault.writes for visit in write.visit.chain()}
    found: list[Edit] = []
    for save in fault.saves:
        site = save.visit.site
        # A write from inside the same call comes too early for a copy made around that call.
        if save.visit in writing and not (save.visit.detail and save.visit.detail.direct):
            return
        if not names.is_result(save):
            nodes = _operands(save, names)
        elif target := _saved_receiver(site):
            found += _through_copy(site, target)
            continue
        else:
            nodes = _result(save, fault, names)
        found += [edit for node in nodes for edit in edits.append(site.document, node, ".clone()")]
    savers = listed(list(dict.fromkeys(operation_name(save.node) for save in fault.saves)))
    if all(names.is_result(save) for save in fault.saves):
        yield Candidate(tuple(found), f"let {savers} keep its result, and go on with a copy")
    else:
        whose = "their" if " and " in savers else "its"
        yield Candidate(tuple(found), f"give {savers} {whose} own copy")


def _operands(save: Save, names: Names) -> list[ast.expr]:
    example = names.example(save)
    detail = example.visit.detail if example else None
    nodes = names.saved_operands(save)
    if example is None or detail is None or not nodes:
        raise CannotEdit
    target = expressions.write_target(example.visit.site.node)
    writes_it = any(write.memory == example.memory for write in detail.writes)
    returns_it = detail.result is not None and detail.result.memory == example.memory
    if target is None and (writes_it or returns_it):
        raise CannotEdit
    nodes = [node for node in nodes if node not in set(expressions.chain(target))]
    # The same line may also run with `None` or a number there, as for a first hidden state.
    runs = [run.values for run in names.trace.details(like=example.visit.site)]
    if not nodes or any(n in detail.values and n not in values for n in nodes for values in runs):
        raise CannotEdit
    return nodes


def needs_copying_back(fault: Fault, names: Names) -> bool:
    return any(names.is_result(save) and _saved_receiver(save.visit.site) for save in fault.saves)


def _saved_receiver(site: Site) -> ast.expr | None:
    """`x.relu_()` as a statement saves `x` itself."""
    target = expressions.receiver(site.node)
    if target is None or target is not expressions.write_target(site.node):
        return None
    is_statement = expressions.is_discarded(site.statement, site.node)
    return target if is_statement and not expressions.has_part(target, ast.Call) else None


def _through_copy(site: Site, target: ast.expr) -> list[Edit]:
    """Runs the operation on a copy and copies the result back, so that aliases still see it."""
    assert site.node is not None
    document = site.document
    copying_back = edits.surround(document, site.node, f"{document.segment(target)}.copy_(", ")")
    return [*copying_back, *edits.append(document, target, ".clone()")]


def _result(save: Save, fault: Fault, names: Names) -> list[ast.expr]:
    example = names.example(save)
    detail = example.visit.detail if example else None
    site = save.visit.site
    node = site.node
    if example is None or detail is None or not isinstance(node, ast.expr):
        raise CannotEdit
    if example.memory not in detail.born:  # an in-place operator saved what it had written
        write = next((w for w in detail.writes if w.memory == example.memory and w.scope), None)
        if write is None or expressions.is_discarded(site.statement, node) or is_needed(write):
            raise CannotEdit
    name = expressions.assigned_name(site.statement, node)
    scopes = [fault.failure.scope, *(write.scope for write in fault.writes if write.scope)]
    holders = {alias.path for scope in scopes for alias, _ in scope.aliases(save.memory)}
    if not detail.result_is_value and not (name and ast.unparse(name) in holders):
        raise CannotEdit  # the call may return a tuple or some other object
    return [node]


def copy_all_saved(fault: Fault) -> Iterator[Candidate]:
    """For a tensor that is saved inside a library, where no `.clone()` can be put."""
    saves, backward = fault.saves, fault.failure.backward
    if not all(pair.stale.save for pair in fault.pairs) or any(s.keeper != "node" for s in saves):
        return
    found = []
    for site in (save.visit.site for save in saves):
        document, statement = site.document, site.statement
        if statement is None or hasattr(statement, "body") or _runs_later(site):
            return
        if backward and statement_in([statement], backward.visit):
            return  # `trainer.fit()`: this would switch PyTorch's check off for all of training
        imports = torch_import(site, fault.failure.scope)
        found.append(edits.put_under(document, [statement], *imports, _COPYING_HOOKS))
    yield Candidate(
        tuple(found),
        "have autograd copy each tensor that it saves there",
        "Values stay the same, but the copies cost memory, those of weights too.",
        is_last_resort=True,
    )


def _runs_later(site: Site) -> bool:
    """Whether the saving expression may run outside a block that is put around its statement."""
    assert site.statement is not None
    is_deferred = site.function.endswith(("<lambda>", "<genexpr>"))
    return is_deferred or expressions.has_part(site.statement, ast.Yield, ast.YieldFrom, ast.Await)


def copy_alias(fault: Fault, names: Names) -> Iterator[Candidate]:
    """For `shown = image.detach().numpy(); shown -= shown.min()`, where a copy was meant."""
    found: list[Edit] = []
    spared: set[str] = set()
    is_read_again = False
    for write in fault.writes:
        if write.route == "numpy":
            visit = fault.failure.exported.get(write.memory)
        else:
            views = fault.failure.views.get(write.memory, [])
            chain = view_chain(views, write.identity, write.layout, write.time)
            visit = next((view.visit for view in chain if view.operation == "detach"), None)
        site = visit.site if visit else None
        if visit is None or site is None or not isinstance(site.statement, ast.Assign):
            return
        value = site.statement.value
        parts = list(expressions.chain(value))
        original = names.value(visit, parts[-1]) or next(
            (v for part in reversed(parts) if (v := names.value(visit, part))), None
        )
        is_activation = original and original.requires_grad and not original.is_parameter
        if not isinstance(site.node, ast.expr) or site.node not in parts or not is_activation:
            return
        if original is None or original.is_plain_leaf or viewed_node(site.node) is None:
            return
        found += edits.append(
            site.document, site.node, ".copy()" if write.route == "numpy" else ".clone()"
        )
        others = [n for n, t in fault.failure.scope.aliases(write.memory) if t.requires_grad]
        spared |= {name.path for name in others} | {ast.unparse(parts[-1])}
        sites = [level.site for level in write.visit.chain()]
        is_read_again |= any(
            is_read_after(s, path.partition(".")[0]) for s in sites for path in spared
        )
    if found:
        yield Candidate(
            tuple(found),
            "write to a copy, not to an alias",
            f"The write no longer reaches {listed_code(sorted(spared))}."
            + ("" if is_read_again else " Other values stay the same."),
            keeps_values=not is_read_again,
            is_other_choice=is_read_again,
            spares=frozenset(spared),
        )
