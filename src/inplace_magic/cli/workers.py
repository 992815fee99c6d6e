"""Checks the processes that a script starts on its own functions, as `mp.spawn` does."""

from __future__ import annotations

import functools
import importlib
import os
import pickle
import shutil
import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from inplace_magic.cli.checked_run import CheckedRun, Ending, Result
from inplace_magic.cli.options import Options
from inplace_magic.cli.terminal import own_stream
from inplace_magic.report import Finding
from inplace_magic.source.registry import SOURCES
from inplace_magic.torch_compat.patching import Function, wrapped

_SPAWN = importlib.import_module("torch.multiprocessing.spawn")
_UNHEARD = "A process that the script started ended or ran on without giving its report."


def job_of(process: Any) -> tuple[Function, str] | None:
    """The user's function that a new process is to run, and the name of its file."""
    target = vars(process).get("_target")  # gone once it has been started
    # `mp.spawn` starts a function of its own, which catches what the user's raises.
    job = process._args[0] if target is _SPAWN._wrap else target
    code = getattr(getattr(job, "func", job), "__code__", None)
    document = SOURCES.document(code.co_filename) if code else None
    return (job, document.name) if document else None


@dataclass(frozen=True)
class _Worker:
    job: Function
    home: str
    options: Options
    path: Path

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        own_stream()
        SOURCES.folder = self.options.folder
        run = CheckedRun(self.home, {}, self.options, self._deliver)
        _, error = run.run(functools.partial(self.job, *args, **kwargs))
        if error:
            raise error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)

    def _deliver(self, result: Result, error: BaseException | None) -> None:
        if self.path.parent.exists():  # else the script has ended without waiting for us
            draft = self.path.with_suffix(".draft")
            draft.write_bytes(pickle.dumps(result))
            draft.replace(self.path)


class Workers:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._process = os.getpid()
        self._paths: list[Path] = []

    @functools.cached_property
    def _folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="inplace_magic-"))

    def checking(self) -> AbstractContextManager[object]:
        def make(original: Function) -> Function:
            def start(process: Any) -> Any:
                self._divert(process)
                return original(process)

            return start

        return wrapped(BaseProcess, "start", make)

    def _divert(self, process: Any) -> None:
        # A worker's own workers have no way to report to us.
        found = job_of(process) if os.getpid() == self._process else None
        if found is None:
            return
        self._paths.append(self._folder / str(len(self._paths)))
        worker = _Worker(*found, self._options, self._paths[-1])
        if process._target is _SPAWN._wrap:
            process._args = (worker, *process._args[1:])
        else:
            process._target = worker

    def merge_into(self, own: Result) -> None:
        """The report becomes that of the first process with a finding, else of the busiest."""
        if not self._paths:
            return
        heard = [pickle.loads(path.read_bytes()) for path in self._paths if path.exists()]
        shutil.rmtree(self._folder, ignore_errors=True)
        results: list[Result] = [own, *heard]
        reports = [result.report for result in results]
        faulty = (result for result in results if result.report.findings)
        chosen = next(faulty, None) or max(results, key=lambda result: result.report.operations)
        findings: dict[object, Finding] = {}
        for finding in (finding for report in reports for finding in report.findings):
            findings.setdefault((finding.kind, *finding.writes, *finding.saves), finding)
        spots = [words for report in reports for words in report.blind_spots]
        spots += [_UNHEARD] * (len(heard) < len(self._paths))

        merged = chosen.report
        merged.findings, merged.blind_spots = list(findings.values()), list(dict.fromkeys(spots))
        merged.complete = all(report.complete for report in reports)
        merged.rank, merged.stopped_by = own.report.rank, own.report.stopped_by
        own.report, own.plan, own.has_workers = merged, chosen.plan, True
        if own.ending is Ending.FINISHED and any(r.ending is Ending.STEPS for r in heard):
            own.ending = Ending.STEPS
