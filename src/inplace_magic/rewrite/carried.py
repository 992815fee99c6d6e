"""Fixes for a graph that one iteration hands to the next, as state or in a list."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from inplace_magic.diagnose.places import listed_code
from inplace_magic.diagnose.reuse import carriers
from inplace_magic.events import BackwardFailure, Trace
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.blocks import (
    calls_of,
    own_block,
    statement_in,
)
from inplace_magic.rewrite.edits import Candidate
from inplace_magic.rewrite.old_graphs import (
    drop_retain_graph,
    is_inside,
    repeating_loop,
)


def detach_carried(failure: BackwardFailure, trace: Trace) -> Iterator[Candidate]:
    found = repeating_loop(failure)
    if found is None or not all(is_inside(join, found[0]) for join in failure.joins):
        return
    loop, level = found
    site = level.site
    lines: dict[str, str] = {}
    for join in failure.joins:
        scope = join.used_by.scope
        held = [name for name in carriers(join) if name.visible_from(site)]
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
        (*drop_retain_graph(trace), *changes),
        f"detach {listed_code(lines)} after each backward",
        "This changes the computation: values carry over, but gradients stop at each iteration.",
        keeps_values=False,
    )


def clear_results(failure: BackwardFailure, trace: Trace) -> Iterator[Candidate]:
    """For a list of results that grows across updates, such as saved log-probabilities."""
    found = repeating_loop(failure)
    if found is None or failure.backward is None or not _has_one_backward_line(trace):
        return
    site = failure.backward.visit.site
    assert site.statement is not None
    nearby = ast.unparse(found[0] if not site.function else site.document.scope_of(site.statement))
    lists: set[str] = set()
    for join in failure.joins:
        items = [
            name for name in carriers(join) if name.visible_from(site) and name.code[-1] == "]"
        ]
        held = {name.code.rpartition("[")[0] for name in items}
        used = {name for name in held if name in nearby}
        if not used or not is_inside(join, found[0]):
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
