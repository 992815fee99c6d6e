"""Checks the processes that a script starts on its own functions, as `mp.spawn` does."""

from __future__ import annotations

import functools
import importlib
import pickle
import shutil
import tempfile
from collections.abc import Callable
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
from inplace_magic.trace.patching import Function, wrapped

_SPAWN = importlib.import_module("torch.multiprocessing.spawn")
_UNHEARD = "A process that the script started ended or ran on without giving its report."


def diverting_workers(divert: Callable[[Function], Function]) -> AbstractContextManager[object]:
    """A new process whose job is a function of the user's runs `divert(function)` instead."""

    def make(original: Function) -> Function:
        def start(process: Any) -> Any:
            # `mp.spawn` starts a function of its own, which catches what the user's raises.
            is_spawn = process._target is _SPAWN._wrap
            job = process._args[0] if is_spawn else process._target
            if not _file_of(job):
                return original(process)
            if is_spawn:
                process._args = (divert(job), *process._args[1:])
            else:
                process._target = divert(job)
            return original(process)

        return start

    return wrapped(BaseProcess, "start", make)


def _file_of(job: Any) -> str | None:
    code = getattr(getattr(job, "func", job), "__code__", None)
    document = SOURCES.document(code.co_filename) if code else None
    return document.name if document else None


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
            raise error

    def _deliver(self, result: Result, error: BaseException | None) -> None:
        if self.path.parent.exists():  # else the script has ended without waiting for us
            draft = self.path.with_suffix(".draft")
            draft.write_bytes(pickle.dumps(result))
            draft.replace(self.path)


class Workers:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._paths: list[Path] = []

    @functools.cached_property
    def _folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="inplace_magic-"))

    def checking(self) -> AbstractContextManager[object]:
        return diverting_workers(self._checked)

    def _checked(self, job: Function) -> Function:
        self._paths.append(self._folder / str(len(self._paths)))
        return _Worker(job, _file_of(job) or "", self._options, self._paths[-1])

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
