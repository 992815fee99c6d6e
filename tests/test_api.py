import json
import pickle
import subprocess
import sys

import pytest
import torch

import inplace_magic
from inplace_magic import autograd_check, last_report


def test_the_report_is_filled_on_exit_and_the_error_propagates(capsys):
    with pytest.raises(RuntimeError, match="inplace operation"), autograd_check() as report:
        y = torch.ones(1, requires_grad=True).exp()
        line = sys._getframe().f_lineno + 1
        y += 1
        assert report.findings == []
        y.backward()
    data = json.loads(json.dumps(last_report().to_dict()))
    assert last_report() is report and data["schema"] == 1
    assert data["findings"][0]["writes"] == [
        {"file": report.file, "line": line, "code": "y += 1", "inside": None}
    ]
    assert report.file.endswith("test_api.py") and data["fix"]["verified"] is None
    assert "^ written in place" in capsys.readouterr().err


def test_show_false_prints_nothing(capsys):
    with autograd_check(show=False) as report:
        torch.ones(1)
    assert report.ok and capsys.readouterr() == ("", "")


def test_a_bad_argument_names_the_choices():
    with pytest.raises(ValueError, match="'line', 'module', 'op'"), autograd_check(by="colour"):
        pass


def test_the_public_names():
    assert inplace_magic.__all__ == ["Report", "autograd_check", "last_report"]


def test_assert_report_ok_fails_with_the_diagnosis(tmp_path):
    (tmp_path / "test_model.py").write_text(
        "import torch, inplace_magic\n"
        "def test_model():\n"
        "    with inplace_magic.autograd_check(show=False) as report:\n"
        "        y = torch.ones(1, requires_grad=True).exp()\n"
        "        y += 1\n"
        "    assert report.ok\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "line 5 overwrites `y`, which a backward would need for line 4: y += 1" in done.stdout
    assert "(saved by: y = torch.ones(1, requires_grad=True).exp()); fix: " in done.stdout


def test_a_healthy_reports_table_is_the_same_whenever_it_is_first_read():
    def checked():
        with autograd_check(show=False) as report:
            hidden = torch.ones(2, requires_grad=True) * 2
            hidden += 1
        return report, hidden

    at_once = checked()[0].lines
    late, hidden = checked()
    with autograd_check(show=False):
        hidden.mul_(2).sum().backward()
    assert at_once and pickle.loads(pickle.dumps(late)).lines == late.lines == at_once
