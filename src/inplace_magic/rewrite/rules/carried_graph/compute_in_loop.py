"""A result that is computed before the loop may be meant to follow the parameters."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.analysis.frames import Frame
from inplace_magic.analysis.program import body_of
from inplace_magic.model.objects import TensorObject, nodes_below
from inplace_magic.model.timeline import Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.backward_calls import without_retain_graph
from inplace_magic.rewrite.blocks import around, statement_in
from inplace_magic.rewrite.candidate import Candidate, Standing
from inplace_magic.rewrite.case import Case, statement_of
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.rewrite.old_graph import OldGraph, old_graph
from inplace_magic.rewrite.rule import rule
from inplace_magic.source import expressions
from inplace_magic.source.document import Document, Loop
from inplace_magic.source.expressions import start
from inplace_magic.source.names import (
    free_names,
    is_store,
    loads,
    names_bound,
    names_in,
    names_read,
)
from inplace_magic.words import listed_code

# A statement that uses one of these may take only values or sizes from a result.
_CUTTING = ("detach", "item", "data", "shape", "size")

Repeated = Loop | ast.FunctionDef  # A function is repeated by installed code, as by L-BFGS.


@rule("move the computation into the loop")
def compute_in_loop(case: Case) -> Iterator[Candidate]:
    """Move into the loop the statements that compute a result once before it.

    Before:
        scale = w.exp()
        for i in range(3):
            (scale * w).sum().backward()
            w_opt.step()

    After:
        for i in range(3):
            scale = w.exp()
            (scale * w).sum().backward()
            w_opt.step()
    """
    old = old_graph(case)
    loop, site = _repeated_after_result(old)
    frame = case.frame(site)
    before = _statements_before(loop, site)
    moved = _statements_to_move(old, before, loop)
    indent = edits.indentation(site.document, loop.body[0])
    from_cells = _assignments_in_earlier_cells(old, before)
    _require_no_clash([statement for _, statement in from_cells], loop, site.document)
    copied = "".join(edits.reindent(cell, [statement], indent) for cell, statement in from_cells)
    if not (moved or copied):
        raise Declined("the lines that compute the result were not found before the loop")
    _require_repeatable(case, moved, loop, frame)
    names = listed_code(old.names) or "it"
    yield Candidate(
        (*_move_into(case, loop, frame, copied, moved, before), *without_retain_graph(case)),
        f"compute {names} in each iteration",
        Standing.CHOICE,
        "Each iteration uses the parameters as they are then.",
        f"if {old.learners} should learn through {names}",
    )


def _repeated_after_result(old: OldGraph) -> tuple[Repeated, Site]:
    """Return the loop or the closure, and a site in the function that holds it."""
    loop, site = (old.loop, old.level.site) if old.loop else _closure(old)
    for made in (entry.made for entry in old.entries if entry.made):
        if statement_in(loop.body, made):
            raise Declined("this line already computes the result inside the loop", made.site)
    return loop, site


def _closure(old: OldGraph) -> tuple[Repeated, Site]:
    function, caller = body_of(old.level.site), old.level.site.caller
    is_beside_its_caller = caller and caller.document.scope_of(function) is body_of(caller)
    if isinstance(function, ast.FunctionDef) and caller and is_beside_its_caller:
        return function, caller
    raise Declined("no `for` or `while` block of yours was seen to repeat the backward")


def _statements_before(loop: Repeated, site: Site) -> list[ast.stmt]:
    """Return the statements of the same function that lead up to `loop`, in order."""
    last = statement_of(site) if isinstance(loop, ast.FunctionDef) else loop
    enclosing = [statement for statement in around(site) if start(statement) <= start(last)]
    return [
        statement
        for outer in reversed(enclosing)
        for statement in site.document.block_of(outer)
        if start(statement) < start(outer) and statement is not loop
    ]


def _statements_that_made(old: OldGraph, before: list[ast.stmt]) -> list[ast.stmt]:
    sites, nodes = set(old.case.trace.sites), nodes_below(old.entries)
    for node in nodes:
        made = node.made
        if node.saves and made and made.site in sites and not statement_in(before, made):
            raise Declined(
                "this line would have to run again, and is not above the loop", made.site
            )
    making = {statement_in(before, node.made) for node in nodes if node.made}
    return [statement for statement in before if statement in making]


def _statements_to_move(old: OldGraph, before: list[ast.stmt], loop: Repeated) -> list[ast.stmt]:
    """Return the statements that made the old graph, and the assignments that belong with them."""
    moved = _statements_that_made(old, before)
    assignments = [statement for statement in before if isinstance(statement, ast.Assign)]
    modules = old.case.backward.visit.site.torch_names
    for assignment in reversed(assignments):
        if assignment not in moved and _starts_what_is_filled(assignment, moved, modules):
            moved.append(assignment)
    for assignment in assignments:
        if assignment not in moved and _passes_result_on(assignment, moved, loop):
            moved.append(assignment)
    return sorted(moved, key=start)


def _starts_what_is_filled(
    assignment: ast.Assign, moved: list[ast.stmt], modules: frozenset[str]
) -> bool:
    """Say whether `assignment` makes a tensor, list or sum that a moved statement fills."""
    later = [statement for statement in moved if start(statement) > start(assignment)]
    reassigned = names_bound(*(each for each in later if isinstance(each, ast.Assign)))
    filled: set[str] = set()
    for node in expressions.walk(*later):
        filled |= _names_filled_by(node, modules)
    assigned = names_bound(assignment)
    return bool(assigned & filled) and assigned.isdisjoint(reassigned)


def _names_filled_by(node: ast.AST, modules: frozenset[str]) -> set[str]:
    if isinstance(node, ast.AugAssign):
        return names_in(node.target)
    is_append = expressions.called_name(node) == "append"
    target = expressions.receiver(node) if is_append else expressions.write_target(node, modules)
    return names_read(target) if target else set()


def _passes_result_on(assignment: ast.Assign, moved: list[ast.stmt], loop: Repeated) -> bool:
    """Say whether `assignment` hands a result on with no graph node of its own, as a view does."""
    earlier = [statement for statement in moved if start(statement) < start(assignment)]
    is_derived = bool(names_read(assignment) & names_bound(*earlier))
    is_needed = bool(names_bound(assignment) & names_read(loop, *moved))
    return is_derived and is_needed and not expressions.mentions_attribute(assignment, *_CUTTING)


def _assignments_in_earlier_cells(
    old: OldGraph, before: list[ast.stmt]
) -> list[tuple[Document, ast.stmt]]:
    """Return the assignments, in other cells, of the variables that hold the old graph."""
    frame = old.case.frame(old.level.site)
    wanted = _holders_from_elsewhere(old, before, frame)
    found: list[tuple[Document, ast.stmt]] = []
    for document in old.case.diagnosis.documents():
        if document.is_cell and document is not frame.document:
            assignments = _assignments_of(wanted, document)
            found[:0] = [(document, assignment) for assignment in assignments]
            wanted -= names_bound(*assignments)
    if wanted:
        raise Declined(f"no line was found that computes {listed_code(sorted(wanted))}")
    if found and not frame.is_top_level:
        raise Declined(
            "this line is in another cell, and the loop is inside a function", at=found[0][1]
        )
    return found


def _holders_from_elsewhere(old: OldGraph, before: list[ast.stmt], frame: Frame) -> set[str]:
    """Return the global variables that hold a piece of the old graph not made by `before`."""
    pieces = {
        node
        for node in nodes_below(old.entries)
        if not (node.made and statement_in(before, node.made))
    }
    holders = {
        name
        for name, value in frame.globals.items()
        if isinstance(value, TensorObject) and value.node in pieces
    }
    return holders - names_bound(*before)


def _assignments_of(names: set[str], cell: Document) -> list[ast.stmt]:
    found: list[ast.stmt] = []
    for statement in cell.tree.body:
        assigned = names_bound(statement) & names
        if not assigned or isinstance(statement, ast.FunctionDef | ast.ClassDef):
            continue
        if not isinstance(statement, ast.Assign | ast.AugAssign):
            raise Declined(
                f"{listed_code(sorted(assigned))} is set in another cell, and this line is not a "
                "plain assignment that could be copied",
                at=statement,
            )
        found.append(statement)
    return found


def _require_no_clash(copied: list[ast.stmt], loop: Repeated, document: Document) -> None:
    """Decline if a line from another cell uses a name that has a new meaning in the loop."""
    outermost = (*document.loops_around(loop), loop)[0]
    for statement in copied:
        if clashing := sorted(
            (free_names(statement) | _assigned(statement)) & _assigned(outermost)
        ):
            reason = f"this line uses {listed_code(clashing)}, which the loop also sets"
            raise Declined(reason, at=statement)


def _assigned(statement: ast.stmt) -> set[str]:
    """Return the names that a statement sets, but for those that only a comprehension has."""
    clauses = (node for node in ast.walk(statement) if isinstance(node, ast.comprehension))
    private = {node for clause in clauses for node in ast.walk(clause.target)}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {node.id for node in names if is_store(node) and node not in private}


def _require_repeatable(case: Case, moved: list[ast.stmt], loop: Repeated, frame: Frame) -> None:
    for statement in moved:
        if case.effects([statement], frame).runs_backward:
            raise Declined("this line would have to move, and may run a backward", at=statement)
        if clashing := sorted(_assigned(statement) & _assigned(loop)):
            raise Declined(f"both this line and the loop set {listed_code(clashing)}", at=statement)


def _move_into(
    case: Case,
    loop: Repeated,
    frame: Frame,
    copied: str,
    moved: list[ast.stmt],
    before: list[ast.stmt],
) -> Iterator[Edit]:
    """Start the loop's body with the text `copied` and then the statements `moved`."""
    document, results = frame.document, names_bound(*moved)
    passed = [statement for statement in before if moved and start(statement) > start(moved[0])]
    staying = [statement for statement in passed if statement not in moved]
    # An input that is assigned again before the loop's end keeps its first value under a new name.
    reassigned = _inputs_of(moved) & (names_bound(*staying, loop) | results)
    renamed = {
        name: case.program.unused_name(f"{name}_before", frame) for name in sorted(reassigned)
    }
    indent = edits.indentation(document, loop.body[0])
    text = copied + _renamed_lines(document, moved, renamed, indent)
    yield edits.insert_lines_before(document, loop.body[0], text)
    if renamed:
        yield _keep_first_values(document, moved[0], renamed)
    if results.isdisjoint(names_read(*staying, *_readers_outside_body(loop, frame, moved))):
        yield from edits.delete(document, moved)


