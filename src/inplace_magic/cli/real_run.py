"""Makes the run that the user asked for, with its own output, files and exit status."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NoReturn

from inplace_magic.cli import signals
from inplace_magic.cli.checked_run import SIGTERM, CheckedRun, Ending, Result
from inplace_magic.cli.handlers import is_handled
from inplace_magic.cli.options import Options
from inplace_magic.cli.script import Script, exit_as_python_would, is_missing_module, show_error
from inplace_magic.cli.workers import Workers
from inplace_magic.model.events import BackwardFailure

SECONDS_FOR_THREADS = 5


def run_and_exit(
    options: Options,
    deliver: Callable[[Result], None],
    go_on: Callable[[BackwardFailure, CheckedRun], bool] | None = None,
) -> NoReturn:
    """`go_on` is asked whether the run is to go on, where PyTorch would raise."""
    workers = Workers(options)

    def conclude(result: Result, error: BaseException | None) -> None:
        if not is_missing_module(error):
            workers.merge_into(result)
            if not isinstance(error, SIGTERM):
                show_error(error, is_explained=result.ending is Ending.FAULT)
            deliver(result)

    def run() -> None:
        with workers.checking():
            script.run()

    def may_go_on(failure: BackwardFailure) -> bool:
        is_awaited = failure.backward and is_handled(failure.backward.visit.site)
        return go_on is not None and not is_awaited and go_on(failure, checked)

    script = Script(options)
    checked = CheckedRun(
        script.home, script.namespace, options, conclude, may_go_on if go_on else None, is_handled
    )
    result, error = checked.run(run)
    status = result.exit_status(strict=options.strict)
    is_cut_short = result.ending is Ending.STEPS or result.has_gone_on
    if is_cut_short and any(map(_holds_up_exit, threading.enumerate())):
        # The script never got to the line that tells its threads to stop.
        deadline = threading.Timer(SECONDS_FOR_THREADS, signals.exit_now, [status])
        deadline.daemon = True
        deadline.start()
    exit_as_python_would(error, status)


def _holds_up_exit(thread: threading.Thread) -> bool:
    return not thread.daemon and thread is not threading.current_thread()
