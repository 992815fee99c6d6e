"""Reads the command line. Bad input is refused here in one line, before anything runs."""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

from inplace_magic.cli.terminal import PROGRAM, refuse

_TAKING_A_VALUE = ("--json", "--diff", "--steps", "--by", "--choose")


@dataclass(frozen=True)
class Options:
    command: list[str]  # the script or module, and its arguments
    is_module: bool
    folder: Path  # where we were started: the script may change folder
    json: Path | None
    diff: Path | None
    verify: bool
    fix: bool
    steps: int | None
    light: bool
    keep_going: bool
    choose: int | None
    strict: bool
    by: Literal["line", "module", "op"] | None

    @property
    def runs_again(self) -> bool:
        return self.verify or self.fix

    @property
    def goes_on(self) -> bool:
        """Whether the first run goes on past its first fault, out of sight.

        That can change the choices, and `--choose` has to mean the ones that the user was shown.
        """
        return self.fix and (self.keep_going or not self.choose)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        refuse(f"{message} (see --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        PROGRAM,
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a script and report in-place autograd faults on standard error.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--fix",
        action="store_true",
        help="edit your files: apply the recommended fix, run again, go on to the next fault, and "
        "back out what fails. The script runs more than once",
    )
    add(
        "--verify",
        action="store_true",
        help="try the fix without changing a file, and compare its gradients with a reference. "
        "The script runs more than once",
    )
    add(
        "--keep-going",
        action="store_true",
        help="run on past each fault, with the gradients of the code as written, and report all "
        "faults at the end",
    )
    add(
        "--choose",
        metavar="N",
        type=_count,
        help="with --fix or --diff, take the choice that the report numbers N",
    )
    add("--diff", metavar="FILE", help="write the fix as a patch for `git apply`")
    add(
        "--steps",
        metavar="N",
        type=_count,
        help="end the script after N training steps: steps of one optimizer, or without an "
        "optimizer, runs of one backward call",
    )
    add(
        "--light",
        action="store_true",
        help="only log in-place writes, and name the writing line when PyTorch raises: nearly "
        "free, with no table and no fix",
    )
    add("--json", metavar="FILE", help="also write the report as JSON")
    add("--strict", action="store_true", help="exit with 1 if there is any finding")
    add("--by", choices=("line", "module", "op"), help="unfold the table")
    add("-m", dest="is_module", action="store_true", help="run a module")
    return parser


def parse(arguments: list[str]) -> Options:
    parser = _parser()
    ours, command = _split(arguments)
    given = vars(parser.parse_args(ours))
    if not command:
        parser.error("name a script, or a module after -m")
    for name in ("fix", "verify", "diff", "by", "keep_going"):
        if given["light"] and given[name]:
            refuse(f"--{name.replace('_', '-')} needs the full check: leave out --light")
    if given["choose"] and not (given["fix"] or given["diff"]):
        refuse("--choose picks what --fix or --diff writes: add one of them")
    json = _output("--json", given.pop("json"), command[0])
    diff = _output("--diff", given.pop("diff"), command[0])
    if json and diff and json.resolve() == diff.resolve():
        refuse("--json and --diff name the same file")
    options = Options(command, folder=Path.cwd(), json=json, diff=diff, **given)
    _require_runnable(options)
    return options


def _require_runnable(options: Options) -> None:
    is_one_of_many_ranks = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    if options.runs_again and is_one_of_many_ranks:
        refuse("--fix and --verify cannot run several ranks again: use one process, or --diff")
    if not options.is_module:
        script = options.command[0]
        try:
            os.stat(script)
        except OSError as error:
            refuse(f"can't open file {script!r}: {error.strerror}")


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return our own arguments, and everything from the script's name on."""
    index = 0
    while index < len(arguments) and arguments[index].startswith("-"):
        if arguments[index] == "--":
            return arguments[:index], arguments[index + 1 :]
        index += 2 if arguments[index] in _TAKING_A_VALUE else 1
    return arguments[:index], arguments[index:]


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _output(flag: str, name: str | None, script: str) -> Path | None:
    if name is None:
        return None
    path = Path(name).absolute()
    if path.is_dir() or not path.parent.is_dir():
        refuse(f"can't write {name!r}: not a file in an existing folder")
    if path.suffix in (".py", ".ipynb") or path.resolve() == Path(script).resolve():
        refuse(f"{flag} would overwrite {name!r}: give it a file name of its own")
    return path
