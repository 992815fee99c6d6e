"""Runs each test under a check, and fails it for an error finding."""

from __future__ import annotations

import dataclasses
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

    # Innermost, so that other plugins' wrappers run outside the check.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        if item.get_closest_marker(OPT_OUT):
            return (yield)
        # Not before the first test: a conftest.py may set what torch reads when it is imported.
        from inplace_magic.check import Check
        from inplace_magic.source.registry import SOURCES

        home = SOURCES.document(str(item.path))
        check = Check(home.name if home else "", light=self._light)
        check.start()
        try:
            result = yield
        except BaseException as error:
            self._reports[item] = check.finish(error, {})
            raise
        report = check.finish(_kept_error(item), {})
        if _has_error(report) and not _kept_error(item):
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
        if report is not None and _has_error(report) and result.failed:
            result.sections.append((TITLE, _text(report)))
        return result


def _kept_error(item: pytest.Item) -> BaseException | None:
    """For a `unittest.TestCase`, pytest notes what the test raised and lets the call return."""
    kept = getattr(item, "_excinfo", None)
    return kept[0].value if kept else None


def _has_error(report: Report) -> bool:
    return any(finding.severity == "error" for finding in report.findings)


def _text(report: Report) -> str:
    from inplace_magic.render.text import as_text

    shown = dataclasses.replace(report, aftermath=[], by_syntax='autograd_check(by="{}")')
    return as_text(shown, is_brief=True)


def _headline(report: Report) -> str:
    """The line that pytest repeats in its short summary."""
    return f"{TITLE}: {report.findings[0].kind}"
