"""Runs each test under a check, and fails it for an error finding."""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from inplace_magic.pytest_plugin import OPT_OUT

if TYPE_CHECKING:
    from inplace_magic.report import Report

TITLE = "autograd check"


class Checking:
    def __init__(self, *, light: bool) -> None:
        self._light = light
        self._reports: dict[pytest.Item, Report] = {}

    # This wrapper is the innermost, so that other plugins' wrappers run outside the check.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        if item.get_closest_marker(OPT_OUT):
            return (yield)
        # These wait for the first test, since a conftest.py may set what torch reads on import.
        from inplace_magic.check import Check
        from inplace_magic.source.registry import SOURCES

        home = SOURCES.document(str(item.path))
        by_syntax = 'autograd_check(by="{}")'
        check = Check(home.name if home else "", by_syntax=by_syntax, light=self._light)
        check.start()
        try:
            result = yield
        except BaseException as error:
            self._reports[item] = check.finish(error, {})
            raise
        report = check.finish(_kept_error(item), {})
        if report.has_error and not _kept_error(item):
            pytest.fail(f"{_headline(report)}\n\n{_text(report)}", pytrace=False)
        self._reports[item] = report
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """A test that fails by itself keeps its own error, and the finding goes beneath it."""
        result = yield
        report = self._reports.pop(item, None)
        if report is not None and report.has_error and result.failed:
            result.sections.append((TITLE, _text(report)))
        return result


def _kept_error(item: pytest.Item) -> BaseException | None:
    """Return what a `unittest.TestCase` raised: pytest notes that, and lets the call return."""
    kept = getattr(item, "_excinfo", None)
    return kept[0].value if kept else None


def _text(report: Report) -> str:
    from inplace_magic.check import without_aftermath
    from inplace_magic.render.encoding import encodable
    from inplace_magic.render.text import as_text

    # For one sign that its output lacks, pytest escapes the whole text, with its line ends.
    text = as_text(without_aftermath(report), is_brief=True)
    return encodable(text, getattr(sys.__stdout__, "encoding", None))


def _headline(report: Report) -> str:
    """Return the line that pytest repeats in its short summary."""
    return f"{TITLE}: {report.findings[0].kind}"
