"""`python -m inplace_magic train.py ARGS`."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from inplace_magic.cli.options import Options, parse
from inplace_magic.cli.terminal import own_stream, refuse, say


def main() -> NoReturn:
    own_stream()
    _run(parse(sys.argv[1:]))


def _run(options: Options) -> NoReturn:
    # These import torch, which `--help` and a usage error need not wait for.
    from inplace_magic.cli import output, real_run
    from inplace_magic.cli.checked_run import Result
    from inplace_magic.cli.rerun import children, jobs, supervisor
    from inplace_magic.source.registry import SOURCES
    from inplace_magic.torch_compat.torch_api import UnsupportedTorchError, require_support
    from inplace_magic.verify.files.backup import left_over

    def present(result: Result) -> None:
        output.show(result, options)
        output.save(result.report, options)

    try:
        require_support(light=options.light)
    except UnsupportedTorchError as unsupported:
        refuse(str(unsupported))
    SOURCES.folder = options.folder
    if request := os.environ.pop(children.REQUEST, None):
        children.attach_containment(Path(request))
        jobs.serve(Path(request), options)
    for words in left_over(options.folder):
        say(words)
    if options.runs_again:
        try:
            supervisor.supervise(options)
        except children.NoRoom as reason:
            say(str(reason))
            options = replace(options, fix=False, verify=False)
    real_run.run_and_exit(options, present)
