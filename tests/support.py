"""An in-process IPython shell, and shorthands for reading reports."""

import atexit
import contextlib
import re
import sys
import textwrap
from pathlib import Path

import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from inplace_magic import autograd_check, last_report
from inplace_magic.source.registry import SOURCES

ROOT = Path(__file__).parent.parent

HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")  # It is gone from torch 2.16.


class Notebook:
    def __init__(self, extension=True):
        self.extension = extension

    def __enter__(self):
        self._main = sys.modules["__main__"]
        self.shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
        self.shell.showtraceback = lambda *args, **kwargs: None  # formatting one is slow
        if self.extension:
            self.shell.run_line_magic("load_ext", "inplace_magic")
        return self

    def __exit__(self, *error):
        atexit.unregister(self.shell.atexit_operations)  # each would run a full collection
        InteractiveShell.clear_instance()
        sys.modules["__main__"] = self._main
        SOURCES.cells = None

    def __getitem__(self, expression):
        return eval(expression, self.shell.user_ns)

    def run(self, cell, *, may_fail=False):
        result = self.shell.run_cell(cell, store_history=True)
        self.error = result.error_before_exec or result.error_in_exec
        if self.error and not may_fail:
            raise self.error

    def setup(self, cell):
        self.run(textwrap.dedent(cell).lstrip("\n"))

    def check(self, cell, flags=""):
        magic = f"%%autograd_check {flags}".strip()
        return self.check_as_typed(magic + "\n" + textwrap.dedent(cell).lstrip("\n"))

    def check_as_typed(self, cell):
        self.run(cell, may_fail=True)
        report = last_report()
        assert_no_internal_error(report)
        return report


def assert_no_internal_error(report):
    assert report.to_dict()["complete"], report.blind_spots
    assert not [words for words in report.blind_spots if "internal error" in words]


def without_magic(cell):
    return re.sub(r"\A\s*%%autograd_check.*\n", "", cell)


def rewritten(report, *, or_first_choice=False):
    """The one source that the fix changes, without its magic line."""
    (change,) = (report.fix or report.alternatives[0] if or_first_choice else report.fix).sources
    return without_magic(change.after)


def summary(report):
    """Each finding's kind, with the code of its writing and saving lines."""
    return [
        (f.kind, [place.code for place in f.writes], [place.code for place in f.saves])
        for f in report.findings
    ]


def check(program):
    """The report of a call that may raise a RuntimeError."""
    with contextlib.suppress(RuntimeError), autograd_check(show=False) as report:
        kept = program()  # noqa: F841  (its graph has to be alive when the check ends)
    assert_no_internal_error(report)
    return report
