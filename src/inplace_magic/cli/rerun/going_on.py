"""Turns the first run of `--fix` into a hidden one, where PyTorch would have ended it."""

from __future__ import annotations

import os
import sys

from inplace_magic.cli.rerun import containment
from inplace_magic.cli.terminal import say
from inplace_magic.model.events import BackwardFailure
from inplace_magic.model.torch_errors import OPENINGS
from inplace_magic.verify.files.guard import WouldHarmFile


def name_error(failure: BackwardFailure) -> None:
    say(f'here PyTorch would raise "{OPENINGS[failure.raised or "modified"]}".')


def hide_the_rest() -> bool:
    """Guard the user's files and silence this process, or return False if that cannot be done."""
    try:
        containment.begin()
    except WouldHarmFile:
        return False
    say("the script goes on for a few steps, out of sight, to show any other faults.")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    os.close(nowhere)
    # A window would wait for the user.
    os.environ["MPLBACKEND"] = "Agg"
    if matplotlib := sys.modules.get("matplotlib"):
        matplotlib.use("Agg")
    return True
