"""Verifies a cell's rewrites in the kernel that ran it."""

from __future__ import annotations

import inspect

from inplace_magic.diagnose.summary import Diagnosis
from inplace_magic.rewrite.candidate import Plan
from inplace_magic.source.document import Document
from inplace_magic.verify.live_code import compile_document
from inplace_magic.verify.outcome import CannotRun
from inplace_magic.verify.search import Verdict, search, untried
from inplace_magic.verify.trial import Host, Trials
from inplace_magic.verify.undo.undo import Undo
from inplace_magic.verify.verification import Blocked, NotRun


def verify(diagnosis: Diagnosis, plan: Plan, host: Host, cell: Document, undo: Undo) -> Verdict:
    """The namespace ends as the real run left it."""
    if not (plan.fixes or plan.choices):
        return untried(plan, NotRun())
    if compile_document(cell, "<cell>").co_flags & inspect.CO_COROUTINE:
        return untried(
            plan, Blocked("a cell with a top-level `await` cannot be run again from here")
        )
    if reason := undo.obstacle(diagnosis.names.trace):
        return untried(plan, Blocked(reason))
    trials = Trials(host, cell, undo, diagnosis)
    findings = [finding for finding, _ in diagnosis.findings]
    try:
        with undo.setting_aside():
            return search(findings, plan, trials.run, trials.reference, host.show_progress)
    except CannotRun as obstacle:
        return untried(plan, Blocked(str(obstacle)))
    except KeyboardInterrupt:
        host.interrupts.has_come = True
        return untried(plan, Blocked("it was interrupted"))
