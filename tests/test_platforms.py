"""Windows and macOS, as far as they can be simulated."""

import io
import os
import re
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path, PureWindowsPath

import pytest
import rich.console
import torch

import inplace_magic.render
from inplace_magic.cli.signals import windows_status
from inplace_magic.render.encoding import encodable
from inplace_magic.render.text import as_text
from inplace_magic.report import EditedSource
from inplace_magic.rewrite import disk
from inplace_magic.source.files import shared_folder
from inplace_magic.source.registry import is_installed

FAULT = "h = torch.ones(64, requires_grad=True).exp()\nh += 1\nh.sum().backward()\n"


@pytest.mark.parametrize(
    ("status", "seen"),
    [(0, 0), (3, 3), (0xC000013A, 0xC000013A), (-signal.SIGINT, 0xC000013A), (-15, 143)],
)
def test_a_status_on_windows_fits_a_c_int(status, seen):
    assert -(2**31) <= windows_status(status) < 2**31 and windows_status(status) % 2**32 == seen


@pytest.mark.parametrize(("here", "root"), [("D:/work/runs", "D:/work"), ("C:/me", "D:/work/nets")])
def test_a_patch_has_a_root_also_on_another_drive(here, root):
    folder = PureWindowsPath("D:/work/nets")
    assert shared_folder(folder, PureWindowsPath(here)) == PureWindowsPath(root)


def test_each_sign_of_a_report_has_a_stand_in_of_its_width():
    sources = Path(inplace_magic.render.__file__).parent.glob("*.py")
    signs = set(re.findall(r"[^\0-\x7f]", "".join(path.read_text("utf-8") for path in sources)))
    assert [sign for sign in signs if len(encodable(sign, "ascii")) != 1] == []
    assert encodable("│ größe λ", "cp1252") == "| größe \\u03bb"


def test_pytest_keeps_the_lines_of_a_report_on_cp1252(tmp_path):
    body = FAULT.replace("\n", "; ")
    (tmp_path / "test_a.py").write_text(f"import torch\ndef test_a():\n    {body}\n")
    shown = subprocess.run(
        [sys.executable, "-m", "pytest", "--autograd-check"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        encoding="cp1252",
    ).stdout
    assert re.search(r"^ +3 \| ", shown, re.MULTILINE) and "\\u2502" not in shown


def test_an_old_console_gets_no_escapes_and_no_sign_that_it_lacks(notebook, monkeypatch):
    monkeypatch.setattr(rich.console, "detect_legacy_windows", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    console.isatty = lambda: True
    text = as_text(notebook.check(FAULT), console)
    assert "\x1b" not in text and "| h += 1" in text


@pytest.mark.parametrize(
    ("name", "is_launcher"),
    [("pytest.exe/__main__.py", True), ("pytest-script.py", True), ("train.py", False)],
)
def test_a_launcher_is_not_the_users_code(name, is_launcher):
    assert is_installed(os.path.join(sysconfig.get_path("scripts"), name)) == is_launcher


def test_the_generator_of_a_mac_is_put_back(notebook, monkeypatch):
    monkeypatch.setattr(torch.mps, "_default_mps_generator", torch.Generator())
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    mask = "torch.rand(64, generator=torch.mps._get_default_mps_generator())"
    assert notebook.check(FAULT.replace("h.sum", f"(h * {mask}).sum"), "--verify").fix.verified


def test_a_read_only_file_is_not_edited_even_by_root(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: True)
    (tmp_path / "model.py").write_text("old")
    (tmp_path / "model.py").chmod(0o444)
    with pytest.raises(disk.CannotApply, match="read-only"):
        disk.apply([EditedSource("model.py", "old", "new", False)], tmp_path, time.time_ns())
    assert (tmp_path / "model.py").read_text() == "old"
