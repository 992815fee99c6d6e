"""Drives `--verify` and `--fix`. This process runs none of the script, so it outlives each run."""

from __future__ import annotations

import time
from typing import NoReturn

from inplace_magic.cli import output, signals
from inplace_magic.cli.checked_run import Ending
from inplace_magic.cli.options import Options
from inplace_magic.cli.rerun import verify
from inplace_magic.cli.rerun.children import Children
from inplace_magic.cli.rerun.fix import Fixer
from inplace_magic.cli.rerun.jobs import RealRun


def supervise(options: Options) -> NoReturn:
    children = Children()
    with signals.handling(children.pass_on):
        began = time.time_ns()
        result, status = children.run(RealRun(), is_shown=True)
        was_told_to_stop = children.signal  # then the script has decided what that means
        if result and options.fix and result.report.findings:
            fixer = Fixer(result, began, options, children)
            fixer.run()
            output.save(fixer.result.report, options, fixer.sources)
            if fixer.is_refused:
                status = 2
            elif fixer.sources or result.ending is Ending.FAULT:
                status = fixer.result.exit_status(strict=options.strict)
        elif result:
            if result.report.findings:
                verdict = verify.verify(result, children)
                result.builder.take_verdict(verdict)
            output.show(result, options)
            output.save(result.report, options)
    keeps_status = was_told_to_stop or (children.was_killed and not options.fix)
    signals.exit_now(-children.signal if children.signal and not keeps_status else status)
