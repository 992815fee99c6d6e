"""Adds to a cell's report what only the kernel knows: what is left in it, and what to run next."""

from __future__ import annotations

from inplace_magic.check import Check
from inplace_magic.diagnose.places import listed, listed_code
from inplace_magic.notebook import leftovers
from inplace_magic.notebook.cells import ShellCells
from inplace_magic.notebook.fix.offer import Offer, Recipe
from inplace_magic.recommend import recommend
from inplace_magic.rewrite.candidate import Plan
from inplace_magic.verify.search import Verdict


def withdraw_fix_of_old_code(check: Check, cells: ShellCells) -> None:
    """Where the code that ran is no longer the user's text, it may be mended already."""
    report, words = check.report, []
    old = leftovers.old_instances(report.findings, cells.shell.user_ns)
    if old:
        steps = Recipe(Offer(report), (), cells).replay(remade=[*old], outdated=old.values()).steps
        again = listed(list(dict.fromkeys(step.cell.name for step in steps)), 8)
        words.append(
            f"{listed_code(old)} still uses the old {listed_code(dict.fromkeys(old.values()))}, "
            "from before you changed the class. "
            + (f"Run {again} again, then this cell." if again else "Make it anew.")
        )
    places = (place for finding in report.findings for place in (*finding.writes, *finding.saves))
    words += [
        f"{file} has changed since it was imported, and its old code ran. Restart the kernel, or "
        "reload it and make its objects anew."
        for file in dict.fromkeys(place.file for place in places if not place.code)
        if file in cells.outdated
    ]
    if words:
        check.plan = Plan(advice=words)
        recommend(report, check.plan, Verdict(None, []))


def add_next_step(offer: Offer, cells: ShellCells) -> None:
    report = offer.report
    for name in dict.fromkeys(hook.name for hook in offer.hooks):
        owners = dict.fromkeys(hook.owner for hook in offer.hooks if hook.name == name)
        report.aftermath.append(
            f"The hook `{name}` is still registered on {listed_code(owners, 2)}, and would run "
            "beside the new one."
        )
    is_elsewhere = any(c.file != report.file for c in report.fix.sources) if report.fix else False
    if report.fix:
        report.next_step = "`%autograd_fix` gives you this as one cell to run."
        if is_elsewhere:
            report.next_step += " With `--apply` it changes the live functions, and keeps weights."
    elif report.alternatives:
        report.next_step = "`%autograd_fix N` gives you choice N as one cell to run."
    elif not report.advice or any(finding.kind == "graph-reused" for finding in report.findings):
        steps = Recipe(offer, (), cells).replay().steps
        if steps:
            names = listed(list(dict.fromkeys(step.cell.name for step in steps)), 8)
            report.next_step = f"This cell starts from a spent graph: run {names} again before it."
