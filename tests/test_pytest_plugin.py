"""`pytest --autograd-check`."""

import re
import subprocess
import sys

import pytest

SUITE = """
import unittest, pytest, torch

def leaf():
    return torch.ones(3, requires_grad=True)

def silent():
    hidden = leaf().exp()
    hidden.data += 1
    hidden.sum().backward()

def test_healthy():
    leaf().exp().sum().backward()

def test_silent():
    silent()

def test_raises():
    scores = leaf().exp()
    scores += 1
    scores.sum().backward()

def test_other_error():
    assert leaf().sum() == 4

@pytest.fixture
def kept():
    return []

def test_only_a_warning(kept):
    kept.append(leaf().exp().add_(1))

@pytest.mark.no_autograd_check
def test_opted_out():
    silent()

@pytest.mark.xfail(strict=True)
def test_expected_to_fail():
    silent()

def test_skipped():
    pytest.skip()

class TestOldStyle(unittest.TestCase):
    def test_refused(self):
        weight = leaf()
        weight += 1

    def test_silent_too(self):
        silent()

def test_healthy_after_the_others():
    leaf().exp().sum().backward()
"""


def run_pytest(folder, text, *flags):
    (folder / "test_model.py").write_text(text)
    command = [sys.executable, "-m", "pytest", "-v", "--strict-markers", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("suite"), SUITE, "--autograd-check")


def section(printed, name):
    return re.search(rf"(?s)\n_+ \S*{name} _+\n(.*?)\n(___|===)", printed)[1]


def test_only_an_error_finding_fails_a_test(printed):
    assert dict(re.findall(r"::test_(\w+) ([A-Z]+)", printed)) == {
        "healthy": "PASSED",
        "silent": "FAILED",
        "raises": "FAILED",
        "other_error": "FAILED",
        "only_a_warning": "PASSED",
        "opted_out": "PASSED",
        "expected_to_fail": "XFAIL",
        "skipped": "SKIPPED",
        "refused": "FAILED",
        "silent_too": "FAILED",
        "healthy_after_the_others": "PASSED",
    }


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("test_silent", ["error[silent-write]", "hidden.data += 1"]),
        ("test_silent_too", ["error[silent-write]"]),
        ("test_raises", ["RuntimeError", "error[saved-modified]", "scores = scores + 1"]),
        ("test_refused", ["RuntimeError", "error[leaf-write]"]),
    ],
)
def test_the_finding_is_shown_with_the_tests_own_error(printed, name, shown):
    text = section(printed, name)
    assert all(words in text for words in shown) and text.count("error[") == 1
    assert "bin/pytest" not in text and "inplace_magic" not in text


def test_another_failure_gets_no_report(printed):
    assert "autograd check" not in section(printed, "test_other_error")


def test_the_light_check_explains_what_pytorch_raises_and_no_more(tmp_path):
    printed = run_pytest(tmp_path, SUITE, "--autograd-light")
    assert "::test_silent PASSED" in printed
    assert "scores += 1" in section(printed, "test_raises").partition("error[saved-modified]")[2]


def test_without_the_flag_torch_is_not_imported(tmp_path):
    text = (
        "import sys, pytest\n"
        "@pytest.mark.no_autograd_check\n"
        "def test_imports():\n"
        "    assert 'inplace_magic.pytest_plugin' in sys.modules and 'torch' not in sys.modules\n"
    )
    assert "1 passed" in run_pytest(tmp_path, text)
