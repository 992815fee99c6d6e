"""Verifies a cell's rewrites in the kernel that ran it."""

from __future__ import annotations

import ast
import inspect
import re

from inplace_magic.diagnose.summary import Diagnosis
from inplace_magic.events import Trace
from inplace_magic.rewrite.candidate import Plan
from inplace_magic.source import expressions
from inplace_magic.source.document import Document
from inplace_magic.verify.live_code import compile_document
from inplace_magic.verify.search import Verdict, search, untried
from inplace_magic.verify.snapshot import Snapshot
from inplace_magic.verify.trial import Host, Trials
from inplace_magic.verify.verification import Blocked, NotRun


def verify(
    diagnosis: Diagnosis, plan: Plan, host: Host, cell: Document, before: Snapshot
) -> Verdict:
    """The namespace ends as the real run left it."""
    if not (plan.fixes or plan.choices):
        return untried(plan, NotRun())
    if obstacle := _obstacle(diagnosis.names.trace, cell, before):
        return untried(plan, Blocked(obstacle))
    after = Snapshot(host.namespace, before)
    trials = Trials(host, cell, before, diagnosis)
    findings = [finding for finding, _ in diagnosis.findings]
    try:
        return search(findings, plan, trials.run, trials.reference, host.show_progress)
    except KeyboardInterrupt:
        return untried(plan, Blocked("it was interrupted"))
    finally:
        after.restore()


def _obstacle(trace: Trace, cell: Document, before: Snapshot) -> str | None:
    if compile_document(cell, "<cell>").co_flags & inspect.CO_COROUTINE:
        return "a cell with a top-level `await` cannot be run again from here"
    if trace.uses_earlier_graph:
        return "backward uses a graph from an earlier cell, which a snapshot cannot bring back"
    ran = {
        site.document.scope_of(site.statement)
        for site in trace.sites
        if site.statement and site.function
    }
    code = " ".join(map(ast.unparse, [cell.tree, *ran]))
    for name in sorted(before.iterators - expressions.names_bound(cell.tree)):
        if name and re.search(rf"\b{re.escape(name)}\b", code):
            return f"`{name}` is an iterator, which a trial would use up"
    return None
