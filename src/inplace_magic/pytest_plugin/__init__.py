"""`pytest --autograd-check`. Every pytest run loads this, so it imports torch only for the flag."""

from __future__ import annotations

import pytest

OPT_OUT = "no_autograd_check"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("inplace_magic")
    group.addoption(
        "--autograd-check",
        action="store_true",
        help=f"fail tests with an in-place autograd fault, except those marked {OPT_OUT}",
    )
    group.addoption(
        "--autograd-light",
        action="store_true",
        help="like --autograd-check, but cheaper: only name the line when PyTorch raises",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{OPT_OUT}: leave this test out of --autograd-check")
    light = config.getoption("autograd_light")
    if light or config.getoption("autograd_check"):
        from inplace_magic.pytest_plugin.checking import Checking  # needs pluggy 1.2

        config.pluginmanager.register(Checking(light=light))
