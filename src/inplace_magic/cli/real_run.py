"""Makes the run that the user asked for, with its own output, files and exit status."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NoReturn

from inplace_magic.cli import signals
from inplace_magic.cli.checked_run import SIGTERM, CheckedRun, Ending, Result
from inplace_magic.cli.options import Options
from inplace_magic.cli.script import Script, exit_as_python_would, is_missing_module, show_error
from inplace_magic.cli.workers import Workers

SECONDS_FOR_THREADS = 5


def run_and_exit(options: Options, deliver: Callable[[Result], None]) -> NoReturn:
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

    script = Script(options)
    result, error = CheckedRun(script.home, script.namespace, options, conclude).run(run)
    status = result.exit_status(strict=options.strict)
    if result.ending is Ending.STEPS and any(map(_holds_up_exit, threading.enumerate())):
        # The script never got to the line that tells its threads to stop.
        deadline = threading.Timer(SECONDS_FOR_THREADS, signals.exit_now, [status])
        deadline.daemon = True
        deadline.start()
    exit_as_python_would(error, status)


def _holds_up_exit(thread: threading.Thread) -> bool:
    return not thread.daemon and thread is not threading.current_thread()