def _readers_outside_body(loop: Repeated, frame: Frame, moved: list[ast.stmt]) -> list[ast.AST]:
    """Return the code that would no longer see the results, once the body computes them."""
    if not isinstance(loop, ast.FunctionDef):
        return [] if isinstance(loop, ast.While) else [loop.iter]
    inside = set(expressions.walk(loop, *moved))
    return [name for name in loads(frame.body) if name not in inside]


def _inputs_of(statements: list[ast.stmt]) -> set[str]:
    """Return the names that `statements` read and do not give a value themselves."""
    inputs: set[str] = set()
    for index, statement in enumerate(statements):
        clauses = (node for node in ast.walk(statement) if isinstance(node, ast.comprehension))
        own = names_bound(*statements[:index], *(clause.target for clause in clauses))
        if not isinstance(statement, ast.Assign | ast.AugAssign):
            own |= names_bound(statement)
        inputs |= names_read(statement) - own
    return inputs


def _keep_first_values(document: Document, first: ast.stmt, renamed: dict[str, str]) -> Edit:
    indent = edits.indentation(document, first)
    text = "".join(f"{indent}{new} = {name}{document.newline}" for name, new in renamed.items())
    return edits.insert(document, edits.line_range(document, first)[0], text)


def _renamed_lines(
    document: Document, moved: list[ast.stmt], renamed: dict[str, str], indent: str
) -> str:
    """Return the text of `moved`, which reads each input by its new name until it assigns it."""
    if not renamed:
        return "".join(edits.reindent(document, [statement], indent) for statement in moved)
    lines, pending = [], dict(renamed)
    for statement in moved:
        copy = ast.parse(ast.unparse(statement))
        for node in loads(copy):
            node.id = pending.get(node.id, node.id)
        lines += ast.unparse(copy).splitlines()
        for name in names_bound(statement):
            pending.pop(name, None)
    return "".join(indent + line + document.newline for line in lines)
