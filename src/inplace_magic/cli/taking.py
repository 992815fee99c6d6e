"""Picks the rewrite that the options ask to be written, and says how to ask for one."""

from __future__ import annotations

from collections.abc import Sequence

from inplace_magic.cli.checked_run import Result
from inplace_magic.cli.options import Options
from inplace_magic.report import EditedSource, Fix, Report
from inplace_magic.rewrite.disk import CannotApply
from inplace_magic.words import counted


class NoSuchChoice(CannotApply):
    def __init__(self, number: int, choices: int) -> None:
        shown = f"the report has {counted(choices, 'choice')}" if choices else "none was offered"
        super().__init__(f"there is no choice {number}, as {shown}")


def choice(report: Report, number: int) -> Fix:
    if number > len(report.alternatives):
        raise NoSuchChoice(number, len(report.alternatives))
    return report.alternatives[number - 1]


def sources_to_write(report: Report, options: Options) -> Sequence[EditedSource]:
    """Return the edits of the choice that was asked for, or else those of the fix."""
    fix = choice(report, options.choose) if options.choose else report.fix or report.partial_fix
    if fix is None:
        raise CannotApply("there is no recommended fix")
    return fix.sources


def next_step(result: Result, options: Options) -> str:
    report = result.report
    if options.choose:
        return ""
    if report.fix or report.partial_fix:
        if options.fix:
            return ""
        if report.fix or not report.alternatives:
            ways = _ways_to_take_fix(result, options)
            return f"Run again with {', or '.join(ways)}." if ways else ""
    return _way_to_choose(result, options) if report.alternatives else ""


def _ways_to_take_fix(result: Result, options: Options) -> list[str]:
    ways = []
    if _can_run_again(result):
        ways.append("`--fix` to apply it")
    if not options.diff:
        ways.append("`--diff FILE` for a patch")
    if _can_run_again(result) and not options.verify:
        ways.append("`--verify` to try it first")
    return ways


def _way_to_choose(result: Result, options: Options) -> str:
    """Name the options that give the same numbers again. A longer run may offer other choices."""
    flags = ["--fix" if _can_run_again(result) else "--diff FILE"]
    if options.verify:
        flags.append("--verify")
    if options.keep_going or options.fix:
        flags.append("--keep-going")
    if len(result.report.alternatives) == 1:
        return f"To take it, run again with `{' '.join(flags)} --choose 1`."
    return f"To take choice N, run again with `{' '.join(flags)} --choose N`."


def _can_run_again(result: Result) -> bool:
    return not result.has_workers and result.report.rank is None
