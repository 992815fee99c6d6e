"""Shows a result, and writes the files that were asked for."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from inplace_magic.cli import disk
from inplace_magic.cli.checked_run import Ending, Result
from inplace_magic.cli.options import Options
from inplace_magic.cli.terminal import own_stream, refuse, say, write
from inplace_magic.diagnose.places import counted
from inplace_magic.render.text import as_text
from inplace_magic.render.unified_diff import unified_diff
from inplace_magic.report import EditedSource, Report
from inplace_magic.source.files import patch_root


def show(result: Result, options: Options) -> None:
    report = result.report
    if result.ending is Ending.STEPS and options.steps:
        say(f"ended the script after {counted(options.steps, 'training step')}.")
    report.next_step = _next_step(result, options)
    if report.operations or report.findings or not result.status:
        # What the run left in its variables ends with the process.
        write(as_text(replace(report, aftermath=[]), own_stream(), is_brief=True))


def _next_step(result: Result, options: Options) -> str:
    report = result.report
    if report.fix is None and report.alternatives:
        return "Make the edit that you mean by hand: `--fix` takes no choice."
    if report.fix is None or options.fix:
        return ""
    can_run_again = not result.has_workers and report.rank is None
    ways = ["`--fix` to apply it"] * can_run_again
    ways += ["`--diff FILE` for a patch"] * (not options.diff)
    ways += ["`--verify` to try it first"] * (can_run_again and not options.verify)
    return f"Run again with {', or '.join(ways)}." if ways else ""


def save(report: Report, options: Options, applied: Sequence[EditedSource] = ()) -> None:
    """The patch holds what `--fix` applied, or else the report's fix."""
    if options.json:
        text = json.dumps(report.to_dict(), indent=2) + "\n"
        _write(_for_rank(options.json, report), text.encode())
    if options.diff:
        changes = applied or (report.fix.sources if report.fix else ())
        _save_patch(changes, _for_rank(options.diff, report), options.folder, bool(applied))


def _save_patch(
    changes: Sequence[EditedSource], path: Path, folder: Path, is_applied: bool
) -> None:
    name = os.path.relpath(path, folder) if path.is_relative_to(folder) else str(path)
    try:
        if not changes:
            raise disk.Refused("there is no recommended fix")
        edits = [disk.as_bytes(change, folder) for change in changes]
    except disk.Refused as bad_write:
        if path.exists():
            _write(path, b"")  # an earlier run's patch must not pass for this one's
        say(f"no patch in {name}: {bad_write}.")
        return
    root = patch_root([edit.path for edit in edits], folder)
    _write(path, b"".join(_patch(edit, root) for edit in edits))
    # Started in a folder below the root, git silently skips the files outside that folder.
    is_here = all(edit.path.is_relative_to(folder) for edit in edits)
    is_here = is_here and folder.is_relative_to(root)
    command = ["git", *["-C", str(root)] * (not is_here), "apply", *["-R"] * is_applied]
    command.append(name if is_here else str(path))
    say(f"wrote {name}. To {'undo the fix' if is_applied else 'apply it'}: {shlex.join(command)}")


def _patch(edit: disk.FileEdit, root: Path) -> bytes:
    """Git compares bytes, and Latin-1 carries any bytes through text unchanged."""
    name = os.fsencode(edit.path.relative_to(root).as_posix()).decode("latin-1")
    change = EditedSource(name, edit.before.decode("latin-1"), edit.after.decode("latin-1"), False)
    # With this header, paths count from the repository's root in whichever folder git starts.
    return f"diff --git a/{name} b/{name}\n{unified_diff(change)}".encode("latin-1")


def _for_rank(path: Path, report: Report) -> Path:
    return path if report.rank is None else path.with_stem(f"{path.stem}.rank{report.rank}")


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        refuse(f"can't write {str(path)!r}: {error.strerror}")
