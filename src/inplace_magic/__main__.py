"""`python -m inplace_magic train.py ARGS`: runs a script as Python would, under a check."""

from __future__ import annotations

import argparse
import builtins
import importlib.machinery
import json
import os
import runpy
import sys
import types
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from inplace_magic.check import GROUPINGS, Check, print_report
from inplace_magic.report import Report
from inplace_magic.source.registry import PACKAGE_FOLDER, SOURCES
from inplace_magic.trace.torch_api import UnsupportedTorchError

PROGRAM = "python -m inplace_magic"
_TAKING_A_VALUE = ("--json", "--by")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        PROGRAM,
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a script once and report in-place autograd faults on standard error.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the report as JSON")
    parser.add_argument("--strict", action="store_true", help="exit with 1 if there is any finding")
    parser.add_argument("--by", choices=GROUPINGS, help="unfold the table")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Ours, and everything from the script's name on."""
    index = 0
    while index < len(arguments) and arguments[index].startswith("-"):
        index += 2 if arguments[index] in _TAKING_A_VALUE else 1
    return arguments[:index], arguments[index:]


def _refuse(reason: str) -> NoReturn:
    print(f"{PROGRAM}: {reason}", file=sys.stderr)
    raise SystemExit(2)


def _prepare(target: str, is_module: bool, main: types.ModuleType) -> Callable[[], object]:
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` calls
    if is_module:
        return lambda: run_as_main(target)
    path = os.path.abspath(target)
    if not sys.flags.safe_path:
        del sys.path[0]
    if os.path.isdir(path) or zipfile.is_zipfile(path):
        sys.path.insert(0, path)
        return lambda: run_as_main("__main__", alter_argv=False)
    try:
        source = Path(path).read_bytes()  # as bytes, so that Python works out the encoding
    except OSError as error:
        _refuse(f"can't open file {target!r}: {error.strerror}")
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    return lambda: exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _show_error(error: BaseException) -> None:
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        entry = entry.tb_next
    sys.excepthook(type(error), error.with_traceback(entry), entry)


def _write_json(report: Report, path: Path) -> None:
    if report.rank is not None:
        path = path.with_stem(f"{path.stem}.rank{report.rank}")
    try:
        path.write_text(json.dumps(report.to_dict(), indent=2) + "\n")
    except OSError as error:
        _refuse(f"can't write {str(path)!r}: {error.strerror}")


def main() -> None:
    parser = _parser()
    ours, theirs = _split(sys.argv[1:])
    options = parser.parse_args(ours)
    if not theirs:
        parser.error("name a script, or a module after -m")
    json_path = options.json.absolute() if options.json else None  # the script may change folder
    if json_path and (json_path.is_dir() or not json_path.parent.is_dir()):
        _refuse(f"can't write {str(options.json)!r}: not a file in an existing folder")
    if json_path and json_path.suffix == ".py":
        _refuse(f"--json would overwrite {str(options.json)!r}: give it a file name of its own")

    module = types.ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    run = _prepare(theirs[0], options.is_module, module)
    sys.argv[:], sys.modules["__main__"] = theirs, module
    home = None if options.is_module else SOURCES.document(os.path.abspath(theirs[0]))
    try:
        check = Check(home.name if home else "", by=options.by)
    except UnsupportedTorchError as unsupported:
        _refuse(str(unsupported))

    process = os.getpid()
    error: BaseException | None = None
    check.start()
    try:
        run()
    except BaseException as raised:
        if os.getpid() != process:
            raise  # in a child that the script forked
        error = raised
    report = check.finish(error, vars(module))
    check.publish()
    if error is not None and not isinstance(error, SystemExit):
        _show_error(error)
    if report.operations or report.findings or error is None:
        print_report(report)
    if json_path:
        _write_json(report, json_path)
    _exit_as_python_would(error, has_failed=options.strict and not report.ok)


def _exit_as_python_would(error: BaseException | None, *, has_failed: bool) -> None:
    if isinstance(error, KeyboardInterrupt):
        sys.excepthook = lambda *_: None  # shown already; Python turns it into death by SIGINT
        raise error
    if isinstance(error, SystemExit):
        if error.code or not has_failed:
            raise error
    elif error is None and not has_failed:
        return
    raise SystemExit(1)


if __name__ == "__main__":
    main()
