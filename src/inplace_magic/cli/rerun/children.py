"""Runs jobs in child processes, one at a time, so that each finds memory and ports free."""

from __future__ import annotations

import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

REQUEST = "INPLACE_MAGIC_JOB"  # the variable that tells a child where its job is
SECONDS_BEFORE_FORWARDING = 0.3


class Children:
    """Starts this same command again for each job, and passes on the signals that stop it.

    The job is pickled into a file that the environment names, and the child puts its answer in the
    same file.
    """

    def __init__(self) -> None:
        self.signal: int | None = None  # that told us to stop
        self._running: subprocess.Popen[bytes] | None = None
        # The seed is random, but every child gets the same, so that their runs can be compared.
        self._seed = random.getrandbits(32)

    def run(self, job: object, *, is_shown: bool = False) -> tuple[Any, int]:
        """Return the job's answer, or None if it gave none, and the child's exit status."""
        with tempfile.TemporaryDirectory(prefix="inplace_magic-") as folder:
            request = Path(folder, "job")
            content = pickle.dumps((job, self._seed))
            request.write_bytes(content)
            environment = {"PYTHONHASHSEED": str(self._seed), **os.environ, REQUEST: str(request)}
            if not is_shown:
                # A window would wait for the user, and bytecode could outlive a fix.
                environment |= {"MPLBACKEND": "Agg", "PYTHONDONTWRITEBYTECODE": "1"}
            stream = None if is_shown else subprocess.DEVNULL
            self._running = subprocess.Popen(
                _own_command(), env=environment, stdin=stream, stdout=stream, stderr=stream
            )
            if self.signal:
                self._running.send_signal(self.signal)
            status = self._running.wait()
            answer = request.read_bytes()
        with suppress(EOFError, pickle.UnpicklingError):  # it died before the answer was whole
            return None if answer == content else pickle.loads(answer), status
        return None, status

    def pass_on(self, number: int, frame: object) -> None:
        """Handle a signal. This raises nothing, so no edit to a file is left half done."""
        self.signal = number
        if self._running and not (number == signal.SIGINT and _has_terminal()):
            # A child that has had the signal too, as one of our group, gets time to act on it.
            timer = threading.Timer(SECONDS_BEFORE_FORWARDING, self._running.send_signal, [number])
            timer.daemon = True
            timer.start()


def _own_command() -> list[str]:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.stdout, "write_through", False):
        flags.append("-u")
    return [sys.executable, *flags, "-m", "inplace_magic", *sys.argv[1:]]


def _has_terminal() -> bool:
    """Tell whether Ctrl-C reaches the child without us. A second could cut its clean-up short."""
    if os.name == "nt":
        return True
    with suppress(OSError), open(os.ctermid(), "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
