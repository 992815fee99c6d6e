"""Runs jobs in child processes, one at a time, so that each finds memory and ports free."""

from __future__ import annotations

import functools
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Set
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

from inplace_magic.cli import output, signals
from inplace_magic.cli.checked_run import Result
from inplace_magic.cli.options import Options
from inplace_magic.cli.rerun.containment import Containment
from inplace_magic.cli.terminal import say

REQUEST = "INPLACE_MAGIC_JOB"  # the variable that tells a child where its job is
SECONDS_BEFORE_FORWARDING = 0.3
_CONTAINMENT = "containment"  # the file beside the job
_COULD_NOT_ANSWER = 74  # EX_IOERR
_KILLING = [getattr(signal, name) for name in ("SIGKILL", "SIGHUP") if hasattr(signal, name)]


class NoRoom(Exception):
    """Not even the first run can be handed to a child. The argument says why."""


class Children:
    """Starts this same command again for each job, and passes on the signals that stop it.

    The job is pickled into a file that the environment names, and the child puts its answer in the
    same file. When the child is gone, the files that it changed under the guard are put back.
    """

    def __init__(self) -> None:
        self.signal: int | None = None  # that told us to stop, or killed a hidden run
        self.was_killed = False  # the signal came to a hidden run alone
        self.touched: Set[str] = frozenset()  # by the first run, until the guard began
        self._running: subprocess.Popen[bytes] | None = None
        # The seed is random, but every child gets the same, so that their runs can be compared.
        self._seed = random.getrandbits(32)
        self._say_once = functools.cache(say)

    def run(self, job: object, *, is_shown: bool = False) -> tuple[Any, int]:
        """Return the job's answer, or None if it gave none, and the child's exit status."""
        content = pickle.dumps((job, self._seed))
        with ExitStack() as stack:
            try:
                folder = Path(stack.enter_context(_job_folder()))
                contained = Containment(folder, Path.cwd(), self.touched)
                (folder / _CONTAINMENT).write_bytes(pickle.dumps(contained))
                (folder / "job").write_bytes(content)
            except OSError as error:
                if is_shown:
                    raise NoRoom(_no_room(error)) from None
                self._say_once(_no_room(error))
                return None, _COULD_NOT_ANSWER
            stack.callback(self._tidy_up, contained)
            status = self._wait_for(folder / "job", is_shown)
            if contained.has_begun:
                self._explain(status)
            answer = (folder / "job").read_bytes()
        with suppress(EOFError, pickle.UnpicklingError):  # it died before the answer was whole
            return None if answer == content else pickle.loads(answer), status
        return None, status

    def _wait_for(self, request: Path, is_shown: bool) -> int:
        environment = {"PYTHONHASHSEED": str(self._seed), **os.environ, REQUEST: str(request)}
        if not is_shown:
            # A window would wait for the user, and bytecode could outlive a fix.
            environment |= {"MPLBACKEND": "Agg", "PYTHONDONTWRITEBYTECODE": "1"}
        stream = None if is_shown else subprocess.DEVNULL
        self._running = subprocess.Popen(
            _own_command(), env=environment, stdin=stream, stdout=stream, stderr=stream
        )
        if self.signal:
            self._running.terminate()
        return self._running.wait()

    def _explain(self, status: int) -> None:
        """Say why a hidden run gave no answer, where the cause lies outside the script."""
        if status == _COULD_NOT_ANSWER:
            self._say_once(f"a hidden run found no room for its result in {tempfile.gettempdir()}.")
        elif -status in _KILLING and not self.signal:
            self.signal, self.was_killed = -status, True
            name = signal.Signals(-status).name
            hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
            say(f"a hidden run was killed by {name}{hint}.")

    def _tidy_up(self, contained: Containment) -> None:
        self.touched = contained.touched
        for words in contained.put_back():
            self._say_once(words)

    def pass_on(self, number: int, frame: object) -> None:
        """Handle a signal. This raises nothing, so no edit to a file is left half done."""
        self.signal = number
        if self._running and not (number == signal.SIGINT and _has_terminal()):
            # A child that has had the signal too, as one of our group, gets time to act on it.
            timer = threading.Timer(SECONDS_BEFORE_FORWARDING, self._running.send_signal, [number])
            timer.daemon = True
            timer.start()


def attach_containment(request: Path) -> None:
    """In a child, start listening to the files. This comes before its job."""
    pickle.loads(request.with_name(_CONTAINMENT).read_bytes()).attach()


def answer(request: Path, options: Options, value: object, *, is_shown: bool) -> None:
    """In a child, hand `value` to the supervisor. A later answer replaces it.

    If the disk is full, the run that the user sees gives its report by itself.
    """
    draft = request.with_name("answer")
    try:
        draft.write_bytes(pickle.dumps(value))
        draft.replace(request)
    except OSError as error:
        if isinstance(value, Result) and is_shown:
            output.show(value, options)
            say(_no_room(error))
            output.save(value.report, options)
            signals.exit_now(value.exit_status(strict=options.strict))
        signals.exit_now(_COULD_NOT_ANSWER)


def _no_room(error: OSError) -> str:
    return (
        f"the script cannot be run again, since no temporary file can be written: {error.strerror}."
        " Free some space, or set TMPDIR to a folder that has room."
    )


def _job_folder() -> AbstractContextManager[str]:
    # On Windows, a worker that lingers keeps its files from being removed.
    return tempfile.TemporaryDirectory(prefix="inplace_magic-", ignore_cleanup_errors=True)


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
