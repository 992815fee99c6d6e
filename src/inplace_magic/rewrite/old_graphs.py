"""Fixes for a backward pass that runs into the graph of an earlier one."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import re
from collections.abc import Iterator

from inplace_magic.diagnose.places import listed_code, loop_between, loop_passes
from inplace_magic.diagnose.reuse import carriers
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import (
    backward_call,
    calls_of,
    name_parameters,
    own_block,
    parameters_of,
    statement_in,
)
from inplace_magic.rewrite.edits import Candidate, CannotEdit, Edit
from inplace_magic.source import expressions
from inplace_magic.source.document import Loop
from inplace_magic.trace.events import Incident, Seam, Trace, Visit


def repeating_loop(incident: Incident) -> tuple[Loop, Visit] | None:
    """The loop that came round since the earlier backward, and the visit in its frame."""
    if incident.backward is None:
        return None
    for seam in incident.seams:
        if between := loop_between(seam.used_by.visit, incident.backward.visit):
            return between[0], between[3]
    return None


def _is_inside(seam: Seam, loop: Loop) -> bool:
    return any(around is loop for around, _, _ in loop_passes(seam.made))


def detach_carried(incident: Incident, trace: Trace) -> Iterator[Candidate]:
    found = repeating_loop(incident)
    if found is None or not all(_is_inside(seam, found[0]) for seam in incident.seams):
        return
    loop, level = found
    site = level.site
    lines: dict[str, str] = {}
    for seam in incident.seams:
        scope = seam.used_by.scope
        held = [name for name in carriers(seam) if name.visible_from(site)]
        if scope is None or not held:
            return
        for name in held:
            whole = re.sub(r"\[\d+\]$", "", name.code)
            if whole == name.code:
                lines[whole] = f"{whole} = {whole}.detach()"
            elif whole in scope.tuples:
                lines[whole] = f"{whole} = tuple(part.detach() for part in {whole})"
            elif not _grows(whole, trace):
                lines[whole] = f"{whole} = [part.detach() for part in {whole}]"
            else:
                return
    # After the last backward of the pass, so that each of them still sees the whole graph.
    passes = [statement_in(loop.body, backward.visit) for backward in trace.backwards]
    anchor = max((s for s in passes if s), key=loop.body.index, default=None)
    if anchor is None or not lines:
        return
    if site.statement is not None and _has_one_backward_line(trace):
        anchor = site.statement  # inside `if step % n == 0:`, say
    changes = [edits.insert_after(site.document, anchor, line) for line in lines.values()]
    yield Candidate(
        (*_drop_retain_graph(trace), *changes),
        f"detach {listed_code(lines)} after each backward",
        "This changes the computation: values carry over, but gradients stop at each iteration.",
        keeps_values=False,
    )


def clear_results(incident: Incident, trace: Trace) -> Iterator[Candidate]:
    """For a list of results that grows across updates, such as saved log-probabilities."""
    found = repeating_loop(incident)
    if found is None or incident.backward is None or not _has_one_backward_line(trace):
        return
    site = incident.backward.visit.site
    assert site.statement is not None
    nearby = ast.unparse(found[0] if not site.function else site.document.scope_of(site.statement))
    lists: set[str] = set()
    for seam in incident.seams:
        items = [
            name for name in carriers(seam) if name.visible_from(site) and name.code[-1] == "]"
        ]
        held = {name.code.rpartition("[")[0] for name in items}
        used = {name for name in held if name in nearby}
        if not used or not _is_inside(seam, found[0]):
            return
        lists |= used
    # A list that runs in step with these, of rewards say, would have to be cleared too.
    appended = {
        ast.unparse(c.func).removesuffix(".append")
        for c in calls_of(site.document.tree.body, "append")
    }
    for other in appended - lists:
        is_reset = re.search(
            rf"del {re.escape(other)}|{re.escape(other)}(\.clear|\b.* = .*\[\])", nearby
        )
        if re.search(rf"{re.escape(other)}\b(?!\.append)", nearby) and not is_reset:
            return
    block, _ = own_block(site)
    if lists <= appended and not isinstance(block[-1], ast.Return | ast.Break | ast.Continue):
        yield Candidate(
            tuple(
                edits.insert_after(site.document, block[-1], f"{name}.clear()")
                for name in sorted(lists)
            ),
            f"clear {listed_code(sorted(lists))} after each update",
            "This changes the computation: each update uses only the results since the last one.",
            keeps_values=False,
        )


def _has_one_backward_line(trace: Trace) -> bool:
    return len({backward.visit.site for backward in trace.backwards}) == 1


def _grows(container: str, trace: Trace) -> bool:
    ending = container.rpartition(".")[2]
    documents = {site.document for site in trace.sites}
    pattern = re.compile(rf"\b{re.escape(ending)}\s*(\.append|\.extend|\.insert|\+=)")
    return "[" in container or any(pattern.search(document.text) for document in documents)


def _drop_retain_graph(trace: Trace) -> list[Edit]:
    sites = {backward.visit.site for backward in trace.backwards}
    site = sites.pop()
    flag = expressions.keyword(site.node, "retain_graph")
    calls = list(calls_of(site.document.tree.body, "backward", "grad"))
    if sites or len(calls) > 1 or flag is None or not isinstance(site.node, ast.Call):
        return []
    return [edits.remove_argument(site.document, site.node, flag)]


def cached_before_loop(incident: Incident, trace: Trace) -> Iterator[Candidate]:
    found = repeating_loop(incident)
    if found is None or any(_is_inside(seam, found[0]) for seam in incident.seams):
        return
    loop, level = found
    trained = incident.leaves_below_fault & incident.written
    if not incident.written:
        yield from keep_graph(incident)
    elif not trained:
        yield from _detach_cached(incident, loop, level)
    # A target is an old result of something that the loop computes afresh for its own loss.
    elif trained <= incident.leaves_above_seams and _is_computed_again(incident, loop, level):
        yield from _detach_cached(incident, loop, level)
        for other in _move_into_loop(incident, trace, loop, level):
            yield dataclasses.replace(other, is_other_choice=True)
    else:
        yield from _move_into_loop(incident, trace, loop, level)


def _is_computed_again(incident: Incident, loop: Loop, level: Visit) -> bool:
    """Whether the loop calls a model or helper that the cached part came from."""
    block = level.site.document.block_of(loop)
    cached = {statement_in(block, visit) for visit, _ in incident.freed}
    cached |= {statement_in(block, stale.save.visit) for stale in incident.stale if stale.save}

    def called(node: ast.AST) -> set[str]:
        functions = (call.func for call in ast.walk(node) if isinstance(call, ast.Call))
        models = incident.scope.nearby_parameters
        return {
            ast.unparse(function)
            for function in functions
            if isinstance(function, ast.Name)
            or function in models
            or ast.unparse(function).startswith("self.")
        } - set(dir(builtins))

    return any(called(s) & called(loop) for s in cached if s is not None and s is not loop)


def _detach_cached(incident: Incident, loop: Loop, level: Visit) -> Iterator[Candidate]:
    document = level.site.document
    names = {
        n.code for seam in incident.seams for n in carriers(seam) if n.visible_from(level.site)
    }
    used = {name for name in names if name.isidentifier() and name in expressions.names_read(loop)}
    if not all({name.code for name in carriers(seam)} & used for seam in incident.seams):
        return
    found = []
    block = document.block_of(loop)
    for name in sorted(used):
        earlier = [s for s in block[: block.index(loop)] if name in expressions.names_bound(s)]
        last = earlier[-1] if earlier else None
        if isinstance(last, ast.Assign) and [ast.unparse(t) for t in last.targets] == [name]:
            found += edits.append(document, last.value, ".detach()")
        else:
            found.append(edits.insert_before(document, loop, f"{name} = {name}.detach()"))
    yield Candidate(
        tuple(found),
        f"detach {listed_code(sorted(used))}, computed once before the loop",
        "This changes the computation: it counts as a constant, and no gradient flows through it.",
        keeps_values=False,
    )


def _move_into_loop(
    incident: Incident, trace: Trace, loop: Loop, level: Visit
) -> Iterator[Candidate]:
    document = level.site.document
    block = document.block_of(loop)
    before = block[: block.index(loop)]
    ends = {statement_in(before, seam.made) for seam in incident.seams}
    if None in ends:
        return
    tensors = {
        n.root: t
        for n, t in incident.scope.tensors
        if n.path == n.root and n.visible_from(level.site)
    }
    moved: list[ast.stmt] = []
    needed: set[str] = set()
    for statement in reversed(before):
        bound = expressions.names_bound(statement)
        has_graph = any(
            n in tensors and tensors[n].requires_grad and not tensors[n].is_plain_leaf
            for n in bound & needed
        )
        if statement in ends or has_graph:
            if not isinstance(statement, ast.Assign):
                return
            needed = (needed - bound) | expressions.names_read(statement)
            moved.insert(0, statement)
    staying = [s for s in before[before.index(moved[0]) :] if s not in moved]
    made = expressions.names_bound(*moved)
    if needed & (made | expressions.names_bound(loop)) or made & expressions.names_bound(loop):
        return
    indent = edits.indentation(document, loop.body[0])
    text = "".join(edits.reindent(document, [statement], indent) for statement in moved)
    start = edits.line_range(document, loop.body[0])[0]
    found = [edits.insert(document, start, text), *_drop_retain_graph(trace)]
    if not expressions.names_read(*staying) & made:
        found += [edits.delete(document, statement) for statement in moved]
    yield Candidate(
        tuple(found),
        f"compute {listed_code(sorted(made))} inside the loop",
        "This changes the computation: each iteration uses the parameters as they are then.",
        keeps_values=False,
    )


def spare_shared_part(incident: Incident) -> Iterator[Candidate]:
    """The first backward went further than its own step needed, as with an undetached fake."""
    found = []
    for site, earlier in {used_by.visit.site: used_by for _, used_by in incident.freed}.items():
        block, index = own_block(site)
        step = next(calls_of(block[index + 1 :], "step", "backward"), None)
        wanted = parameters_of(step, incident.scope) if step else None
        if not wanted or wanted & incident.leaves_below_fault or not wanted <= earlier.leaves:
            return
        inputs = name_parameters(wanted, incident.scope, site)
        if inputs is None:
            raise CannotEdit
        found.append(edits.add_argument(site.document, backward_call(site), f"inputs={inputs}"))
    if found:
        yield Candidate(
            tuple(found),
            "stop the first backward at the parameters that its step uses",
            "The first loss no longer sends gradients into the part that the second one needs.",
            drops_gradients=True,
        )


def keep_graph(incident: Incident) -> Iterator[Candidate]:
    """`retain_graph=True` is right only when nothing behind the shared part has been updated."""
    if not incident.freed or incident.backward is None:
        return
    if incident.backward.leaves & incident.written:
        return
    found = []
    for site in {used_by.visit.site for _, used_by in incident.freed}:
        call = site.node
        takes_flag = expressions.called_name(call) in ("backward", "grad")
        if not (isinstance(call, ast.Call) and takes_flag):
            return
        if expressions.keyword(call, "retain_graph"):
            return
        found.append(edits.add_argument(site.document, call, "retain_graph=True"))
    yield Candidate(tuple(found), "keep the graph for the second backward")
