"""Shows a result, and writes the files that were asked for."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from inplace_magic.check import without_aftermath
from inplace_magic.cli import taking
from inplace_magic.cli.checked_run import Ending, Result
from inplace_magic.cli.options import Options
from inplace_magic.cli.terminal import own_stream, refuse, say, write
from inplace_magic.render.text import as_text
from inplace_magic.render.unified_diff import unified_diff
from inplace_magic.report import EditedSource, Report
from inplace_magic.rewrite import disk
from inplace_magic.source.files import patch_root, short_name
from inplace_magic.words import counted

_command_line = subprocess.list2cmdline if os.name == "nt" else shlex.join


def show(result: Result, options: Options) -> None:
    report = result.report
    if result.ending is Ending.STEPS and options.steps:
        say(f"ended the script after {counted(options.steps, 'training step')}.")
    result.builder.suggest_next_step(taking.next_step(result, options))
    if report.operations or report.findings or not result.status:
        write(as_text(without_aftermath(report), own_stream(), is_brief=True))


def save(report: Report, options: Options, applied: Sequence[EditedSource] = ()) -> None:
    """Write the JSON and the diff. The diff holds what `--fix` applied, or else the fix."""
    if options.json:
        text = json.dumps(report.to_dict(), indent=2) + "\n"
        _write(_for_rank(options.json, report), text.encode())
    if options.diff:
        _save_diff(report, options, _for_rank(options.diff, report), applied)


def _save_diff(
    report: Report, options: Options, path: Path, applied: Sequence[EditedSource]
) -> None:
    folder = options.folder
    name = short_name(path, folder)
    try:
        sources = applied or taking.sources_to_write(report, options)
        files = [disk.as_bytes(source, folder) for source in sources]
        if len({file.path.drive for file in files}) > 1:
            raise disk.CannotApply("the fix edits files on several drives")
    except disk.CannotApply as obstacle:
        if path.exists():
            _write(path, b"")  # an earlier run's diff must not pass for this one's
        say(f"no patch in {name}: {obstacle}.")
        return
    edited_paths = [file.path for file in files]
    root = patch_root(edited_paths, folder)
    _write(path, b"".join(_git_diff(file, root) for file in files))
    if _applies_from(folder, root, edited_paths):
        git, argument = ["git"], name
    else:
        git, argument = ["git", "-C", str(root)], str(path)
    purpose, action = ("undo the fix", ["apply", "-R"]) if applied else ("apply it", ["apply"])
    say(f"wrote {name}. To {purpose}: {_command_line([*git, *action, argument])}")


def _applies_from(folder: Path, root: Path, paths: list[Path]) -> bool:
    """Tell whether git can start in `folder`. It silently skips the files outside that."""
    return folder.is_relative_to(root) and all(path.is_relative_to(folder) for path in paths)


def _git_diff(file: disk.EditedFile, root: Path) -> bytes:
    """Return the diff as bytes, which git compares. Latin-1 carries them through text unchanged."""
    name = os.fsencode(file.path.relative_to(root).as_posix()).decode("latin-1")
    source = EditedSource(name, file.before.decode("latin-1"), file.after.decode("latin-1"), False)
    # With this header, paths count from the repository's root in whichever folder git starts.
    return f"diff --git a/{name} b/{name}\n{unified_diff(source)}".encode("latin-1")


def _for_rank(path: Path, report: Report) -> Path:
    return path if report.rank is None else path.with_stem(f"{path.stem}.rank{report.rank}")


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        refuse(f"can't write {str(path)!r}: {error.strerror}")
