"""`python -m inplace_magic train.py ARGS`."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NoReturn

from inplace_magic.cli.options import Options, parse
from inplace_magic.cli.rerun.children import REQUEST
from inplace_magic.cli.terminal import own_stream, refuse


def main() -> NoReturn:
    own_stream()
    _run(parse(sys.argv[1:]))


def _run(options: Options) -> NoReturn:
    # These import torch, which `--help` and a usage error need not wait for.
    from inplace_magic.cli import output, real_run
    from inplace_magic.cli.checked_run import Result
    from inplace_magic.cli.rerun import jobs, supervisor
    from inplace_magic.source.registry import SOURCES
    from inplace_magic.torch_compat.torch_api import UnsupportedTorchError, require_support

    def present(result: Result) -> None:
        output.show(result, options)
        output.save(result.report, options)

    try:
        require_support(light=options.light)
    except UnsupportedTorchError as unsupported:
        refuse(str(unsupported))
    SOURCES.folder = options.folder
    if request := os.environ.pop(REQUEST, None):
        jobs.serve(Path(request), options)
    if options.runs_again:
        supervisor.supervise(options)
    real_run.run_and_exit(options, present)
